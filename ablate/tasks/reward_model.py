"""A sequence classifier as a reward component."""

from functools import cached_property
from typing import Any

from ablate.tasks.episode import Prompt


class RewardModel:
    """Scores prompt and completion together by the first logit, as TRL does. It loads on first use."""

    def __init__(
        self, path: str, label: str | None = None, batch_size: int = 8, trust_remote_code: bool = False
    ) -> None:
        self._path = path
        self._label = label
        self._batch_size = batch_size
        self._trust = trust_remote_code

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._path, trust_remote_code=self._trust)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        with torch.random.fork_rng():  # loading must not move the run's random numbers
            model = AutoModelForSequenceClassification.from_pretrained(
                self._path, num_labels=1, trust_remote_code=self._trust
            )
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return tokenizer, model.eval().to("cuda" if torch.cuda.is_initialized() else "cpu")

    def __call__(self, prompts: list[Prompt], completions: list[Any]) -> list[float]:
        import torch

        tokenizer, model = self._loaded
        texts = [
            self._text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)
        ]
        scores: list[float] = []
        for first in range(0, len(texts), self._batch_size):
            batch = tokenizer(
                texts[first : first + self._batch_size],
                return_tensors="pt",
                padding=True,
                padding_side="right",
                add_special_tokens=False,
            )
            with torch.inference_mode():
                scores += model(**batch.to(model.device)).logits[:, 0].float().tolist()
        return scores

    def _text(self, dialogue: Prompt) -> str:
        tokenizer, _ = self._loaded
        if isinstance(dialogue, str):
            return dialogue
        if tokenizer.chat_template:
            return str(tokenizer.apply_chat_template(dialogue, tokenize=False))
        return "\n".join(message["content"] for message in dialogue)
