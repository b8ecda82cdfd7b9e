"""Which of the imported metrics the arms are ranked on, and which way is better for each."""

import re
from collections.abc import Iterable

from ablate.report.importers import Found
from ablate.report.units import listed
from ablate.scores import vocabulary
from ablate.scores.metrics import stated_directions
from ablate.scores.vocabulary import direction_of, is_training_score, words
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Direction

Directions = dict[str, Direction | None]

_PREFERRED_SPLITS = ("test", "eval", "dev", None)
_COUNTABLE = {
    "correct",
    "solved",
    "resolved",
    "success",
    "pass",
    "match",
    "hits",
    "win",
    "errors",
    "precision",
}
# The words of an RL trainer's log. Beside them, a bare `loss` is its objective.
_OF_TRAINERS = {"reward", "rewards", "kl", "entropy", "lr", "learning", "grad"}
_OVERALL = {"avg", "average", "mean", "overall"}
_OBJECTIVES = {"policy", "pg", "actor", "critic", "value", "vf", "ppo", "grpo", "surrogate"}


def directions_of(
    found: Found, metrics: list[str], higher: Iterable[str], lower: Iterable[str]
) -> Directions:
    """What the user says counts first, then what the source says, then a well-known name."""
    higher, lower = ([_as_spelled(name, metrics) for name in names] for names in (higher, lower))
    stated = stated_directions(higher, lower, metrics, "--")
    known = {name: found.directions.get(name) or direction_of(name) for name in metrics}
    averages = [name for name in metrics if words(name) and _OVERALL.issuperset(words(name))]
    others = [name for name in metrics if name not in averages]
    if others and all(map(vocabulary.is_benchmark, others)):
        known |= dict.fromkeys(averages, "higher")  # the last column of a paper's table
    counts = {name for name in _whole_numbers(found) if _COUNTABLE.issuperset(words(name))}
    unranked = counts | _objectives(found, metrics) | set(filter(is_training_score, metrics))
    return known | dict.fromkeys(name for name in metrics if name in unranked) | stated


def _objectives(found: Found, metrics: list[str]) -> set[str]:
    """Return the losses that training minimised. A lower one is no better model."""
    in_log = any(_OF_TRAINERS.intersection(words(name)) for name in (*metrics, *found.not_scores))
    losses = (name for name in metrics if "loss" in words(name))
    return {n for n in losses if _OBJECTIVES.intersection(words(n)) or (in_log and words(n) == ["loss"])}


def main_metric(found: Found, directions: Directions, datasets: list[str], wanted: str | None) -> str:
    """Return the table's name for `wanted`, or else for the held-out score that is most surely one."""
    average, ranked_on = "", vocabulary.held_out(datasets, found.used_for_choosing)
    if len(datasets) > 1:
        average = f"{ranked_on[0]}_" if len(ranked_on) == 1 else "avg_"
    if wanted is None:
        if not directions:
            return ""
        scored_on = _benchmarks_of(found, ranked_on)
        name = _default(found, directions, scored_on)
        if 0 < len(scored_on.get(name, ())) < len(ranked_on):
            first, lacking = scored_on[name][0], [d for d in ranked_on if d not in scored_on[name]]
            found.notes.append(
                f"There is no {name} for {listed(lacking)}, so the table is on {first} alone. "
                "Choose another benchmark with --metric."
            )
            return f"{first}_{name}"
        return average + name
    prefixes = ["avg_", *(f"{dataset}_" for dataset in datasets)] if average else [""]
    names = [prefix + name for prefix in prefixes for name in directions]
    wanted = _as_spelled(wanted, [*directions, *names])
    if wanted not in directions and wanted not in names:
        raise UserError(f"--metric {wanted}: no such metric; {suggest(wanted, names)}")
    return wanted if wanted in names else average + wanted


def _benchmarks_of(found: Found, datasets: list[str]) -> dict[str, list[str]]:
    """Return for each metric those of `datasets` on which some run has it, or which have no score at all."""
    pairs = {(dataset, name) for dataset, name, _ in found.scores()}
    # A benchmark without any score is a gap, and must show as one.
    gaps = set(datasets) - {dataset for dataset, _ in pairs}
    names = {name for dataset, name in pairs if dataset in datasets}
    return {name: [d for d in datasets if (d, name) in pairs] + sorted(gaps) for name in names}


def _default(found: Found, directions: Directions, scored_on: dict[str, list[str]]) -> str:
    # A metric that is always 1 is a flag, as `success` is where it says that a job ran.
    scores = found.scores()
    flags = {name for _, name, _ in scores} - {name for _, name, value in scores if value != 1}
    whole = _whole_numbers(found) | flags

    def doubt(name: str) -> tuple[bool | int, ...]:
        """Return the doubts about a metric, gravest first. Of metrics that tie, the first counts."""
        if is_training_score(name) or name not in scored_on:
            return (True,)
        split = vocabulary.split_of(name)
        is_average = _OVERALL.issuperset(words(name)) and directions[name] is not None
        is_known = direction_of(name) is not None or name in found.wanted or is_average
        is_loss = "loss" in words(name)
        place = _PREFERRED_SPLITS.index(split if split in _PREFERRED_SPLITS else None)
        return (
            False,
            vocabulary.is_of_another(name) and name not in found.wanted,
            directions[name] is None,
            name in found.partial_metrics,
            is_loss,
            name in whole,
            place,
            not is_known,
            not (vocabulary.is_plain_score(name) or is_average),
            -len(scored_on[name]),
            not (is_average or "overall" in words(name)),
            bool(re.search(r"(pass|best)[\W_]*(at[\W_]*)?(?!1\b)\d", name.lower())),  # of several tries
        )

    doubts = {name: doubt(name) for name in directions}
    chosen = min(doubts, key=doubts.__getitem__)
    rivals = [name for name in directions if name != chosen and doubts[name] == doubts[chosen]]
    if rivals and directions[chosen]:
        found.notes.append(f"{chosen} is the first of several scores. For {listed(rivals)}, give --metric.")
    return chosen


def _whole_numbers(found: Found) -> set[str]:
    """Return the metrics whose values look like counts: all are whole, and some are above 1."""
    scores = found.scores()
    return {name for _, name, v in scores if v > 1} - {name for _, name, v in scores if not v.is_integer()}


def _as_spelled(name: str, known: list[str]) -> str:
    """Return a name as the import has it, since a header's capitals may not have been kept."""
    return name.lower() if name not in known and name.lower() in known else name
