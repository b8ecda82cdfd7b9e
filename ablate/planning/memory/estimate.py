"""The memory that one process of a run needs, in each of its phases. `docs/memory.md` explains the parts."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ablate.launch.distributed import read_profile
from ablate.planning.memory.activations import FP32, Passes
from ablate.planning.preflight.architecture import Architecture
from ablate.planning.preflight.client import Facts
from ablate.rollout.engine_memory import GB, EngineMemory, engine_context, size_engine
from ablate.rollout.generators import why_not_vllm
from ablate.rollout.init_kwargs import InitKwargs
from ablate.spec.config import Config
from ablate.spec.plan import Stage
from ablate.spec.version import why_not_extra
from ablate.trainers import batches, recomputation
from ablate.trainers.base import trainer_for

ENGINE, RESERVE = "vLLM", "reserve"
# What no tensor shows: CUDA's context and libraries, and the gaps between the allocator's blocks.
_CONTEXT_BYTES, _GAPS = GB, 0.1
_4BIT_BYTES = 0.5 + 1 / 64  # with a scale of one byte for each 64 weights
_ZERO_BUCKET, _ZERO3_GATHERED = 500_000_000, 1_000_000_000  # parameters; DeepSpeed's defaults
# The bytes that an optimizer keeps for a parameter, by a part of its name. AdamW keeps two moments in fp32.
_MOMENTS = {"8bit": 2, "4bit": 1, "sgd": 0, "adafactor": 0, "lomo": 0, "lion": 4, "rmsprop": 4, "adagrad": 4}

Parts = dict[str, int]


@dataclass(frozen=True)
class Device:
    bytes: int
    has_bf16: bool = True
    is_gpu: bool = True


@dataclass(frozen=True)
class Workload:
    """An arm, as far as its memory goes."""

    config: Config
    model: Architecture
    longest_prompt: int
    trains: bool = True
    has_choices: bool = False
    router_loss: bool = False

    @property
    def length(self) -> int:
        """The tokens of an episode that reaches its limit."""
        length = self.longest_prompt + self.config.task.max_completion_length
        return min(length, self.model.context or length)


@dataclass(frozen=True)
class Memory:
    phases: dict[str, Parts]  # the bytes of each part
    available: int  # the run's share of its device
    rollout_rows: int | None  # the episodes that fit at once, if those are fewer than a step has

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def bytes(self) -> int:
        return sum(self.phases[self.peak_phase].values())

    @property
    def fits(self) -> bool:
        return self.bytes <= self.available


def estimate(work: Workload, device: Device) -> Memory:
    """Return what a process needs of `device` if every episode reaches its limit.

    A job that runs out of memory in its warm start, its rollouts or an evaluation tries again with fewer
    rows, and no setting is needed for that. So those phases count with as few as it takes.

    Example:
        estimate(work, Device(24 * GB)).phases["loss"]  # {"weights": 6411347968, "optimizer": ...}
    """
    run, phases, fewer_rows = _Run(work, device), {}, None
    if work.config.has_warm_start:
        phases["warm start"] = run.warm_start()
    if work.trains:
        rows = batches.rollout_rows(work.config)
        while rows > 1 and not run.uses_vllm("train") and sum(run.rollouts(rows).values()) > run.available:
            fewer_rows = rows = rows // 2
        phases |= {"loss": run.loss(), "rollouts": run.rollouts(rows)}
    if not work.config.eval.server.url:
        phases["evaluation"] = run.evaluation()
    return Memory(phases, run.available, fewer_rows)


def loss_bytes(config: Config, facts: Facts, router_loss: bool) -> dict[str, int]:
    """Return what the loss needs without activation checkpointing and vLLM, on each kind of device.

    With these figures a job decides whether to checkpoint. It is empty where there is nothing to decide.
    """
    model, is_open = facts.architecture, recomputation.asked_for(config) is None
    if model is None or not is_open or not trainer_for(config).can.use_rollouts:
        return {}
    work = Workload(config, model, facts.longest_prompt or 0, router_loss=router_loss)
    devices = Device(0, has_bf16=False, is_gpu=False), Device(0, has_bf16=False), Device(0)
    return {
        recomputation.kind_of_device(device.is_gpu, device.has_bf16): _Run(work, device).loss_if_all_is_kept()
        for device in devices
    }


@cache
def has_delta_kernel() -> bool:
    return why_not_extra("linear-attention") is None


class _Run:
    def __init__(self, work: Workload, device: Device) -> None:
        config = work.config
        self._work, self._config, self._model, self._device = work, config, work.model, device
        self.available = device.bytes // config.launcher.runs_per_gpu
        precision, asked = config.train.precision, InitKwargs.of(config)
        self._size = FP32 if precision == "fp32" or (precision == "auto" and not device.has_bf16) else 2
        if asked.dtype not in (
            None,
            "float32",
        ):  # a checkpoint's own, as with `auto`, is nearly always 16 bits
            self._size = 2
        self._processes, self._zero = config.launcher.world_size, _deepspeed(config.launcher.accelerate)

        lora = config.model.lora
        given = 0 if config.has_warm_start else work.model.given_adapter
        self._adapter = work.model.lora_parameters(lora.rank, lora.targets) if lora else given
        # Only a frozen base is held in 16 bits. DeepSpeed keeps the exact weights with the optimizer.
        weight_bytes = self._size if self._adapter or self._zero else FP32
        if asked.dtype:
            weight_bytes = FP32 if asked.dtype == "float32" else 2
        self._passes = Passes(
            work.model,
            self._size,
            weight_bytes,
            trains_base=not self._adapter,
            checkpointing=recomputation.asked_for(config) is not False,  # else it is off only where that fits
            has_delta_kernel=device.is_gpu and has_delta_kernel(),
            is_eager=bool(asked.attention),
            on_gpu=device.is_gpu,
            has_small_tiles=not device.is_gpu and self._size == FP32 and _takes_one_pass_head(config),
        )

    def loss(self) -> Parts:
        length = min(self._work.length, self._engine_limit or self._work.length)
        engine = self._engine("train", batches.rows_per_process(self._config))
        return self._with_reserve(
            self._of_loss(self._passes, length), engine.bytes_during_loss if engine else 0
        )

    def loss_if_all_is_kept(self) -> int:
        # The job's machine may lack the kernel that this one has.
        passes = replace(self._passes, checkpointing=False, has_delta_kernel=False)
        return sum(self._with_reserve(self._of_loss(passes, self._work.length)).values())

    def _of_loss(self, passes: Passes, length: int) -> Parts:
        config = self._config
        rows, limit = (
            batches.planned_micro_batch(config),
            batches.tokens_per_pass(config, self._work.router_loss),
        )
        tokens = max(length, min(rows * length, limit or rows * length))
        labelled = min(tokens, rows * config.task.max_completion_length)
        parts = self._at_rest()
        parts["gradients"] += self._gradients
        parts["activations"] = passes.of_loss(tokens, length, labelled)
        if self._adapter and not self._device.is_gpu and "packed_weights" in config.train.fast.chosen():
            parts["weights"] += 2 * self._model.shape.parameters  # the decoder keeps its copy in 16 bits
        if self._zero_stage == 3:
            parts["weights"] += self._size * min(self._model.shape.parameters, _ZERO3_GATHERED)
        return parts

    def rollouts(self, rows: int) -> Parts:
        parts, engine = self._at_rest(), self._engine("train", batches.rows_per_process(self._config))
        if engine:
            return self._with_reserve(parts, engine.total_bytes)
        if self._zero_stage == 3:  # it gathers all of them to generate
            parts["weights"] += self._size * self._model.shape.parameters
        return self._with_reserve(parts | {"cache": self._passes.of_generation(rows, self._work.length)})

    def warm_start(self) -> Parts:
        rank, length = self._config.warm_start.lora_rank, self._work.length
        stays_as_given = rank and not self._config.model.adapter  # else it is loaded exactly, to be changed
        weight_bytes, parameters = self._size if stays_as_given else FP32, self._model.shape.parameters
        base = self._base_bytes(weight_bytes) if stays_as_given else FP32 * parameters
        passes = replace(self._passes, weight_bytes=weight_bytes, trains_base=not rank, checkpointing=True)
        trained = self._model.lora_parameters(rank) if rank else parameters
        parts = {
            "weights": base + (FP32 * trained if rank else 0),
            "optimizer": 2 * FP32 * trained,
            "gradients": FP32 * trained,
            "activations": passes.of_loss(length, length, length),
        }
        return self._with_reserve(parts)

    def evaluation(self) -> Parts:
        engine = self._engine("evaluate", 1)
        if engine:
            return self._with_reserve({}, engine.total_bytes)
        passes = replace(self._passes, weight_bytes=self._size, trains_base=False)
        weights = self._base_bytes(self._size) + FP32 * self._adapter
        return self._with_reserve({"weights": weights, "cache": passes.of_generation(1, self._work.length)})

    def uses_vllm(self, stage: Stage) -> bool:
        return why_not_vllm(self._config, stage, self._device.is_gpu, self._work.has_choices) is None

    def _engine(self, stage: Stage, rows: int) -> EngineMemory | None:
        if not self.uses_vllm(stage):
            return None
        config, model = self._config, self._model
        context = engine_context(self._work.longest_prompt, config.task.max_completion_length, model.context)
        return size_engine(
            model.shape,
            (self._engine_limit if stage == "train" else None) or context,
            rows,
            self.available,
            beside_trainer=stage == "train",
            shares_gpu=config.launcher.runs_per_gpu > 1,
            trl=config.train.trl,
            number_bytes=self._size,
        )

    def _at_rest(self) -> Parts:
        """Return what the trainer holds between two updates."""
        trl, base = self._config.train.trl, self._base_bytes(self._passes.weight_bytes)
        shards = self._processes if self._zero_stage == 3 else 1
        name = str(trl.get("optim", ""))
        moments = next((size for part, size in _MOMENTS.items() if part in name), 2 * FP32)
        optimizer, buckets = self._trained * moments * self._trained_bytes // FP32, 0
        if self._zero:  # its share of the moments, and of the weights and their gradients in fp32
            on_cpu = self._zero.get("offload_optimizer_device", "none") != "none"
            sharers = self._processes if self._zero_stage else 1
            optimizer = 0 if on_cpu else self._trained * (moments + 2 * FP32) // sharers
            buckets = self._size * _ZERO_BUCKET
        elif self._processes > 1:  # DDP sends a copy
            buckets = self._trained * self._trained_bytes
        return {
            "weights": (base + self._trained_bytes * self._adapter) // shards,
            "reference": base // shards if trl.get("beta") and not self._adapter else 0,
            "optimizer": optimizer,
            "gradients": buckets,
        }

    def _base_bytes(self, of_a_weight: int) -> int:
        packed = self._model.linear_parameters if self._config.model.load_in_4bit else 0
        return int(_4BIT_BYTES * packed) + of_a_weight * (self._model.shape.parameters - packed)

    @property
    def _engine_limit(self) -> int | None:
        """The tokens at which a training episode ends, if the config limits vLLM's context."""
        return self._config.train.trl.get("vllm_max_model_length") if self.uses_vllm("train") else None

    @property
    def _trained(self) -> int:
        return self._adapter or self._model.shape.parameters

    @property
    def _trained_bytes(self) -> int:
        return FP32 if self._adapter and not self._zero else self._passes.weight_bytes

    @property
    def _gradients(self) -> int:
        return self._trained * self._trained_bytes // (self._processes if self._zero_stage >= 2 else 1)

    @property
    def _zero_stage(self) -> int:
        return int(self._zero["zero_stage"]) if self._zero else 0

    def _with_reserve(self, parts: Parts, engine: int = 0) -> Parts:
        reserve = _CONTEXT_BYTES + int(_GAPS * sum(parts.values())) if self._device.is_gpu else 0
        return {name: size for name, size in (parts | {ENGINE: engine, RESERVE: reserve}).items() if size}


def _takes_one_pass_head(config: Config) -> bool:
    """Return whether the output layer is that of `trainers/head.py` on a CPU in fp32. In doubt, no."""
    return "labelled_head" in config.train.fast.chosen() and not batches.split_dependence(config)


@cache
def _deepspeed(profile: str | None) -> dict[str, Any]:
    """Return DeepSpeed's settings in an Accelerate config, or none if it does not use DeepSpeed."""
    settings = read_profile(Path(profile)) if profile else {}
    if settings.get("distributed_type") != "DEEPSPEED":
        return {}
    own: dict[str, Any] = {"zero_stage": 2} | (settings.get("deepspeed_config") or {})
    return own
