"""A light copy of a study that stands alone: no weights, no logs, no paths of this machine."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ablate.report.build import Report
from ablate.report.definitions import scoring_of
from ablate.report.destination import RUNNABLE, check_destination, new_study
from ablate.report.results import RunResults, collect_run, is_number
from ablate.report.runnable import Runnable
from ablate.report.selection import View
from ablate.report.weights import PROVENANCE_KEY, weight_digests
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.plan import Arm, Plan, Run, Setup, run_path
from ablate.spec.secrets import HIDDEN, hidden, is_key, values_to_hide
from ablate.store.cells import CellFolder, CellSummary
from ablate.store.files import require_within, write_json, write_text
from ablate.store.study import Study

_PART = r"/[^\s/,;:='\"()<>\[\]{}]+"
_PATH = rf"(?<![\w.:/~…)\]])(?:file://|~)?(?:{_PART}){{2,}}/?"
_REST = rf"(?:{_PART})*/?"
_WHOLE_PATH = re.compile(r"~?/[^\n:]*/[^\n:]*")
_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")


Traces = Literal["compared", "all", "none"]


def export(study: Study, out: Path, traces: Traces = "compared", runnable: Runnable | None = None) -> Study:
    """Copy a study into `out`, and return the copy.

    `traces="compared"` keeps the traces of the start policy and of the checkpoints in the default table.
    Only `"all"` takes the training trajectories along. `runnable` adds the folder that runs it again.
    """
    check_destination(out, study.path)
    _require_own_files(study)
    report = Report.of(study, View())
    anonymize = Anonymizer([str(study.store.root), study.plan.project or "", str(Path.home())])
    original = study.plan.model_copy(update={"runs": needed_runs(study)})
    plan = _plan(original, anonymize)
    shown = {results.run.path: results for table in report.tables for results in table.runs}
    chosen = {results: found for table in report.tables for results, found in table.selection.chosen.items()}
    weights = {
        results: digest for table in report.tables for results, digest in weight_digests(table.runs).items()
    }
    with new_study(out, plan) as copy:
        for source_run, run in zip(original.runs, plan.runs, strict=True):
            results = shown.get(source_run.path) or collect_run(
                study, source_run
            )  # tuning runs are in no row
            _copy_run(results, copy, run, anonymize)
            if results in weights:
                copy.run_folder(run).add_provenance(**{PROVENANCE_KEY: weights[results]})
            if traces == "all":
                kept = results.folder.trajectories
                copy.run_folder(run).trajectories.share_from(kept, max(kept.steps(), default=0))
            compared = {c.step for c in (results.start, chosen.get(results)) if c}
            originals = source_run.start_cells + source_run.cells
            for old, new in zip(originals, run.start_cells + run.cells, strict=True):
                with_traces = traces == "all" or (traces == "compared" and old.step in compared)
                source = study.cell_folder(source_run, old)
                _copy_cell(source, copy.cell_folder(run, new), anonymize, with_traces)
        if runnable:
            runnable.write(copy.path / RUNNABLE, plan)
    return Study.open(out)


class Anonymizer:
    """Hides the secrets in a value, and cuts absolute paths to `…/name`. Different paths stay different."""

    def __init__(self, folders: Iterable[str]) -> None:
        # Known folders are matched as they are, since a space would end any other path within a sentence.
        known = sorted((folder for folder in folders if folder.strip("/")), key=len, reverse=True)
        patterns = [rf"(?<![\w./…]){re.escape(folder)}(?![\w.-]){_REST}" for folder in known]
        self._paths = re.compile("|".join([*patterns, _PATH]))
        self._short: dict[str, str] = {}
        self._keys = values_to_hide()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): HIDDEN if _is_secret(key, item) else self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        if _WHOLE_PATH.fullmatch(value):
            return self._shorten(value)
        text = hidden(_LOGIN.sub("", value), self._keys)
        return self._paths.sub(lambda match: self._shorten(match[0]), text)

    def _shorten(self, path: str) -> str:
        path = path.rstrip("/")
        if path not in self._short:
            name = short = f"…/{path.rpartition('/')[2]}"
            copies = 1
            while short in self._short.values():
                copies += 1
                short = f"{name}#{copies}"
            self._short[path] = short
        return self._short[path]


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and is_key(key, value)


def _require_own_files(study: Study) -> None:
    """Refuse links that lead out of the store, since what is copied will be shared."""
    for run in study.plan.runs:
        folder = study.run_folder(run)
        cells = [study.cell_folder(run, cell).path for cell in run.start_cells + run.cells]
        for parent in (folder.path, folder.trajectories.path, *cells):
            for path in (parent, *filter(Path.is_symlink, parent.glob("*.json*"))):
                require_within(path, study.results)


def _plan(original: Plan, anonymize: Anonymizer) -> Plan:
    plan = original.model_copy(deep=True, update={"standalone": True, "project": None})
    owners: list[Arm | Run] = [*plan.arms, *plan.runs]
    metrics = {block.label: block.directions for block in plan.blocks}
    for owner in owners:
        if owner.setup:  # its fingerprints are keyed by path, and only jobs read them
            config = owner.setup.config
            owner.setup = Setup(
                config={key: config[key] for key in config if key not in ("root", "launcher")},
                scoring={name: scoring_of(owner.setup, name) for name in metrics[owner.block]},
            )
    plan.command = [word for word in plan.command if not word.lstrip("+").startswith(("root=", "launcher"))]
    plan = Plan.model_validate(anonymize(plan.model_dump(mode="json")))
    for run, old in zip(plan.runs, original.runs, strict=True):
        if (run.block, run.arm) != (old.block, old.arm):  # named for a path
            run.path = run_path(run.block, run.arm, run.seed)
    return plan


def _copy_run(results: RunResults, copy: Study, run: Run, anonymize: Anonymizer) -> None:
    folder = copy.run_folder(run)
    folder.update(state=results.state, error=anonymize(results.error))
    if results.training:
        folder.write_metrics(results.training)
    spent = results.folder.spent()
    if spent:
        folder.write_spent(spent)
    if results.provenance:
        folder.add_provenance(**anonymize(results.provenance))
    if run.setup or copy.plan.arm_of(run).setup:
        write_json(folder.config, copy.plan.settings_of(run))


def _copy_cell(source: CellFolder, target: CellFolder, anonymize: Anonymizer, with_traces: bool) -> None:
    if target.summary_file.exists() or not source.summary_file.exists():  # the start policy's are shared
        return
    summary = source.summary()
    if summary is None:
        write_text(target.summary_file, "")  # it stays unreadable, and is named as such
        return
    summary.metrics = {name: value if is_number(value) else None for name, value in summary.metrics.items()}
    summary = CellSummary.model_validate(anonymize(summary.model_dump()))
    target.finish(summary, None, summary.settings)
    if source.scores_file.exists():
        shutil.copyfile(source.scores_file, target.scores_file)
    if with_traces and source.traces_file.exists():
        target.copy_traces(source)
