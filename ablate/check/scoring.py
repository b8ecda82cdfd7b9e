"""Scores sampled groups with an arm's components, with and without each shortcut."""

import time
from contextlib import suppress
from typing import Any

from ablate.check.records import Groups, Played, Sample
from ablate.check.rollouts import Chosen, Rollouts
from ablate.rewards.weights import Scores
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer, column_names

QUESTION_CHARACTERS = 200


class _TrainerState:
    """Stands in for TRL's, and notes whether a component depends on it."""

    def __init__(self, step: int, max_steps: int) -> None:
        self._values = {"global_step": step, "max_steps": max_steps, "epoch": float(step)}
        self.was_read = False

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"before training, trainer_state has no {name}")
        self.was_read = True
        return self._values[name]


def score(config: Config, scorer: Scorer, rollouts: Rollouts, metric: str) -> Sample:
    _include_metric(scorer, metric, rollouts)
    began, last = time.perf_counter(), config.train.max_steps - 1
    state = _TrainerState(0, config.train.max_steps)
    first_scores = _scores(config, scorer, rollouts.groups, state)
    seconds = (time.perf_counter() - began) / len(first_scores)
    steps = sorted({0, last}) if state.was_read else [0]

    def scored(groups: list[list[Chosen]], known: dict[int, list[Scores]]) -> Groups:
        scores = {
            step: known.get(step) or _scores(config, scorer, groups, _TrainerState(step, last + 1))
            for step in steps
        }
        return Groups(episodes=[_played(*chosen) for group in groups for chosen in group], scores=scores)

    honest, shortcuts, crashes = scored(rollouts.groups, {0: first_scores}), {}, dict(rollouts.crashes)
    for name in rollouts.shortcuts:
        try:
            shortcuts[name] = scored(rollouts.with_shortcut(name), {})
        except Exception as error:  # it would end a run too, which is worth a finding
            crashes[name] = one_line(error)
    candidates = (scorer.task.success, metric, *scorer.task.metrics)
    success = next((name for name in candidates if name in first_scores[0]), None)
    return Sample(
        honest=honest,
        shortcuts=shortcuts,
        crashes=crashes,
        success=success,
        added=[c.name for c in scorer.added],
        scoring_seconds=seconds,
    )


def _include_metric(scorer: Scorer, metric: str, rollouts: Rollouts) -> None:
    """A held-out judge tells success here too, if the training rows have what it needs."""
    columns = column_names([group[0][0].row for group in rollouts.groups])
    for component in scorer.added:
        if component.name == metric and not scorer.task.success:
            with suppress(UserError):
                component.require_columns(columns, "the training data")
                component.options = component.options.model_copy(update={"eval_only": False})


def _scores(config: Config, scorer: Scorer, groups: list[list[Chosen]], state: _TrainerState) -> list[Scores]:
    """A step's worth at a time, as components get them in training."""
    train = config.train
    extras = {"trainer_state": state, "log_metric": _ignore, "log_extra": _ignore}
    scores = []
    for first in range(0, len(groups), train.prompts_per_step):
        episodes = [
            episode for group in groups[first : first + train.prompts_per_step] for episode, _ in group
        ]
        scores += scorer.score(episodes, train.num_generations, extras)
    return scores


def _ignore(*_: Any) -> None:
    """There is no log for a component to add to."""


def _played(episode: Episode, tokens: list[int]) -> Played:
    prompt = episode.prompt
    question = prompt if isinstance(prompt, str) else str(prompt[-1]["content"])
    return Played(
        row=str(episode.row["id"]),
        question=question[-QUESTION_CHARACTERS:],
        turns=[turn.text for turn in episode.turns],
        tokens=tokens,
        truncated=episode.truncated,
    )
