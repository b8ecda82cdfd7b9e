"""Loads a model and its tokenizer from folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ablate.rollout.codec import Codec
from ablate.spec.config import Config
from ablate.store.files import try_json
from ablate.store.runs import RunFolder


@dataclass(frozen=True)
class Policy:
    """A whole model, and perhaps an adapter on it."""

    base: Path
    adapter: Path | None
    config: Config

    @classmethod
    def given(cls, config: Config) -> "Policy":
        """The model that a localized config names."""
        model = config.model
        assert model.name, "a model built from scratch exists only after its warm start"
        return cls(Path(model.name), Path(model.adapter) if model.adapter else None, config)

    @classmethod
    def start(cls, config: Config, warm_start: RunFolder) -> "Policy":
        return cls(warm_start.final, None, config) if config.has_warm_start else cls.given(config)

    def at(self, checkpoint: Path) -> "Policy":
        """What training made of this policy."""
        if (checkpoint / "adapter_config.json").exists():
            return Policy(self.base, checkpoint, self.config)
        return Policy(checkpoint, None, self.config)

    def load_model(self, dtype: Any, trainable: bool = False, **options: Any) -> Any:
        model = AutoModelForCausalLM.from_pretrained(
            str(self.base), **{"dtype": dtype} | self._trust | options
        )
        if self.adapter is None:
            return model
        from peft import PeftModel
        from transformers.integrations import is_deepspeed_zero3_enabled

        in_fp32 = not is_deepspeed_zero3_enabled()  # ZeRO-3 cannot gather weights of mixed precisions
        return PeftModel.from_pretrained(
            model, str(self.adapter), is_trainable=trainable, autocast_adapter_dtype=in_fp32
        )

    def load_codec(self) -> Codec:
        folders = (self.adapter, self.base)
        folder = next((f for f in folders if f and (f / "tokenizer_config.json").exists()), self.base)
        tokenizer = AutoTokenizer.from_pretrained(str(folder), **self._trust)
        text_config = AutoConfig.from_pretrained(str(self.base), **self._trust).get_text_config()
        context = getattr(text_config, "max_position_embeddings", None)
        return Codec(tokenizer, context, self.config.model.chat_template_kwargs, self._declared_end_ids())

    @property
    def _trust(self) -> dict[str, Any]:
        return {"trust_remote_code": self.config.model.trust_remote_code}

    def _declared_end_ids(self) -> list[int]:
        settings = try_json(self.base / "generation_config.json") or try_json(self.base / "config.json") or {}
        ids = settings.get("eos_token_id")
        return [] if ids is None else ids if isinstance(ids, list) else [ids]
