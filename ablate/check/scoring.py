"""Scores sampled groups with an arm's components, with and without each shortcut."""

import time
from contextlib import suppress

from ablate.check.records import Chosen, Groups, Played, Rollouts, Sample
from ablate.rewards.weights import Scores
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line
from ablate.tasks.components.arguments import Context
from ablate.tasks.components.loading import PROGRESS
from ablate.tasks.components.trainer_state import Course, DeferredState
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer
from ablate.trainers.batches import default_micro_batch

QUESTION_CHARACTERS = 200


def score(config: Config, scorer: Scorer, rollouts: Rollouts, metric: str) -> Sample:
    """Score the groups and the shortcuts at step 0, and at the last step if a component reads the step."""
    _include_metric(scorer, metric, rollouts.columns)
    train = config.train
    micro_batch = train.micro_batch or default_micro_batch(config, train.completions_per_step)
    course = Course(train, rollouts.train_rows, micro_batch=micro_batch)

    def context_at(step: int) -> Context:
        return Context(DeferredState(course, step), rollouts.columns, training=True)

    began, at_start = time.perf_counter(), context_at(0)
    first_scores = _scores(config, scorer, rollouts.groups, at_start)
    seconds = (time.perf_counter() - began) / len(first_scores)
    steps = sorted({0, train.max_steps - 1}) if at_start.trainer_state.fields_read & PROGRESS else [0]

    def scored(groups: list[list[Chosen]], known: dict[int, list[Scores]]) -> Groups:
        scores = {at: known.get(at) or _scores(config, scorer, groups, context_at(at)) for at in steps}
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


def _include_metric(scorer: Scorer, metric: str, columns: list[str]) -> None:
    """Let an `eval_only` metric tell success here too, if the training rows have what it needs."""
    for component in scorer.added:
        if component.name == metric and not scorer.task.success:
            with suppress(UserError):
                component.require_columns(columns, "the training data")
                component.options = component.options.model_copy(update={"eval_only": False})


def _scores(config: Config, scorer: Scorer, groups: list[list[Chosen]], context: Context) -> list[Scores]:
    """Score the episodes one step's worth at a time, as components get them in training."""
    train = config.train
    scores = []
    for first in range(0, len(groups), train.prompts_per_step):
        batch = groups[first : first + train.prompts_per_step]
        episodes = [episode for group in batch for episode, _ in group]
        scores += scorer.score(episodes, train.num_generations, context)
    return scores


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
