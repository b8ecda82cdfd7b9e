"""A run's rollouts by vLLM: whether it uses them, and its engine."""

from typing import Any

from ablate.rollout.codec import Codec
from ablate.rollout.engine_memory import engine_context, shape_or_bytes, size_engine
from ablate.rollout.generators import (
    VLLM,
    VllmUnusable,
    announce,
    insists_on_vllm,
    is_switched_off,
    why_not_in_job,
)
from ablate.rollout.runtime import Machine
from ablate.rollout.vllm.colocated import ColocatedEngine
from ablate.rollout.vllm.settings import EngineSettings
from ablate.spec.errors import UserError
from ablate.trainers.base import Training
from ablate.trainers.batches import rows_per_process


def uses_vllm(run: Training, machine: Machine, has_choices: bool) -> bool:
    """Return whether the run generates with vLLM, and say so. A resume keeps what it began with."""
    on_gpu, began_with = machine.device == "cuda", _began_with(run)
    reason = why_not_in_job(run.config, "train", on_gpu, has_choices, began_with)
    if reason and began_with == VLLM and not is_switched_off(run.config):
        raise UserError(_cannot_go_on(reason))
    if reason is None and began_with != VLLM and not insists_on_vllm(run.config):
        reason = run.folder.record().without_vllm
    announce(reason, on_gpu)
    return reason is None


def engine_bytes(run: Training, machine: Machine, available: int) -> int:
    """Return the most that the run's engine holds during the loss, out of the bytes that are `available`."""
    config, trl = run.config, run.config.train.trl
    context = engine_context(run.longest_prompt, config.task.max_completion_length, None)
    memory = size_engine(
        shape_or_bytes(run.start.base),
        trl.get("vllm_max_model_length") or context,
        rows_per_process(config),
        available,
        beside_trainer=True,
        shares_gpu=config.launcher.runs_per_gpu > 1,
        trl=trl,
        number_bytes=run.start.generation_dtype(machine).itemsize,
    )
    return memory.bytes_during_loss if machine.device == "cuda" else memory.total_bytes  # it sleeps on a GPU


def start_engine(run: Training, machine: Machine, model: Any, codec: Codec) -> ColocatedEngine:
    """Return the run's engine. On `VllmUnusable`, the supervisor begins the run again without one."""
    config, trl = run.config, run.config.train.trl
    context = engine_context(run.longest_prompt, config.task.max_completion_length, codec.context)
    limit = trl.get("vllm_max_model_length")
    if limit:  # episodes then end there, as they do at the model's own limit
        context = codec.context = min(limit, codec.context or limit)
    settings = EngineSettings(
        machine,
        run.start.generation_dtype(machine),
        context,
        rows_per_process(config),
        config.launcher.runs_per_gpu,
        config.model.trust_remote_code,
        beside_trainer=True,
        trl=trl,
    )
    try:
        return ColocatedEngine(model, run.start.base, codec, settings)
    except VllmUnusable as error:
        if insists_on_vllm(config):
            raise UserError(
                f"vLLM cannot be used: {error}; try `ablate doctor`, or leave out train.trl.use_vllm"
            ) from error
        if _began_with(run) == VLLM:
            raise UserError(_cannot_go_on(str(error))) from error
        raise


def _began_with(run: Training) -> str | None:
    numerics = run.folder.provenance().get("numerics") if run.resume else None
    return (numerics or {}).get("backend")


def _cannot_go_on(cause: str) -> str:
    return (
        f"this run began with vLLM, which cannot be used now: {cause}; continue on a machine where it "
        "works, or continue without it with train.fast.vllm=false"
    )
