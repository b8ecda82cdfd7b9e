"""What becomes of each `train.trl.*` field: it is honoured, or refused by name.

A field that is accepted and then ignored would give a false null result. So the honoured ones are listed,
and whatever a later TRL adds is refused until it has been looked at.
"""

import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.version import require_extra

Fields = Mapping[str, Any]

# `rollout_func` leaves these to its caller, so the episode loop applies them.
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "cache_implementation")

HONOURED = frozenset(
    [
        *SAMPLING,
        *["generation_kwargs", "shuffle_dataset", "mask_truncated_completions", "model_init_kwargs"],
        # The objective
        *["loss_type", "beta", "epsilon", "epsilon_high", "delta", "num_iterations"],
        *["multi_objective_aggregation", "importance_sampling_level", "top_entropy_quantile"],
        *["off_policy_mask_threshold", "use_bias_correction_kl", "router_aux_loss_coef"],
        *["sapo_temperature_neg", "sapo_temperature_pos"],
        *["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"],
        *["entropy_coef", "use_adaptive_entropy", "entropy_coef_min", "entropy_coef_max"],
        *["entropy_coef_delta", "entropy_target"],
        *["sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"],
        # The optimizer
        *["lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"],
        *["optim", "optim_args", "optim_target_modules"],
        *["weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"],
        # Numerics, memory and speed
        *["disable_dropout", "cast_lm_head_to_fp32", "tf32", "full_determinism", "pad_to_multiple_of"],
        *["activation_checkpointing", "activation_checkpointing_kwargs", "torch_empty_cache_steps"],
        *["gradient_checkpointing", "gradient_checkpointing_kwargs"],
        *["torch_compile", "torch_compile_backend", "torch_compile_mode"],
        *["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_timeout"],
        # vLLM, beside the model on each GPU
        *["use_vllm", "vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_enable_sleep_mode"],
        *["vllm_model_impl", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"],
        *["vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min"],
        # The log
        *["log_completions", "num_completions_to_print", "log_level"],
    ]
)

# By the start of the field's name.
_REFUSALS = {
    ("gradient_accumulation", "generation_batch", "steps_per_generation", "auto_find"): (
        "it follows from train.prompts_per_step and train.micro_batch; set those"
    ),
    ("reward_weights",): "set reward.weights.NAME",
    ("seed", "data_seed"): "set seed, which also orders the data",
    ("bf16", "fp16"): "set train.precision",
    ("use_cpu",): "set train.device",
    ("save_", "resume_", "ignore_data", "load_best", "enable_jit", "output_dir"): (
        "ablate keeps the checkpoints; see train.save_steps and train.keep_optimizer"
    ),
    ("eval_", "do_", "per_device_eval", "num_generations_eval", "metric_for"): (
        "ablate evaluates checkpoints in jobs of their own; see eval.*"
    ),
    ("logging_", "disable_tqdm"): "every step is logged to metrics.jsonl",
    ("report_to", "run_name", "project", "trackio"): "set tracking",
    ("hub_", "push_to"): "nothing leaves the machine; upload final/ yourself",
    ("deepspeed", "fsdp", "ds3_", "accelerator_config", "parallelism"): "set launcher.accelerate",
    ("vllm_",): "vLLM runs colocated, with an engine for each process, since episodes end at different turns",
    ("use_transformers", "transformers_cont"): (
        "rollouts come from ablate's episode loop, which does not use it"
    ),
}

LOSS_TYPES = ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo")
_CORRECTS, _CORRECTION_MODE = "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"
# TRL finds out that these are wrong only in the first step.
_CHOICES = {
    "loss_type": LOSS_TYPES,
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_model_impl": ("auto", "vllm", "transformers"),
    _CORRECTION_MODE: ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
}
# The loop reads one sampled token for each row and step, and sets these itself.
_LOOP_OWNED = (
    *("num_beams", "num_return_sequences", "max_new_tokens", "max_length", "stop_strings"),
    *("eos_token_id", "pad_token_id", "use_cache", "disable_compile", "prompt_lookup_num_tokens"),
)


def why_refused(name: str) -> str | None:
    """Return what takes the place of a field that is not honoured, if anything does."""
    return next((reason for prefixes, reason in _REFUSALS.items() if name.startswith(prefixes)), None)


def check_fields(trl: Fields) -> None:
    """Raise `UserError` for a field of `train.trl` that would fail, or be ignored, once training starts."""
    from transformers import GenerationConfig
    from trl import GRPOConfig

    types = {field.name: field.type for field in dataclasses.fields(GRPOConfig)}
    for name, value in trl.items():
        if name not in types:
            hint = suggest(name, sorted(HONOURED))
            hint = hint if hint.endswith("?") else "see TRL's documentation for the fields of this version"
            raise UserError(f"train.trl.{name} is not a field of GRPOConfig; {hint}")
        if name not in HONOURED:
            reason = why_refused(name) or "it would have no effect here"
            raise UserError(f"train.trl.{name} is refused: {reason}")
        _check_value(name, value, types[name])
    for name in trl.get("generation_kwargs") or {}:
        if name in SAMPLING:
            raise UserError(f"train.trl.generation_kwargs.{name} is refused: set train.trl.{name}")
        if name in _LOOP_OWNED or not hasattr(GenerationConfig(), name):
            raise UserError(f"train.trl.generation_kwargs.{name} is refused: it is not a sampling setting")
    for field in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        for name in ("every_n_layers", "offload"):
            if name in (trl.get(field) or {}):
                raise UserError(f"train.trl.{field}.{name} is refused: TRL drops it after the first rollout")
    _check_vllm(trl)
    if trl.get("sync_ref_model") and not trl.get("beta"):
        raise UserError("train.trl.sync_ref_model needs train.trl.beta above 0")
    if trl.get("temperature", 1) <= 0 or trl.get("num_iterations", 1) < 1:
        raise UserError("train.trl.temperature and train.trl.num_iterations must be above 0")
    try:  # the machine that plans may have no GPU
        GRPOConfig(**{**trl, "tf32": None, "use_vllm": False}, use_cpu=True, bf16=False)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"train.trl ({', '.join(trl)}): {one_line(error)}") from None
    if "lr_scheduler_type" in trl:
        _check_schedule(trl)


def _check_schedule(trl: Fields) -> None:
    import torch
    from transformers import get_scheduler

    name, options = trl["lr_scheduler_type"], trl.get("lr_scheduler_kwargs")
    if isinstance(options, str):  # JSON, which `GRPOConfig` has just read
        options = json.loads(options)
    optimizer = torch.optim.SGD([torch.zeros(1, device="cpu")], lr=1.0)
    try:
        get_scheduler(name, optimizer, 0, 1_000_000, scheduler_specific_kwargs=options)
    except (ValueError, TypeError) as error:
        raise UserError(f"train.trl.lr_scheduler_kwargs does not fit {name}: {one_line(error)}") from None


def vllm_correction(trl: Fields) -> dict[str, Any]:
    """Return how the loss corrects for vLLM's rounding, as fields of `GRPOConfig`.

    TRL's own default weighs whole episodes, and the longer one is, the less. That would confound arms which
    differ in length. With a filter, the sampler's chances are not the policy's, so they cannot correct it.
    """
    defaults = {_CORRECTS: not _sampling_filters(trl), _CORRECTION_MODE: "token_truncate"}
    return {name: trl.get(name, default) for name, default in defaults.items()}


def _sampling_filters(trl: Fields) -> list[str]:
    idle = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    return [name for name, value in idle.items() if trl.get(name) not in (None, value)]


def _check_vllm(trl: Fields) -> None:
    if trl.get(_CORRECTS) and _sampling_filters(trl):
        raise UserError(
            f"train.trl.{_sampling_filters(trl)[0]} would bias the importance correction of vLLM's rollouts; "
            f"drop it, or train.trl.{_CORRECTS}"
        )
    if trl.get("loss_type") == "vespo" and trl.get(_CORRECTION_MODE, "").startswith("sequence"):
        raise UserError(f"train.trl.{_CORRECTION_MODE}: vespo takes only token_truncate and token_mask")
    share = trl.get("vllm_gpu_memory_utilization", 1)
    if not 0 < share <= 1:
        raise UserError(f"train.trl.vllm_gpu_memory_utilization={share}: expected a share, such as 0.3")
    if not trl.get("use_vllm"):
        return
    for name in ("generation_kwargs", "cache_implementation"):
        if trl.get(name):
            raise UserError(f"train.trl.{name} is a setting of transformers' generate; drop it or use_vllm")
    require_extra("vllm", "train.trl.use_vllm")


def _check_value(name: str, value: Any, annotation: Any) -> None:
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise UserError(f"train.trl.{name}={value}: {suggest(str(value), _CHOICES[name])}")
        return
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError:
        kinds = typing.get_args(annotation) or [annotation]
        expected = " or ".join(getattr(k, "__name__", str(k)) for k in kinds).replace("NoneType", "null")
        raise UserError(f"train.trl.{name}={value}: expected {expected}") from None
