"""The peer's rollouts, rewards and evaluation. All text comes from transformers' `generate`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from omegaconf import DictConfig

from ablate.tasks.episode import OUT_OF_TOKENS, Episode
from ablate.tasks.tool_use import ToolUse
from ablate.tasks.tool_use.task import ToolUseConfig
from benchmarks.sweep import essays, word_problems


@torch.no_grad()
def generate(model: Any, tokenizer: Any, rows: list[list[int]], budget: int, sample: bool) -> list[list[int]]:
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(model.device)
    options = {"do_sample": True, "top_k": 0} if sample else {"do_sample": False}
    output = model.generate(**batch, max_new_tokens=budget, use_cache=True, **options)
    end, turns = tokenizer.eos_token_id, output[:, batch["input_ids"].shape[1] :].tolist()
    return [turn[: turn.index(end) + 1] if end in turn else turn for turn in turns]


class Tools:
    """Several turns, through `rollout_func`. Each is one call of `generate` for the unfinished episodes."""

    def __init__(self, config: DictConfig, tokenizer: Any) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.task = ToolUse(ToolUseConfig(target="peer", describe_tools=False))
        self.rows = self.task.rows(None, "train")
        self.prompts = [{"prompt": str(number)} for number in range(len(self.rows))]
        self.trainer_options = {"rollout_func": self.rollouts, "reward_funcs": self.reward}

    def rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        episodes = self.play(trainer.model, [self.rows[int(number)] for number in prompts], sample=True)
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "env_mask": [episode.model_mask for episode in episodes],
            "logprobs": None,
            "scores": [self.task.score(episode) for episode in episodes],
        }

    def reward(self, scores: list[dict[str, Any]], trainer_state: Any, **_: Any) -> list[float]:
        weights, held = dict(self.config.reward.weights), self.config.curriculum
        if trainer_state.global_step < held.steps:
            weights |= {name: weights[name] / held.divisor for name in held.components if name in weights}
        terms = [
            [(w, score[name]) for name, w in weights.items() if score[name] is not None] for score in scores
        ]
        return [sum(w * value for w, value in own) / sum(w for w, _ in own) for own in terms]

    def evaluate(self, model: Any) -> float:
        rows, size = self.task.rows(None, "test"), self.config.eval_batch
        batches = (self.play(model, rows[first : first + size], False) for first in range(0, len(rows), size))
        return fmean(self.task.score(e)["strict_success_rate"] or 0 for batch in batches for e in batch)

    def play(self, model: Any, rows: list[dict[str, Any]], sample: bool) -> list[Episode]:
        tokenizer, episodes = self.tokenizer, [self.task.begin(row) for row in rows]
        for episode, ids in zip(episodes, self.encode([e.prompt for e in episodes]), strict=True):
            episode.prompt_ids = ids
        while active := [episode for episode in episodes if episode.ending is None]:
            contexts = [episode.prompt_ids + episode.completion_ids for episode in active]
            turns = generate(model, tokenizer, contexts, self.config.max_turn_length, sample)
            self.task.advance(active, tokenizer.batch_decode(turns, skip_special_tokens=True))
            replies = self.encode(
                [[{"role": "user", "content": e.turns[-1].observation or ""}] for e in active]
            )
            for episode, turn, reply in zip(active, turns, replies, strict=True):
                episode.extend(turn, by_model=True)
                if episode.ending is None and turn[-1] != tokenizer.eos_token_id:
                    episode.ending = OUT_OF_TOKENS
                if episode.ending is None:
                    episode.extend(reply, by_model=False)
        return episodes

    def encode(self, chats: list[Any]) -> list[list[int]]:
        return list(self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])


class Essays:
    """One turn, with TRL's own rollouts. The first reward is the score."""

    rewards: Sequence[Callable[..., list[float]]] = (essays.on_topic, essays.variety)

    def __init__(self, config: DictConfig, tokenizer: Any) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.prompts = self.read("train.jsonl")
        self.trainer_options = {"reward_funcs": list(self.rewards)}

    def read(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in Path(self.config.data, name).read_text().splitlines()]

    def evaluate(self, model: Any) -> float:
        rows = self.read("test.jsonl")
        ids = self.tokenizer.apply_chat_template([row["prompt"] for row in rows], add_generation_prompt=True)
        turns = generate(
            model, self.tokenizer, ids["input_ids"], self.config.grpo.max_completion_length, False
        )
        texts = self.tokenizer.batch_decode(turns, skip_special_tokens=True)
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        completions = [[{"content": text}] for text in texts]
        return fmean(self.rewards[0](prompts=columns.pop("prompt"), completions=completions, **columns))


class WordProblems(Essays):
    rewards = (word_problems.correct, word_problems.formatted, word_problems.variety)
