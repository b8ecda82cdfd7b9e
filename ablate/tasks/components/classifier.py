"""A sequence classifier as a reward component."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError, one_line, suggest
from ablate.store.models import load_whole
from ablate.tasks.episode import Prompt


class RewardModel:
    """Scores prompt and completion together. The weights load on first use.

    Without a `label` the score is the model's only logit, as in TRL. With one it is that label's
    probability, as in transformers' `text-classification` pipeline.
    """

    def __init__(
        self, path: str, label: str | None = None, batch_size: int = 8, trust_remote_code: bool = False
    ) -> None:
        self._path = path
        self._label = label
        self._batch_size = batch_size
        self._trust = trust_remote_code
        if Path(path).is_dir():  # a hub name is left only in a job that never calls this component
            self._checked_config()

    def __call__(self, prompts: list[Prompt], completions: list[Any]) -> list[float]:
        import torch

        _, model = self._loaded
        dialogues = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        scores: list[float] = []
        for first in range(0, len(dialogues), self._batch_size):
            batch = self._encoded(dialogues[first : first + self._batch_size])
            with torch.inference_mode():
                logits = model(**batch.to(model.device)).logits.float()
            scores += self._scores(logits, model.config).tolist()
        return scores

    def _checked_config(self) -> Any:
        """Return the model's config, or raise `UserError` if it has no trained head that gives the score."""
        import transformers

        try:
            config = transformers.AutoConfig.from_pretrained(self._path, trust_remote_code=self._trust)
        except (OSError, ValueError) as error:
            raise UserError(f"the model cannot be loaded: {one_line(error)}") from None
        saved_as = config.architectures or []
        # For a class that transformers does not have, only loading the weights can tell.
        if saved_as and all(
            hasattr(transformers, name) and not name.endswith("ForSequenceClassification")
            for name in saved_as
        ):
            raise UserError(
                f"the model was saved as {saved_as[0]}, which is not a sequence classifier, so its scores "
                "would be random; give a trained sequence classifier"
            )
        labels = list(config.id2label.values())
        if self._label is None and len(labels) > 1:
            raise UserError(
                f"the model has {len(labels)} labels; set `label` to the one to reward: "
                f"{', '.join(labels[:20])}"
            )
        if self._label is not None and self._label not in labels:
            raise UserError(f"the model has no label {self._label}; {suggest(self._label, labels)}")
        return config

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self._path, trust_remote_code=self._trust)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        # Loading must not move the run's random numbers. Naming no device keeps CUDA from starting.
        with torch.random.fork_rng(devices=[]):
            model = load_whole(
                AutoModelForSequenceClassification,
                self._path,
                "the reward model",
                config=self._checked_config(),
                trust_remote_code=self._trust,
            )
        text_config = model.config.get_text_config()
        # A decoder scores the last token that is no padding, so its own pad token must stay.
        if self._label is not None and text_config.pad_token_id is not None:
            tokenizer.pad_token_id = text_config.pad_token_id
        text_config.pad_token_id = tokenizer.pad_token_id
        return tokenizer, model.eval().to("cuda" if torch.cuda.is_initialized() else "cpu")

    def _encoded(self, dialogues: list[Prompt]) -> Any:
        """Return a padded batch. TRL adds no special tokens, and a chat template writes its own."""
        tokenizer, _ = self._loaded
        encodings = []
        for dialogue in dialogues:
            special = self._label is not None
            if isinstance(dialogue, str):
                text = dialogue
            elif tokenizer.chat_template:
                text, special = tokenizer.apply_chat_template(dialogue, tokenize=False), False
            else:
                text = "\n".join(message["content"] for message in dialogue)
            encodings.append(tokenizer(text, add_special_tokens=special))
        longest = max(len(encoding["input_ids"]) for encoding in encodings)
        if self._label is not None and longest > tokenizer.model_max_length:
            raise UserError(
                f"a prompt and its completion have {longest} tokens, and the classifier reads "
                f"{tokenizer.model_max_length}; lower task.max_completion_length, or shorten the prompts"
            )
        return tokenizer.pad(encodings, padding_side="right", return_tensors="pt")

    def _scores(self, logits: Any, config: Any) -> Any:
        if self._label is None:
            return logits[:, 0]
        index = next(index for index, label in config.id2label.items() if label == self._label)
        if config.problem_type == "regression":
            return logits[:, index]
        if config.problem_type == "multi_label_classification" or config.num_labels == 1:
            return logits[:, index].sigmoid()
        return logits.softmax(dim=-1)[:, index]
