"""From scored episodes to traces, and from traces to a benchmark's metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import lru_cache
from statistics import fmean
from typing import Any

from ablate.evaluate.columns import kept_columns
from ablate.rewards.weights import Scores
from ablate.scores.counts import counts_of
from ablate.spec.plan import Direction
from ablate.spec.secrets import values_to_hide
from ablate.store.cells import QuestionScores
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer

# Reported for every task, beside its own metrics.
GENERATION_METRICS: dict[str, Direction | None] = {"completion_tokens": None, "truncated": "lower"}


def make_trace(scorer: Scorer, episode: Episode, scores: Scores) -> dict[str, Any]:
    """Return a scored episode as a line of `traces.jsonl`."""
    components = {name: scores[name] for name in scorer.components}
    metrics = {name: value for name, value in scores.items() if name not in components}
    if episode.completion_ids:
        metrics |= {"completion_tokens": sum(episode.model_mask), "truncated": float(episode.truncated)}
    return {
        "id": episode.row["id"],
        "sample": episode.sample,
        "prompt": episode.prompt,
        "turns": [asdict(turn) for turn in episode.turns],
        "ending": episode.ending,
        "components": components,
        "metrics": metrics,
        "columns": kept_columns(episode.row, *_not_kept(scorer)),
        **({"reward_info": episode.reward_info} if episode.reward_info else {}),
        **scorer.task.trace(episode),
    }


@lru_cache(maxsize=1)  # reading the environment takes longer than making a trace
def _not_kept(scorer: Scorer) -> tuple[list[str], list[str]]:
    """Return the columns that a trace has elsewhere, and the keys that it must not have."""
    return ["id", str(getattr(scorer.task.config, "prompt_field", "prompt"))], values_to_hide()


def pass_sizes(samples: int) -> list[int]:
    """Return the k of each pass@k that is reported: the powers of two, and the number of samples."""
    return sorted({2**power for power in range(1, samples.bit_length())} | {samples} - {1})


def pass_at(k: int, values: list[float]) -> float | None:
    """Return the chance that k of these samples hold a success, or None unless each is 0 or 1."""
    if len(values) < k or not set(values) <= {0, 1}:
        return None
    return 1 - math.comb(values.count(0), k) / math.comb(len(values), k)


def question_scores(
    traces: Iterable[Mapping[str, Any]], directions: Mapping[str, Direction | None], samples: int
) -> QuestionScores:
    """Return each question's mean over its `samples` adjacent traces, and its pass@k where that applies."""
    ids: list[str] = []
    seen: Counter[str] = Counter()
    columns: dict[str, list[float | None]] = defaultdict(list)
    shared = lru_cache(maxsize=4096)(float)  # most scores recur, and one object serves for all
    for group in zip(*[iter(traces)] * samples, strict=True):
        name = str(group[0]["id"])
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        scores = [counts_of(trace) | trace["components"] | trace["metrics"] for trace in group]
        for metric, direction in directions.items():
            values = [score[metric] for score in scores if score.get(metric) is not None]
            columns[metric].append(shared(fmean(values)) if values else None)
            for k in pass_sizes(samples) if direction == "higher" else ():
                chance = pass_at(k, values)
                columns[f"{metric}_pass@{k}"].append(None if chance is None else shared(chance))
    metrics = {name: values for name, values in columns.items() if name in directions or None not in values}
    return QuestionScores.model_construct(ids=ids, metrics=metrics)  # validating would copy every list


def means(scores: QuestionScores) -> dict[str, float | None]:
    """Return each metric's mean over the questions to which it applies."""
    known = ((name, [v for v in values if v is not None]) for name, values in scores.metrics.items())
    return {name: fmean(values) if values else None for name, values in known}
