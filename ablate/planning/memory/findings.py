"""Step 5 of planning: compares what each arm needs with the GPU that it will get, and says so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ablate.launch.backends.base import backend_for
from ablate.planning.lint.design import Member, named
from ablate.planning.memory.advice import Advice, advise
from ablate.planning.memory.estimate import Device, Memory, Workload, estimate, has_delta_kernel
from ablate.report.results import grouped
from ablate.report.units import counted
from ablate.rollout.engine_memory import GB
from ablate.spec.launcher import LauncherConfig
from ablate.spec.plan import Finding
from ablate.spec.version import EXTRAS, install_hint
from ablate.trainers.base import trainer_for

TOO_SMALL = "gpu_too_small"
USUAL_GB = (24, 40, 48, 80, 141)
_GPUS_OF_A_NODE = 8
_TINY = 10_000_000  # parameters
# All that the estimate reads of a config. Most arms differ in none of it.
_DECIDING: Any = dict.fromkeys(["model", "warm_start", "train", "eval"], True) | {
    "task": {"max_completion_length"}
}
_CHANGES_RESULTS = "which changes the results"


@dataclass(frozen=True)
class Needs:
    """The memory of arms that need the same."""

    arms: list[Member]
    work: Workload
    memory: Memory
    gpu_bytes: int
    knows_gpu: bool  # otherwise it is the smallest of the usual ones that fits, or the largest
    advice: list[Advice]


def memory_of(arms: Sequence[Member], launcher: LauncherConfig, dry_run: bool) -> list[Needs]:
    """Return the needs of the arms that have an estimate. A launch that runs on the CPU gets none."""
    estimated = [arm for arm in arms if _has_an_estimate(arm)]
    gpus = backend_for(launcher).gpus(launcher) if estimated else []
    if not gpus and (launcher.gpus_per_run == 0 or not dry_run):  # a dry run may be meant for another machine
        return []
    sizes = [int(launcher.gpu_gb * GB)] if launcher.gpu_gb else [gpu.bytes for gpu in gpus if gpu.bytes]
    has_bf16 = all(gpu.has_bf16 is not False for gpu in gpus)
    devices = [Device(size, has_bf16) for size in ([min(sizes)] if sizes else [gb * GB for gb in USUAL_GB])]
    most_gpus = sum(bool(gpu.bytes) for gpu in gpus) or _GPUS_OF_A_NODE

    found = []
    for alike in grouped((_key(arm), arm) for arm in estimated).values():
        work = _workload(alike[0])
        device = next((device for device in devices if estimate(work, device).fits), devices[-1])
        memory = estimate(work, device)
        advice = [] if memory.fits else advise(work, device, most_gpus)
        found.append(Needs(alike, work, memory, device.bytes, bool(sizes), advice))
    return found


def memory_findings(needs: Sequence[Needs], arms: Sequence[Member]) -> Iterator[Finding]:
    """Yield a finding for each group of arms of which the same is to be said."""
    said = grouped(((need.memory.fits, _sentence(need)), arm) for need in needs for arm in need.arms)
    for (fits, sentence), some in said.items():
        subject = "a run" if len(some) == len(arms) else f"a run of {named(some, arms)}"
        yield Finding(
            code="gpu_memory" if fits else TOO_SMALL,
            severity="info" if fits else "warning",
            arms=[arm.label for arm in some],
            message=f"{subject} {sentence}",
        )


def _has_an_estimate(arm: Member) -> bool:
    config, model = arm.config, arm.frozen.facts.architecture
    if model is None or model.shape.parameters < _TINY or config.train.device == "cpu":
        return False
    if arm.frozen.trains:
        return trainer_for(config).can.use_rollouts
    return config.has_warm_start or not config.eval.server.url


def _key(arm: Member) -> tuple[Any, ...]:
    facts = arm.frozen.facts
    return arm.config.model_dump_json(include=_DECIDING), facts.longest_prompt, facts.choices


def _workload(arm: Member) -> Workload:
    resolved, facts = arm.frozen, arm.frozen.facts
    assert facts.architecture
    return Workload(
        arm.config,
        facts.architecture,
        facts.longest_prompt or 0,
        resolved.trains,
        has_choices=bool(facts.choices),
        router_loss=resolved.dependencies.router_loss,
    )


def _sentence(need: Needs) -> str:
    memory, launcher = need.memory, need.work.config.launcher
    parts = ", ".join(f"{name} {_gb(size)}" for name, size in memory.phases[memory.peak_phase].items())
    each = " on each GPU" if launcher.world_size > 1 and need.work.trains else " of GPU memory"
    fact = (
        f"needs about {_gb(memory.bytes)} GB{each} with episodes of {need.work.length:,} tokens "
        f"(at its peak, during the {memory.peak_phase}: {parts})"
    )
    gpu = f"{need.gpu_bytes / GB:.3g} GB"
    if launcher.runs_per_gpu > 1:
        gpu += f" for {launcher.runs_per_gpu} runs, so {_gb(need.gpu_bytes // launcher.runs_per_gpu)} GB each"
    if not memory.fits:
        return f"{fact}, and {'its GPU has' if need.knows_gpu else 'a large GPU has'} {gpu}; {_remedy(need)}"
    fact += f", and fits {'its' if need.knows_gpu else 'a'} GPU of {gpu}"
    if memory.rollout_rows:
        fact += f" if it generates {counted(memory.rollout_rows, 'episode')} at a time, as it will on a retry"
    return fact if need.knows_gpu else f"{fact}; set launcher.gpu_gb to the size of yours"


def _remedy(need: Needs) -> str:
    def options(keeps_results: bool) -> str:
        chosen = (advice for advice in need.advice if advice.keeps_results == keeps_results)
        return ", or ".join(f"{' '.join(advice.overrides)} ({_gb(advice.bytes)} GB)" for advice in chosen)

    same, other = options(True), options(False)
    if same:
        remedy = f"set {same}" + (f". Or set {other}, {_CHANGES_RESULTS}" if other else "")
    else:
        remedy = f"set {other}, {_CHANGES_RESULTS}" if other else "take a smaller model, or a larger GPU"
    if need.work.trains and need.work.model.shape.delta_net and not has_delta_kernel():
        remedy += f". Its linear attention needs less once you {install_hint(EXTRAS['linear-attention'])}"
    return remedy


def _gb(size: int) -> str:
    return f"{size / GB:.1f}"
