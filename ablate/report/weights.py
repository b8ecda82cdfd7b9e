"""Which runs ended with the same weights. No checkpoint is loaded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath

from ablate.report.collect import RunResults
from ablate.spec.ids import digest
from ablate.store.checkpoints import MANIFEST
from ablate.store.files import checksum, try_json

PROVENANCE_KEY = "weights"  # where an export, which has no weights, keeps their digest
_WEIGHTS = ("*model*.safetensors", "*model*.bin")


def weight_digests(runs: Sequence[RunResults]) -> dict[RunResults, str]:
    """A digest of the last weights of each finished run that may have a twin at its seed."""
    trained = [results for results in runs if results.state == "done" and results.run.steps]
    digests = {results: _recorded(results) for results in trained}
    alike = defaultdict(list)
    for results in trained:
        alike[results.run.seed, repr([c.scores for c in results.checkpoints[-1:]])].append(results)
    # Without a manifest the files must be read, which is worth it only where all scores agree.
    for results in (results for group in alike.values() if len(group) > 1 for results in group):
        digests[results] = digests[results] or _computed(results)
    return {results: found for results, found in digests.items() if found}


def twins(runs: Sequence[RunResults]) -> Iterator[tuple[list[str], list[int]]]:
    """Each set of arms that end with the same weights, and the seeds at which they do."""
    arms = defaultdict(list)
    for results, found in weight_digests(runs).items():
        arms[results.run.seed, results.run.start, found].append(results.run.arm)  # an adapter needs its base
    seeds = defaultdict(list)
    for (seed, _, _), names in arms.items():
        if len(names) > 1:
            seeds[tuple(names)].append(seed)
    return ((list(names), found) for names, found in seeds.items())


def _recorded(results: RunResults) -> str | None:
    if isinstance(exported := results.provenance.get(PROVENANCE_KEY), str):
        return exported
    match try_json(results.folder.checkpoint(results.run.steps or 0).path / MANIFEST):
        case {"files": dict(sums)}:
            return _digest({name: value for name, value in sums.items() if _holds_weights(name)})
    return None


def _computed(results: RunResults) -> str | None:
    with suppress(OSError):
        files = [path for path in results.folder.final.iterdir() if _holds_weights(path.name)]
        return _digest({path.name: checksum(path) for path in files})
    return None


def _holds_weights(name: str) -> bool:
    return "/" not in name and not name.startswith("reference") and any(map(PurePath(name).match, _WEIGHTS))


def _digest(sums: dict[str, str]) -> str | None:
    return digest(sums) if sums else None
