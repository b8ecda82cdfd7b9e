"""A sweep's time and disk, from the pace of a few steps."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from ablate.check.records import Pace
from ablate.launch.backends.base import backend_for
from ablate.planning.lint.design import Member
from ablate.report.cost import payer
from ablate.scheduling.graph import Beginning, Job, graph_of
from ablate.scheduling.needs import Standing
from ablate.scheduling.scheduler import needs_of
from ablate.spec.config import LOOKS
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import Plan, Run
from ablate.store.study import Study
from ablate.trainers.batches import KEPT_OPTIMIZERS

# What TRL and the launcher add to the timed work, in multiples of the time that importing torch and
# transformers took, so that they follow the machine's speed. `benchmarks/check_speed.py` tests them.
SLOT_START = 1.6
TRAINER_START = 0.1
EVALUATION_START = 0.05
STEP = 0.003
SAVE = 0.006
REPORT = 1.0

OPTIMIZER_COPIES = 2  # AdamW's two moments
CHECKPOINT_BYTES = 26_000  # the trainer's state
STEP_BYTES = 1_200  # a line of the log
SCORE_BYTES = 250  # a trace's scores

Costs = dict[str, tuple[float, int]]  # the seconds and the bytes of each job


@dataclass(frozen=True)
class Timed:
    member: Member
    pace: Pace
    scoring_seconds: float  # for one episode


@dataclass(frozen=True)
class Estimate:
    """For the whole sweep once its start policy exists, and `left` for what is not done yet."""

    seconds: float
    seconds_left: float
    bytes: int
    bytes_left: int
    run_seconds: float  # the mean of one run's training
    runs: int
    runs_left: int
    slots: int
    gpu_hours: dict[str, float]  # by arm; empty without GPUs
    # Where results decide how many runs are made, the figures above are the most, and these the fewest.
    fewest: "Estimate | None" = None


def estimate(study: Study, launcher: LauncherConfig, arms: Mapping[tuple[str, str], Timed]) -> Estimate:
    """Return the time and disk that a study takes. `arms` are by block and name."""
    least, most = _bounds(study.plan, needs_of(study).standing())
    least, most = ([run for run in runs if not run.fork] for runs in (least, most))  # no command plans those
    found = _of_runs(study, most, launcher, arms)
    return found if len(least) == len(most) else replace(found, fewest=_of_runs(study, least, launcher, arms))


def _bounds(plan: Plan, standing: Standing) -> tuple[list[Run], list[Run]]:
    """Return the fewest and the most runs that the study can still come to.

    Until a row is tuned, its first candidate stands for the one that will be chosen.
    """
    least = {(run.block, run.arm, run.seed) for run in standing.runs}
    most: set[tuple[str, str, int]] = set()
    for block in plan.blocks if plan.is_adaptive else ():
        rows, baseline = plan.candidates(block.label), plan.baseline_row(block)
        courses = {row: standing.courses.get((block.label, row)) for row in rows}
        open_rows = {row for row, course in courses.items() if course and not course.ending}
        for row, candidates in rows.items():
            choice = standing.choices.get((block.label, row))
            arm = choice.chosen if choice and choice.is_made else candidates[0]
            if arm is None:
                continue
            runs = [(block.label, arm.name, seed) for seed in plan.seeds]
            least.update(runs[: LOOKS[0]] if plan.margin else runs)
            if row in open_rows or (row == baseline and open_rows):
                most.update(runs)
    most |= least
    placed = {(run.block, run.arm, run.seed): run for run in plan.runs}
    return [placed[key] for key in placed if key in least], [placed[key] for key in placed if key in most]


def _of_runs(
    study: Study, runs: list[Run], launcher: LauncherConfig, arms: Mapping[tuple[str, str], Timed]
) -> Estimate:
    jobs = [job for job in graph_of(study, runs=runs).values() if job.stage != "warm_start"]
    left = [job for job in jobs if not job.done()]
    costs, costs_left = (_costs(todo, arms, launcher) for todo in (jobs, left))
    training = [job for job in jobs if job.stage == "train"]
    configs = [arm.member.config for arm in arms.values()]
    slots = backend_for(launcher).jobs_at_once(launcher, configs, len(training))
    imports = max(arm.pace.imports for arm in arms.values())

    def seconds(todo: list[Job], costs: Costs) -> float:
        ends = [0.0] * slots
        spans: dict[str, tuple[float, float, int]] = {}  # of each run: its start, its pace and its first step
        for job in todo:  # each goes to the slot that is free first, once the steps that it shares exist
            slot, share = ends.index(min(ends)), _share(job, spans)
            first = share.step if share else 0
            if share:
                began, pace, theirs = spans[share.maker]
                ends[slot] = max(ends[slot], began + pace * (first - theirs))
            spans[job.key] = ends[slot], costs[job.key][0] / max(1, (job.run.steps or 0) - first), first
            ends[slot] += costs[job.key][0]
        return max(ends) + (SLOT_START + REPORT) * imports if todo else 0.0

    gpu_hours: dict[str, float] = defaultdict(float)
    for job in jobs if backend_for(launcher).gpus(launcher) else ():
        if arms[job.run.block, job.run.arm].pace.on_gpu or backend_for(launcher).has_queue:
            gpus = launcher.gpus_of(job.stage, launcher.gpus_per_run or 1) / launcher.runs_per_gpu
            gpus *= launcher.nodes if job.stage == "train" else 1
            gpu_hours["/".join(filter(None, payer(job)))] += gpus * costs[job.key][0] / 3600

    return Estimate(
        seconds=seconds(jobs, costs),
        seconds_left=seconds(left, costs_left),
        bytes=sum(size for _, size in costs.values()),
        bytes_left=sum(size for _, size in costs_left.values()),
        run_seconds=sum(costs[job.key][0] for job in training) / len(training),
        runs=len(training),
        runs_left=sum(job.stage == "train" for job in left),
        slots=slots,
        gpu_hours=dict(gpu_hours),
    )


def _costs(jobs: list[Job], arms: Mapping[tuple[str, str], Timed], launcher: LauncherConfig) -> Costs:
    """Return the cost of each job. Steps that several of them share count for the first."""
    costs: Costs = {}
    for job in jobs:
        share = _share(job, costs)
        costs[job.key] = _cost(job, arms[job.run.block, job.run.arm], launcher, share.step if share else 0)
    return costs


def _share(job: Job, earlier: Container[str]) -> Beginning | None:
    return next((share for share in job.shares if share.maker in earlier), None)


def _cost(job: Job, arm: Timed, launcher: LauncherConfig, shared: int) -> tuple[float, int]:
    pace = arm.pace
    seconds, size = _training(arm, launcher, shared) if job.stage == "train" else _evaluation(job, arm)
    seconds, imports = seconds + pace.loading, SLOT_START * pace.imports
    if backend_for(launcher).has_queue or launcher.distributed or launcher.worker == "fresh":
        return seconds + imports, size
    # A spare process does its imports during the job before, and a forked one does none.
    return max(seconds, imports) if pace.on_gpu or launcher.worker == "spare" else seconds, size


def _training(arm: Timed, launcher: LauncherConfig, shared: int) -> tuple[float, int]:
    """Return the cost of a run's steps after the `shared` ones, whose checkpoints are links."""
    config, pace = arm.member.config, arm.pace
    train = config.train
    batch = pace.rollouts + arm.scoring_seconds * train.completions_per_step
    steps = train.max_steps - shared
    work = math.ceil(steps / train.updates_per_batch) * batch + steps * pace.update
    intervals = filter(None, [train.save_steps, config.eval.every])
    saved = {train.max_steps, *(step for n in intervals for step in range(n, train.max_steps, n))}
    saves = sum(step > shared for step in saved)
    cheap = config.model.scratch or config.model.lora or (config.model.adapter and not config.has_warm_start)
    optimizers = min(saves, train.keep_optimizer or (saves if cheap else KEPT_OPTIMIZERS))
    checkpoint = pace.weight_bytes + pace.tokenizer_bytes + CHECKPOINT_BYTES
    optimizer = OPTIMIZER_COPIES * pace.weight_bytes
    overhead = (TRAINER_START + STEP * steps + SAVE * saves) * pace.imports
    overhead += 2 * pace.engine_start  # the run's own, and at most one that its evaluations share
    seconds = work / launcher.world_size + overhead + saves * (checkpoint + optimizer) * pace.seconds_per_byte
    return seconds, saves * checkpoint + optimizers * optimizer + train.max_steps * STEP_BYTES


def _evaluation(job: Job, arm: Timed) -> tuple[float, int]:
    rows, samples = arm.member.frozen.facts.eval_rows, arm.member.config.eval.samples
    questions = sum(cell.limit or rows[cell.dataset] for _, cell in job.cells if cell.dataset in rows)
    per_question = arm.pace.question + samples * arm.scoring_seconds
    seconds = EVALUATION_START * arm.pace.imports + questions * per_question
    return seconds, questions * samples * (arm.pace.trace_bytes + SCORE_BYTES)
