"""Loads a model and its tokenizer from folders."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ablate.rollout.codec import Codec
from ablate.rollout.init_kwargs import InitKwargs
from ablate.rollout.quantization import dequantized, in_4_bits, keep_packing
from ablate.rollout.runtime import Machine
from ablate.spec.config import Config
from ablate.store.files import try_json
from ablate.store.models import load_whole
from ablate.store.runs import RunFolder


@dataclass(frozen=True)
class Policy:
    """A whole model, and perhaps an adapter on it."""

    base: Path
    adapter: Path | None
    config: Config
    origin: "Policy | None" = None  # what it was trained from

    @classmethod
    def given(cls, config: Config) -> "Policy":
        """Return the model that the config names. Its paths must be local already."""
        model = config.model
        assert model.name, "a model built from scratch exists only after its warm start"
        return cls(Path(model.name), Path(model.adapter) if model.adapter else None, config)

    @classmethod
    def start(cls, config: Config, warm_start: RunFolder) -> "Policy":
        """Return the start policy: the result of the warm start, or else the given model."""
        return cls(warm_start.final, None, config) if config.has_warm_start else cls.given(config)

    def at(self, checkpoint: Path) -> "Policy":
        """Return the policy that `checkpoint` holds, which was trained from this one."""
        if (checkpoint / "adapter_config.json").exists():
            return Policy(self.base, checkpoint, self.config, self)
        return Policy(checkpoint, None, self.config, self)

    def load_for_generation(self, machine: Machine) -> Any:
        """Return the model on the machine's device, ready for an evaluation or for `check`."""
        model = self.load_model(self.generation_dtype(machine)).to(machine.device)
        machine.prepare(model)
        return model

    def generation_dtype(self, machine: Machine) -> torch.dtype:
        """Return what GRPO computes in: 16 bits, if either the precision or the weights have no more."""
        return self.held_dtype(machine.dtype) if machine.precision == "fp32" else machine.dtype

    def held_dtype(self, default: torch.dtype) -> torch.dtype:
        """Return the dtype that `model_init_kwargs` asks for, or else `default`."""
        name = self.init_kwargs.dtype
        if name == "auto":
            return self.load_architecture().dtype or default
        return getattr(torch, name) if name else default

    def variant(self, machine: Machine) -> tuple[Any, ...]:
        """Return a value that is equal for policies that generate alike.

        Arms share the folder of their start policy, and may still load it in different ways.
        """
        asked = self.init_kwargs
        return (
            self.base,
            self.adapter,
            machine,
            self.generation_dtype(machine),
            asked.overrides,
            asked.attention,
        )

    def load_model(self, dtype: Any, trainable: bool = False, **options: Any) -> Any:
        """Return the model with every tensor of its folders, or raise `UserError`."""
        return self._with_adapter(self.load_base(dtype, **options), trainable)

    def load_base(self, dtype: Any, **options: Any) -> Any:
        """Return the model without its adapter. It is on the CPU, unless it is in 4 bits."""
        own = {"dtype": dtype} | self._trust | self.init_kwargs.attention
        if self.init_kwargs.overrides:
            own["config"] = self.load_architecture()
        if self.config.model.load_in_4bit:
            own |= in_4_bits(dtype, self.config.train.device)
        model = load_whole(AutoModelForCausalLM, self.base, "the model", **own | options)
        keep_packing(model)
        return model

    def load_architecture(self) -> Any:
        """Return the model's config, with the fields that `model_init_kwargs` changes."""
        return self.init_kwargs.applied_to(AutoConfig.from_pretrained(str(self.base), **self._trust))

    def unquantized(self) -> "Policy":
        """Return this policy with its weights as they are stored, whatever `model.load_in_4bit` says."""
        model = self.config.model.model_copy(update={"load_in_4bit": False})
        return replace(self, config=self.config.model_copy(update={"model": model}))

    def load_codec(self) -> Codec:
        """Return the tokenizer and chat template, without loading any weights."""
        tokenizer = AutoTokenizer.from_pretrained(str(self._tokenizer_folder), **self._trust)
        text_config = self.load_architecture().get_text_config()
        context, model = getattr(text_config, "max_position_embeddings", None), self.config.model
        return Codec.of(model, tokenizer, context, self._declared_end_ids())

    def whole_model(self, scratch: Path) -> Path:
        """Return a folder that any server can load, which is `scratch` unless the base's own will do.

        An adapter is merged into the base that it was trained on. In 4 bits, that is the rounded one.
        """
        quantized = self.config.model.load_in_4bit
        if not (self.adapter or quantized or self.init_kwargs.overrides):
            return self.base
        from ablate.rollout.adapters import merged

        if quantized:
            base = dequantized(self.load_base(Machine.choose(self.config.train).dtype))
        else:
            base = self.load_base(self.held_dtype(torch.float32))
        merged(self._with_adapter(base, trainable=False)).save_pretrained(scratch)
        self.load_codec().tokenizer.save_pretrained(scratch)
        return scratch

    @property
    def init_kwargs(self) -> InitKwargs:
        return InitKwargs.of(self.config)

    def _with_adapter(self, base: Any, trainable: bool) -> Any:
        if self.adapter is None:
            return base
        from ablate.rollout.adapters import attach

        return attach(base, self.adapter, trainable)

    @property
    def _tokenizer_folder(self) -> Path:
        """The nearest folder with a tokenizer. A user's script may save none, and it would load as empty."""
        folder = self.adapter or self.base
        if (folder / "tokenizer_config.json").exists():
            return folder
        return self.origin._tokenizer_folder if self.origin else self.base

    @property
    def _trust(self) -> dict[str, Any]:
        return {"trust_remote_code": self.config.model.trust_remote_code}

    def _declared_end_ids(self) -> list[int]:
        settings = try_json(self.base / "generation_config.json") or try_json(self.base / "config.json") or {}
        ids = settings.get("eos_token_id")
        return [] if ids is None else ids if isinstance(ids, list) else [ids]
