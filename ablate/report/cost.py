"""What each arm has cost in GPU-hours. It is no part of the table, which is the same on any machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from ablate.report.units import listed
from ablate.scheduling.graph import Job, graph_of
from ablate.scheduling.scheduler import needed_runs
from ablate.store.jobs import Spent
from ablate.store.study import Study

SHARED = "start policy"  # the warm start and its evaluation, which all arms use


@dataclass
class Cost:
    """The GPU-hours of one arm's jobs."""

    block: str
    arm: str
    gpu_hours: float
    lost_gpu_hours: float  # to restarts
    gpu_hours_left: float | None  # at the pace of the finished jobs; None until there are some


def costs(study: Study) -> list[Cost]:
    """Return each arm's cost so far, or nothing if no job has had a GPU."""
    if study.plan.standalone:
        return []
    runs = needed_runs(study)
    if not any(study.run_folder(run).spent() for run in runs) and all(run.steps for run in runs):
        return []  # at once, since building a thousand runs' jobs takes a while
    jobs = graph_of(study, runs=runs).values()
    spent = {job: job.folder.spent() for job in jobs}
    if not any(spent.values()):
        return []
    by_arm: dict[tuple[str, str], list[Job]] = {}
    paces: dict[tuple[str, ...], list[float]] = {}
    for job in jobs:
        by_arm.setdefault(payer(job), []).append(job)
        for kind in _kinds(job) if spent[job] and job.done() else ():
            paces.setdefault(kind, []).append(_hours(spent[job]))

    def left(job: Job) -> float | None:
        if job.done() or job.folder.ended():
            return 0.0
        pace = next((fmean(paces[kind]) for kind in _kinds(job) if kind in paces), None)
        return pace and max(0.0, pace - _hours(spent[job]))

    found = []
    for (block, arm), own in by_arm.items():
        # What a running attempt has not saved yet is not lost.
        ended = [a for job in own for a in spent[job][: -1 if job.folder.claims.holder() else None]]
        lost, rest = sum(a.gpus * a.lost for a in ended) / 3600, list(map(left, own))
        total = _hours(attempt for job in own for attempt in spent[job])
        found.append(Cost(block, arm, total, lost, None if None in rest else sum(filter(None, rest))))
    return found


def payer(job: Job) -> tuple[str, str]:
    """Return the block and the arm whose cost a job is."""
    is_shared = job.stage == "warm_start" or (job.stage == "evaluate" and not job.step and job.run.steps)
    return job.run.block, SHARED if is_shared else job.run.arm


def cost_line(found: list[Cost]) -> str | None:
    """Return the costs as one sentence."""
    total = sum(cost.gpu_hours for cost in found)
    if not total:
        return None
    arms = [
        f"{'/'.join(filter(None, [c.block, c.arm]))} {rounded(c.gpu_hours)}" for c in found if c.gpu_hours
    ]
    lost, rest = sum(cost.lost_gpu_hours for cost in found) / total, [cost.gpu_hours_left for cost in found]
    left = 0 if None in rest else sum(filter(None, rest))
    outlook = f" About {rounded(left)} more to come." if left else ""
    return (
        f"{rounded(total)} GPU-hours, {lost:.0%} of them lost to restarts: {listed(arms, most=12)}.{outlook}"
    )


def rounded(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}" if hours < 1 else f"{hours:.1f}"


def _kinds(job: Job) -> list[tuple[str, ...]]:
    """Return the groups of jobs that may take as long as this one, the most alike first."""
    kind = (job.stage, "curve" if job.is_intermediate else "")
    return [(*kind, job.run.block, job.run.arm), kind]


def _hours(attempts: Iterable[Spent]) -> float:
    return sum(attempt.gpus * attempt.seconds for attempt in attempts) / 3600
