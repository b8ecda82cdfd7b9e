"""Reads from what the doctor's study left whether the launcher, vLLM, training and evaluation work.

`trials` holds the study as it was asked for, and perhaps a second run of it without what stopped it.
"""

from collections.abc import Sequence
from typing import Any

from ablate.doctor.lines import NOT_REACHED, Line, Verdict
from ablate.doctor.task import SAVED_STEP, STEPS, STOPPED
from ablate.doctor.trial import Exam, Trial
from ablate.launch.backends.base import backend_for
from ablate.report.units import counted, listed
from ablate.rollout.generators import WITHOUT_VLLM
from ablate.scheduling.graph import Job
from ablate.spec.plan import Stage
from ablate.spec.version import EXTRAS, install_hint, why_not_extra

LOGP_DIFFERENCE = "sampling/sampling_logp_difference/mean"
ROUNDING = 0.1  # the most that it explains of the mean difference in a token's log-probability
_NOT_REACHED: Verdict = "skip", NOT_REACHED
_SWITCH_OFF = "set train.fast.vllm=false to run without it"


def launcher(exam: Exam, trials: Sequence[Trial], from_jobs: Sequence[Line]) -> Verdict:
    settings = exam.launcher
    processes = "1 process" if settings.world_size == 1 else f"{settings.world_size} processes"
    shape = f"{settings.kind}, {processes} for a run"
    if trials and _has_begun(trials[-1]):
        hosts = sorted({line.host for line in from_jobs if line.host})
        return "ok", f"{shape}; jobs ran on {listed(hosts) or 'a node'}"
    if not trials or not trials[-1].jobs:
        return "skip", f"{shape}; no job was started"
    if trials[-1].error or not backend_for(settings).has_queue:
        return "FAIL", f"{shape}: {trials[-1].error or trials[-1].failure}"
    return "FAIL", (
        f"{shape}: no job started on a node; the nodes must see {exam.folder.parent} and this Python, and "
        "launcher.setup must succeed"
    )


def vllm(trials: Sequence[Trial]) -> Verdict:
    if not trials:
        return _NOT_REACHED
    asked = trials[0].exam
    reason = asked.why_not_vllm
    if reason and reason == why_not_extra("vllm"):
        return "warn", f"{reason}, so generating is several times slower; {install_hint(EXTRAS['vllm'])}"
    if reason:
        return "skip", f"not used: {reason}"
    if trials[-1].exam.on_gpu != asked.on_gpu:
        return "skip", "not checked, since torch cannot use the GPU"
    *_, trial = (trial for trial in trials if trial.exam.why_not_vllm is None)
    restarts = [cause for job in trial.jobs for cause in job.folder.record().restarts]
    for cause in filter(None, [*restarts, trial.failure]):
        if cause.startswith("vLLM"):
            return "FAIL", cause
    if trial.failure and not trials[-1].failure:
        return "FAIL", f"the study works only without it: {trial.failure}; {_SWITCH_OFF}"
    logs = (job.folder.log for job in trial.jobs if job.stage == "evaluate" and job.done())
    for line in (line for log in logs for line in log.read_text(errors="replace").splitlines()):
        if line.startswith(WITHOUT_VLLM):
            return "FAIL", f"evaluations cannot use it: {line.removeprefix(WITHOUT_VLLM)}"
    job = _job(trial, "train")
    return weight_sync(job.run_folder.read_metrics()) if job and job.done() else _NOT_REACHED


def weight_sync(records: Sequence[dict[str, Any]]) -> Verdict:
    """Judge a run's log. In the first step, sampler and trainer have the same weights without any sync."""
    # A step whose groups are all flat computes no log-probability.
    measured = [record[LOGP_DIFFERENCE] for record in records if record[LOGP_DIFFERENCE] is not None]
    if len(measured) < 2:
        return "skip", "too few steps had a gradient to compare it with the trainer"
    first, *later = measured
    found = f"log-probabilities differ from the trainer's by {first:.3f}, and after updates {max(later):.3f}"
    if first > 2 * ROUNDING:
        return "FAIL", f"{found}, so vLLM does not compute the same model; {_SWITCH_OFF}"
    if max(later) > max(ROUNDING, 3 * first):
        return "FAIL", f"{found}, so the weight sync does not work; {_SWITCH_OFF}"
    return "ok", f"the weight sync works: {found}"


def training(trials: Sequence[Trial]) -> Verdict:
    trial = trials[-1] if trials else None
    if trial and not trial.jobs:
        return "FAIL", f"the study could not be planned: {trial.error}"
    job = trial and _job(trial, "train")
    if not (trial and job and _has_begun(trial)):
        return _NOT_REACHED
    if not (job.done() or _was_stopped(job)):
        return "FAIL", f"{job.folder.record().error or trial.failure} (see {job.folder.log})"
    records, numerics = job.run_folder.read_metrics(), job.run_folder.provenance()["numerics"]
    if not any(record.get("grad_norm") for record in records):
        return "FAIL", f"no step had a gradient; try train.precision=fp32 (see {job.folder.log})"
    return "ok", f"{counted(len(records), 'step')} on {numerics['hardware']}, in {numerics['precision']}"


def resume(trials: Sequence[Trial]) -> Verdict:
    job = _job(trials[-1], "train") if trials else None
    if not (job and _was_stopped(job)):
        return _NOT_REACHED
    if f"Going on from step {SAVED_STEP}." not in job.folder.log.read_text(errors="replace"):
        return "FAIL", "the checkpoint was missing or incomplete; give a root= on another file system"
    if not job.done():
        return "FAIL", f"{job.folder.record().error} (see {job.folder.log})"
    return "ok", f"stopped after step {SAVED_STEP}, and went on from its checkpoint to step {STEPS}"


def evaluation(trials: Sequence[Trial]) -> Verdict:
    jobs = [job for job in trials[-1].jobs if job.stage == "evaluate"] if trials else []
    is_trained = bool(jobs) and all(job.done() for job in trials[-1].jobs if job.stage != "evaluate")
    for job in jobs:
        record = job.folder.record()
        if (record.attempts or is_trained) and not job.done():
            return "FAIL", f"{record.error or 'it did not finish'} (see {job.folder.log})"
    if not (jobs and all(job.done() for job in jobs)):
        return _NOT_REACHED
    if trials[-1].error:
        return "FAIL", f"the table could not be written: {trials[-1].error}"
    return "ok", "the model was scored before and after training, and the table was written"


def _job(trial: Trial, stage: Stage) -> Job | None:
    return next((job for job in trial.jobs if job.stage == stage), None)


def _has_begun(trial: Trial) -> bool:
    return any(job.folder.record().attempts for job in trial.jobs)


def _was_stopped(job: Job) -> bool:
    return any(STOPPED in cause for cause in job.folder.record().restarts)
