"""Which of the imported metrics the arms are ranked on, and which way is better for each."""

from collections.abc import Iterable

from ablate.report.importers.found import Found
from ablate.report.metrics import stated_directions
from ablate.report.vocabulary import (
    direction_of,
    held_out,
    is_plain_score,
    is_training_score,
    split_of,
    words,
)
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Direction

Directions = dict[str, Direction | None]

_PREFERRED_SPLITS = ("test", "eval", "dev", None)
_COUNTABLE = {"correct", "solved", "resolved", "success", "pass", "match", "hits", "win", "errors"}


def directions_of(
    found: Found, metrics: list[str], higher: Iterable[str], lower: Iterable[str]
) -> Directions:
    """What the user says counts first, then what the source says, then a well-known name."""
    higher, lower = ([_as_spelled(name, metrics) for name in names] for names in (higher, lower))
    stated = stated_directions(higher, lower, metrics, "--")
    known = {name: found.directions.get(name) or direction_of(name) for name in metrics}
    counts = {name for name in _whole_numbers(found) if _COUNTABLE.issuperset(words(name))}
    unranked = {name: None for name in metrics if name in counts or is_training_score(name)}
    return known | unranked | stated


def main_metric(found: Found, directions: Directions, datasets: list[str], wanted: str | None) -> str:
    """The table's name for `wanted`, or else for the held-out score that is most surely one."""
    average = ""
    if len(datasets) > 1:
        ranked_on = held_out(datasets, None)
        average = f"{ranked_on[0]}_" if len(ranked_on) == 1 else "avg_"
    if wanted is None:
        return average + _default(found, directions) if directions else ""
    prefixes = ["avg_", *(f"{dataset}_" for dataset in datasets)] if average else [""]
    names = [prefix + name for prefix in prefixes for name in directions]
    wanted = _as_spelled(wanted, [*directions, *names])
    if wanted not in directions and wanted not in names:
        raise UserError(f"--metric {wanted}: no such metric; {suggest(wanted, names)}")
    return wanted if wanted in names else average + wanted


def _default(found: Found, directions: Directions) -> str:
    whole = _whole_numbers(found)

    def doubt(name: str) -> tuple[bool | int, ...]:
        """Of metrics that are equal in this, the first counts."""
        if is_training_score(name):
            return (True,)
        split = split_of(name)
        is_known = direction_of(name) is not None or name in found.wanted
        is_loss = "loss" in words(name)
        place = _PREFERRED_SPLITS.index(split if split in _PREFERRED_SPLITS else None)
        return (
            False,
            directions[name] is None,
            is_loss,
            name in whole,
            place,
            not is_known,
            not is_plain_score(name),
        )

    return min(directions, key=doubt)


def _whole_numbers(found: Found) -> set[str]:
    """The metrics whose values look like counts: all are whole, and some are above 1."""
    scores = [item for run in found.runs.values() for c in run.cells.values() for item in c.metrics.items()]
    return {name for name, v in scores if v > 1} - {name for name, v in scores if not v.is_integer()}


def _as_spelled(name: str, known: list[str]) -> str:
    """A header's capitals may not have been kept."""
    return name.lower() if name not in known and name.lower() in known else name
