"""Where a run goes on from: its own last whole checkpoint, or one of the run that it continues."""

from typing import Any

from ablate.store.checkpoints import Checkpoint
from ablate.store.files import discard, remove
from ablate.store.runs import RunFolder


def rewind(folder: RunFolder, last_step: int) -> Checkpoint | None:
    """Drop all that lies beyond the newest checkpoint that training can go on from, and return that one."""
    remove(folder.staging)
    found = None
    for checkpoint in reversed(folder.checkpoints()):
        if checkpoint.resumable or checkpoint.step == last_step:
            if not (damage := checkpoint.damage()):
                found = checkpoint
                break
            print(f"The checkpoint of step {checkpoint.step} is damaged ({damage}); going further back.")
        discard(checkpoint.path)
    folder.write_metrics(
        [record for record in folder.read_metrics() if found and record["step"] <= found.step]
    )
    folder.trajectories.drop_after(found.step if found else 0)
    return found


def latest_whole(folder: RunFolder, at_most: int) -> Checkpoint | None:
    candidates = (c for c in reversed(folder.checkpoints()) if c.step <= at_most and c.resumable)
    return next((checkpoint for checkpoint in candidates if not checkpoint.damage()), None)


def inherit(folder: RunFolder, source: RunFolder, step: int) -> None:
    """Give `folder` the history of `source` up to `step`. The files are shared, and `source` is untouched."""
    folder.write_metrics([record for record in source.read_metrics() if record["step"] <= step])
    folder.trajectories.share_from(source.trajectories, step)
    made = source.provenance()
    changes = [change for change in made.get("numerics_changed", []) if change["step"] < step]
    folder.add_provenance(numerics=made.get("numerics"), numerics_changed=changes, continues=source.path.name)
    # The newest first: should this be interrupted, the run never goes on from an earlier step than meant.
    for checkpoint in reversed(source.checkpoints()):
        if checkpoint.step <= step:
            checkpoint.copy_to(folder.checkpoint(checkpoint.step))


def record_numerics(folder: RunFolder, numerics: dict[str, Any], resume: Checkpoint | None) -> None:
    """Note what the arithmetic depends on, and where a resume could not keep it."""
    made = folder.provenance() if resume else {}
    before, changes = made.get("numerics") or numerics, made.get("numerics_changed", [])
    if resume and (keys := [key for key in numerics if numerics[key] != before.get(key)]):
        print(f"Resuming with other {', '.join(keys)}: the result will differ from an unbroken run's.")
        changes = [*changes, {"step": resume.step, "keys": keys}]
    folder.add_provenance(numerics=numerics, numerics_changed=changes)
