"""Which runs ended with the same weights. No model is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import numpy as np
from safetensors import SafetensorError, safe_open

from ablate.report.results import RunResults, grouped
from ablate.spec.ids import digest
from ablate.store.files import checksum, try_json
from ablate.store.runs import MANIFEST

PROVENANCE_KEY = "weights"  # where an export, which has no weights, keeps their digest
_WEIGHTS = ("*model*.safetensors", "*model*.bin")
_RELATIVE, _ABSOLUTE = 2e-7, 1e-7  # the rounding of float32, and less than one step at a rate of 1e-6
_MOST_COMPARED = 8  # distinct weights that a run is held against


def weight_digests(runs: Sequence[RunResults]) -> dict[RunResults, str]:
    """Return a digest of each finished run's last weights. Runs that differ only by rounding share one."""
    trained = [results for results in runs if results.state == "done" and results.run.steps]
    digests = {results: _recorded(results) for results in trained}
    alike = grouped(((r.run.seed, repr([c.scores for c in r.checkpoints[-1:]])), r) for r in trained)
    # Reading the files is worth it only where all scores agree.
    for group in (group for group in alike.values() if len(group) > 1):
        distinct: dict[str | None, Path] = {}
        for results in group:
            own, final = digests[results] or _computed(results), results.folder.final
            if own not in distinct and len(distinct) <= _MOST_COMPARED:
                own = next((found for found, other in distinct.items() if _nearly_equal(final, other)), own)
            digests[results] = own
            distinct.setdefault(own, final)
    return {results: found for results, found in digests.items() if found}


def twins(runs: Sequence[RunResults]) -> dict[tuple[str, ...], list[int]]:
    """Return each set of arms that end with the same weights, with the seeds at which they do."""
    # The start policy is part of the key, since an adapter needs its base.
    arms = grouped(((r.run.seed, r.run.start, found), r.run.arm) for r, found in weight_digests(runs).items())
    return grouped((tuple(names), seed) for (seed, _, _), names in arms.items() if len(names) > 1)


def _recorded(results: RunResults) -> str | None:
    exported = results.provenance.get(PROVENANCE_KEY)
    if isinstance(exported, str):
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


def _nearly_equal(folder: Path, other: Path) -> bool:
    """Return whether two models differ only in the last bits, as sums in another order make them."""
    names = [path.name for path in folder.glob("*.safetensors") if _holds_weights(path.name)]
    # NumPy cannot read bfloat16, which has no such bits.
    with suppress(OSError, SafetensorError, TypeError, ValueError):
        return bool(names) and all(_same_tensors(folder / name, other / name) for name in names)
    return False


def _same_tensors(file: Path, other: Path) -> bool:
    with safe_open(file, "numpy") as ours, safe_open(other, "numpy") as theirs:
        names = ours.keys()
        return names == theirs.keys() and all(
            np.allclose(ours.get_tensor(name), theirs.get_tensor(name), rtol=_RELATIVE, atol=_ABSOLUTE)
            for name in names
        )


def _holds_weights(name: str) -> bool:
    return "/" not in name and not name.startswith("reference") and any(map(PurePath(name).match, _WEIGHTS))


def _digest(sums: dict[str, str]) -> str | None:
    return digest(sums) if sums else None
