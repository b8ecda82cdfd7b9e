"""Sorts `train.trl.model_init_kwargs` by what each key changes, and so by the stages that it applies to.

Planning asks here too, so it needs no torch.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line, suggest

KEY = "train.trl.model_init_kwargs"
DTYPES = ("bfloat16", "float16", "float32", "auto")
_KERNELS = ("attn_implementation", "experts_implementation", "use_kernels")
# By the start of the key.
_REFUSALS = {
    ("trust_remote_code",): "set model.trust_remote_code",
    ("revision",): "set model.revision",
    ("quantization_config", "load_in_", "bnb_"): "for QLoRA, set model.load_in_4bit=true",
    (
        "device_map",
        "max_memory",
        "offload_",
        "tp_",
        "low_cpu_mem",
    ): "ablate chooses the model's device; leave it out",
    ("cache_dir", "local_files_only", "force_download"): "planning fetches the model; see HF_HOME",
}


@dataclass(frozen=True)
class InitKwargs:
    """What a run asks of `from_pretrained`.

    Attributes:
        overrides: Fields of the model's config. They make another model, so they apply in every stage.
        dtype: One of `DTYPES`, which the weights are held in from GRPO on. None leaves it to ablate.
        kernels: How GRPO computes the same model, such as with flash attention.
    """

    overrides: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    kernels: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config) -> "InitKwargs":
        """Return the config's own, or raise `UserError` for a key that is refused whatever the model."""
        given = as_given(config)
        for name in given:
            for prefixes, reason in _REFUSALS.items():
                if name.startswith(prefixes):
                    raise UserError(f"{KEY}.{name} is refused: {reason}")
        dtype, older_spelling = given.pop("dtype", None), given.pop("torch_dtype", None)
        if dtype and older_spelling and dtype != older_spelling:
            raise UserError(f"{KEY}: dtype={dtype} contradicts torch_dtype={older_spelling}; drop one")
        dtype = older_spelling if dtype is None else dtype
        if dtype not in (None, *DTYPES):
            raise UserError(f"{KEY}.dtype={dtype}: choose from {', '.join(DTYPES)}")
        kernels = {name: given.pop(name) for name in _KERNELS if name in given}
        if isinstance(given.get("text_config"), dict):  # a checkpoint of such a model has no such level
            given |= given.pop("text_config")
        return cls(given, dtype, kernels)

    @property
    def attention(self) -> dict[str, str]:
        """The choice of attention that applies in every stage. For some models, only `eager` is exact."""
        return {"attn_implementation": "eager"} if self.kernels.get("attn_implementation") == "eager" else {}

    def applied_to(self, architecture: Any) -> Any:
        """Set the overrides in a model's config and in its text part, and return that config."""
        parts = (architecture, architecture.get_text_config())
        for name, value in self.overrides.items():
            holders = [part for part in parts if hasattr(part, name)]
            if not holders:
                hint = suggest(name, sorted({"dtype", *_KERNELS, *parts[1].to_dict()}))
                hint = hint if hint.endswith("?") else "see its config.json"
                raise UserError(f"{KEY}.{name} is not a field of this model's config; {hint}")
            try:
                for holder in holders:
                    setattr(holder, name, value)
            except Exception as error:  # the config's validators raise the hub client's own errors
                raise UserError(f"{KEY}.{name}={value}: {one_line(error)}") from None
        return architecture


def as_given(config: Config) -> dict[str, Any]:
    """Return a copy of the setting, which TRL also takes as JSON. Other trainers read it as they like."""
    given = config.train.trl.get("model_init_kwargs") if config.train.trainer_name == "trl" else None
    try:
        return {**(json.loads(given) if given and isinstance(given, str) else given or {})}
    except (ValueError, TypeError):
        raise UserError(f"{KEY}={given}: expected a mapping, such as {{dtype:bfloat16}}") from None
