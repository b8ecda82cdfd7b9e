"""From what a user types to the runs that it means."""

import re
from pathlib import Path

from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Run
from ablate.store.study import META, Study, study_paths


def find_runs(reference: str, root: Path) -> tuple[Study, list[Run]]:
    """`reference` is a run's id, or STUDY, STUDY/ARM or STUDY/ARM/seedN, as names or as a path."""
    parts = Path(reference).parts
    for cut in range(len(parts), 0, -1):
        for folder in (Path(*parts[:cut]), root.joinpath(*parts[:cut])):
            if (folder / META).is_file():
                study = Study.open(folder)
                return study, _below(study, "/".join(parts[cut:]))
    if re.fullmatch(r"[0-9a-f]{6,12}", reference):
        # Studies share runs. The one that was launched last is the likeliest to be meant.
        studies = sorted(
            map(Study.open, study_paths(root)), key=lambda s: (not s.plan.dry_run, s.plan.created)
        )
        for study in reversed(studies):
            if run := next((run for run in study.plan.runs if run.id.startswith(reference)), None):
                return study, [run]
        raise UserError(f"no study under {root} has a run {reference}; `ablate status` lists the ids")
    study = Study.find(parts[0] if parts and not Path(reference).is_absolute() else reference, root)
    return study, _below(study, "/".join(parts[1:]))


def _below(study: Study, rest: str) -> list[Run]:
    runs = [
        run
        for run in study.plan.runs
        if not rest or any(f"{name}/".startswith(f"{rest}/") for name in (run.path, run.label))
    ]
    if not runs:
        labels = [run.label for run in study.plan.runs]
        known = labels if "/seed" in rest else dict.fromkeys(label.rpartition("/")[0] for label in labels)
        raise UserError(f"the study {study.plan.name} has no {rest}; {suggest(rest, known)}")
    return runs
