"""Loads a model and its tokenizer from folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ablate.rollout.codec import Codec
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

    def load_model(self, dtype: Any, trainable: bool = False, **options: Any) -> Any:
        """Return the model with every tensor of its folders, or raise `UserError`."""
        model = self.load_base(dtype, **options)
        if self.adapter is None:
            return model
        from ablate.rollout.adapters import attach

        return attach(model, self.adapter, trainable)

    def load_base(self, dtype: Any, **options: Any) -> Any:
        """Return the model without its adapter."""
        options = {"dtype": dtype} | self._trust | options
        return load_whole(AutoModelForCausalLM, self.base, "the model", **options)

    def load_codec(self) -> Codec:
        """Return the tokenizer and chat template, without loading any weights."""
        tokenizer = AutoTokenizer.from_pretrained(str(self._tokenizer_folder), **self._trust)
        text_config = AutoConfig.from_pretrained(str(self.base), **self._trust).get_text_config()
        context, model = getattr(text_config, "max_position_embeddings", None), self.config.model
        return Codec(tokenizer, context, model.chat_template_kwargs, self._declared_end_ids(), model.date)

    def whole_model(self, scratch: Path) -> Path:
        """Return a folder that any server can load. An adapter is merged into its base, in `scratch`."""
        if self.adapter is None:
            return self.base
        from ablate.rollout.adapters import merged

        merged(self.load_model(torch.float32)).save_pretrained(scratch)
        self.load_codec().tokenizer.save_pretrained(scratch)
        return scratch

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
