"""Which `train.trl.*` fields the others leave without effect, going by TRL's loss and its optimizers.

Each function yields keys with the words that complete "KEY has no effect ...".
"""

import fnmatch
from collections.abc import Iterator, Sequence

from ablate.rollout.generators import why_not_vllm
from ablate.spec.config import Config
from ablate.trainers.batches import planned_micro_batch
from ablate.trainers.trl.fields import HONOURED, Fields, vllm_correction

Inert = tuple[Sequence[str], str]

_NAMES = sorted(HONOURED)
_CLIPPED_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_ONE_UPDATE = "without train.trl.num_iterations above 1, since a single update has a policy ratio of 1"

# The names that each optimizer takes from `optim_args`. Those of other packages are not listed.
_OPTIM_ARGS = {
    "sgd": ("momentum", "dampening", "nesterov"),
    "adagrad": ("lr_decay", "eps"),
    "rmsprop": ("momentum", "alpha", "eps", "centered"),
}
_WITHOUT_OPTIM_ARGS = (
    *("adamw_torch", "adamw_torch_fused", "adafactor", "lomo", "adalomo"),
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    *("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
)
_WITHOUT_BETAS = ("sgd", "adagrad", "rmsprop", "adafactor", "galore", "grokadamw", "lomo")
# The fields of `GenerationConfig` that change what is sampled. The rest serve beams, drafts or caches.
_SAMPLERS = (
    *("do_sample", "min_length", "min_new_tokens", "max_time", "top_h", "typical_p", "guidance_scale"),
    *("epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("remove_invalid_values", "token_healing", "watermarking_config"),
)
_SPEED_ONLY = (
    *("activation_checkpointing*", "gradient_checkpointing*", "torch_*", "ddp_*", "tf32", "full_determinism"),
    *("pad_to_multiple_of", "cache_implementation", "vllm_gpu_memory*", "vllm_max_model_length"),
    *("vllm_enable_sleep_mode", "vllm_model_impl"),
)


def idle_trl_fields(config: Config) -> Iterator[Inert]:
    """Yield the fields that would have no effect under this config, whether or not they are set."""
    trl = config.train.trl | vllm_correction(config.train.trl)
    may_have_gpu = config.train.device != "cpu" and config.launcher.gpus_per_run != 0
    no_vllm = why_not_vllm(config, "train", may_have_gpu, has_choices=False)
    yield from _of_ratio(trl)
    yield from _of_optimizer(trl)
    yield from _of_schedule(trl)
    needs = {
        "sapo_*": ("loss_type=sapo", trl.get("loss_type") == "sapo"),
        "vespo_*": ("loss_type=vespo", trl.get("loss_type") == "vespo"),
        "use_bias_correction_kl": ("beta above 0", trl.get("beta")),
        "ref_model_*": ("sync_ref_model=true", trl.get("sync_ref_model")),
        "entropy_coef_*": ("use_adaptive_entropy=true", trl.get("use_adaptive_entropy")),
        "entropy_target": ("use_adaptive_entropy=true", trl.get("use_adaptive_entropy")),
        "num_completions_to_print": ("log_completions=true", trl.get("log_completions")),
    }
    for pattern, (condition, holds) in needs.items():
        if not holds:
            yield _fields(pattern), f"without train.trl.{condition}"
    if no_vllm:
        yield _fields("vllm_*"), f"without vLLM, and {no_vllm}"
    elif not trl["vllm_importance_sampling_correction"]:
        keys = _fields("vllm_importance_sampling_mode", "vllm_importance_sampling_clip*")
        yield keys, "without train.trl.vllm_importance_sampling_correction=true"
    if config.launcher.world_size == 1:
        yield _fields("ddp_*"), "in one process; see launcher.processes and launcher.gpus_per_run"
    if trl.get("loss_type") == "bnpo" and planned_micro_batch(config) == config.train.completions_per_step:
        cause = "with one micro-batch in a step, where bnpo trains as dapo does; lower train.micro_batch"
        yield _fields("loss_type"), cause
    unread = [name for name in trl.get("generation_kwargs") or {} if name not in _SAMPLERS]
    yield [f"train.trl.generation_kwargs.{name}" for name in unread], "on what is sampled; leave it out"


def speed_only_fields(config: Config) -> Iterator[Inert]:
    """Yield the fields that are fine to set, but that give arms differing only by rounding when swept."""
    yield _fields(*_SPEED_ONLY), "on the objective, only on speed, memory and rounding; give it one value"
    yield _fields("log_*", "num_completions_to_print"), "on training, only on the log; give it one value"
    if config.train.precision in ("auto", "fp32"):
        yield (
            _fields("cast_lm_head_to_fp32"),
            "in fp32, as on a CPU; it has an effect with train.precision=bf16",
        )
    if config.train.trl.get("optim") in ("adamw_torch", "adamw_torch_fused"):
        yield (
            _fields("optim"),
            "between adamw_torch and the default, adamw_torch_fused; they use the same update rule",
        )


def _of_ratio(trl: Fields) -> Iterator[Inert]:
    """Yield the idle fields that act on the ratio between the policy and the one that sampled."""
    loss = trl.get("loss_type", "dapo")
    if loss not in _CLIPPED_LOSSES:
        keys = ["train.trl.epsilon", "train.trl.delta"]
        if loss != "cispo":
            keys.append("train.trl.epsilon_high")
        yield keys, f"under loss_type={loss}, which does not read it; it has an effect under dapo or grpo"
    by_sequence = trl.get("importance_sampling_level") == "sequence"
    if by_sequence and loss == "vespo":
        cause = "under loss_type=vespo, which weighs whole sequences anyway"
        yield _fields("importance_sampling_level"), cause
    if trl.get("num_iterations", 1) > 1:
        return

    # A bound below 1 cuts into a ratio of 1, and vLLM's samples are a little off the policy from the start.
    capped = (trl.get("epsilon_high") or 1) < 1
    idle = []
    if loss in _CLIPPED_LOSSES:
        idle += ["epsilon", "epsilon_high"]
        if (trl.get("delta") or 1) >= 1:
            idle.append("delta")
    if loss == "cispo" and not capped:
        idle.append("epsilon_high")
    if not trl.get("use_vllm"):
        idle.append("off_policy_mask_threshold")
    weighs_tokens = (trl.get("top_entropy_quantile") or 1) < 1 or (
        _is_corrected(trl) and trl.get("vllm_importance_sampling_mode", "").startswith("token")
    )
    if by_sequence and loss != "vespo" and (loss == "cispo" or not weighs_tokens):
        idle.append("importance_sampling_level")
    yield [f"train.trl.{name}" for name in idle], _ONE_UPDATE

    if loss == "sapo" or (loss == "cispo" and not capped) or (loss == "vespo" and not _is_corrected(trl)):
        twin = "grpo" if loss == "sapo" else "dapo"
        yield _fields("loss_type"), f"{_ONE_UPDATE}, at which {loss} trains as {twin} does"
        yield _fields(f"{loss}_*"), _ONE_UPDATE


def _of_optimizer(trl: Fields) -> Iterator[Inert]:
    optim = trl.get("optim", "adamw_torch_fused")
    if any(name in optim for name in _WITHOUT_BETAS):
        yield _fields("adam_*"), f"with optim={optim}; it has an effect with the default, AdamW"
    elif "lion" in optim:
        yield _fields("adam_epsilon"), f"with optim={optim}; it has an effect with the default, AdamW"
    if not optim.startswith(("galore", "apollo")):
        yield _fields("optim_target_modules"), "without a GaLore or APOLLO optimizer as train.trl.optim"
    given = [part.partition("=")[0].strip() for part in (trl.get("optim_args") or "").split(",") if part]
    unread = [name for name in given if name not in _OPTIM_ARGS.get(optim, given)]
    if optim in _WITHOUT_OPTIM_ARGS:
        yield _fields("optim_args"), f"with optim={optim}, which takes none; sgd, adagrad and rmsprop do"
    elif unread:
        known = ", ".join(_OPTIM_ARGS[optim])
        yield _fields("optim_args"), f"through {unread[0]}, since optim={optim} takes only {known}"


def _of_schedule(trl: Fields) -> Iterator[Inert]:
    schedule = trl.get("lr_scheduler_type", "constant_with_warmup")
    if schedule.startswith("constant"):
        cause = "on a constant rate; set a train.trl.lr_scheduler_type that takes it, such as cosine"
        yield _fields("lr_scheduler_kwargs"), cause
    if schedule == "constant":
        cause = "without a schedule that warms up, such as lr_scheduler_type=constant_with_warmup"
        yield _fields("warmup_steps"), cause


def _is_corrected(trl: Fields) -> bool:
    return bool(trl.get("use_vllm") and trl.get("vllm_importance_sampling_correction", True))


def _fields(*patterns: str) -> list[str]:
    return [f"train.trl.{name}" for pattern in patterns for name in fnmatch.filter(_NAMES, pattern)]
