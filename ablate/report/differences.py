"""What differs between two arms or two runs: settings, inputs, code, and where they were trained."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ablate.dependencies.planned import runs_users_code
from ablate.report.completions import arm_label, counted_runs
from ablate.report.definitions import UNSET, as_texts
from ablate.report.used import Used, results_of, used_by
from ablate.spec.errors import UserError
from ablate.spec.plan import Run, Setup
from ablate.spec.secrets import hidden, values_to_hide
from ablate.store.study import Study

Pairs = dict[str, tuple[str, str]]  # the two values of each name
# They say which study an arm is in, and not how it is trained.
_OF_THE_STUDY = (
    *("root", "name", "sweep", "seed", "seeds", "baseline", "by", "tune", "design", "controls", "decide"),
    *("launcher", "tracking"),
)
_NOT_READ = "(not read)"


@dataclass
class Subject:
    """An arm, or one of its runs."""

    study: Study
    runs: list[Run]
    is_run: bool

    @classmethod
    def of(cls, reference: str, study: Study, runs: list[Run]) -> "Subject":
        """Return the one arm or run that `runs` are, or raise `UserError`."""
        runs = counted_runs(study, runs)
        arms = list(dict.fromkeys(map(arm_label, runs)))
        if len(arms) > 1:
            raise UserError(f"{reference} has several arms; add one, as in {reference.rstrip('/')}/{arms[0]}")
        subject = cls(study, runs, is_run=len(runs) == 1)
        if not (runs[0].setup or study.plan.arm_of(runs[0]).setup):
            raise UserError(f"{reference} was imported, and has no settings; compare it with `ablate report`")
        return subject

    @property
    def name(self) -> str:
        return f"{self.study.path.name}/{self.runs[0].label if self.is_run else arm_label(self.runs[0])}"

    @property
    def setup(self) -> Setup:
        return self.study.plan.setup_of(self.runs[0])

    @cached_property
    def used(self) -> Used:
        """What its training used. An arm that was only evaluated has its evaluations' instead."""
        results = [r for run in self.runs for r in ([run.id] if run.steps else results_of(run))]
        return used_by(self.study, results)

    def settings(self) -> dict[str, str]:
        config = {key: value for key, value in self.setup.config.items() if key not in _OF_THE_STUDY}
        texts = {key: self._relative(text) for key, text in as_texts(config).items()}
        fork = self.runs[0].fork
        texts |= {"forked from": f"{fork.arm} at step {fork.step}"} if fork else {}
        return texts | {"seeds": ", ".join(str(run.seed) for run in self.runs)}

    def inputs(self) -> dict[str, str]:
        """Return the fingerprint of each data set, model and file, and the hash of each variable."""
        found = {
            self._relative(key.partition(":")[2]): fingerprint
            for key, fingerprint in (self.setup.inputs | self.setup.eval_inputs).items()
            if key.startswith(("data:", "model:"))
        }
        found |= {name: prints[-1] for name, prints in self.used.files.items()}
        return found | {f"${name}": value or UNSET for name, value in self.used.variables.items()}

    def code(self) -> dict[str, Path]:
        return {name: copies[-1] for name, copies in self.used.code.items()}

    def machine(self) -> dict[str, str]:
        """Return the hardware, versions and numerics of its training, with each value that a run had."""
        values: dict[str, dict[str, None]] = {}
        for run in self.runs:
            numerics: Any = self.study.run_folder(run).provenance().get("numerics")
            for key, text in as_texts(numerics if isinstance(numerics, dict) else {}).items():
                values.setdefault(key, {})[text] = None
        return {key: " and ".join(sorted(texts)) for key, texts in values.items()}

    def _relative(self, text: str) -> str:
        project = self.study.plan.project
        return text.replace(f"{project}/", "") if project else text


@dataclass
class Differences:
    names: tuple[str, str]
    settings: Pairs
    inputs: Pairs
    code: dict[str, list[str]]  # a unified diff for each file
    machine: Pairs
    shared_runs: list[str]  # the ids of the runs that are one and the same
    not_compared: list[str]  # a sentence for each part that is not known


def differences(one: Subject, other: Subject) -> Differences:
    """Return all that differs between two arms or runs. It reads what is stored, and runs no code."""
    not_compared = []
    for subject in (one, other):
        if subject.study.plan.standalone:
            not_compared.append(f"{subject.name} is an export, so its data and code are not compared.")
        elif runs_users_code(subject.setup.inputs) and not subject.code():
            not_compared.append(f"No code is stored for {subject.name}, so the code is not compared.")
    are_known = not not_compared
    untrained = [subject.name for subject in (one, other) if not subject.machine()]
    not_compared += [
        f"{name} has not trained, so hardware and versions are not compared." for name in untrained
    ]

    ours, theirs = one.inputs(), other.inputs()
    if one.study.store.root != other.study.store.root:  # each root hashes variables with its own salt
        ours, theirs = ({k: v for k, v in side.items() if k[0] != "$"} for side in (ours, theirs))
        if one.used.variables or other.used.variables:
            not_compared.append("The two lie under different roots, so their variables are not compared.")
    settings = _pairs(one.settings(), other.settings(), UNSET)
    ids = {run.id for run in other.runs}
    return Differences(
        names=(one.name, other.name),
        settings={key: pair for key, pair in settings.items() if not _may_be_one_path(*pair)},
        inputs=_pairs(ours, theirs, _NOT_READ) if are_known else {},
        code=_code_changes(one.code(), other.code()) if are_known else {},
        machine={} if untrained else _pairs(one.machine(), other.machine(), UNSET),
        shared_runs=[run.id for run in one.runs if run.id in ids],
        not_compared=not_compared,
    )


def _pairs(ours: Mapping[str, str], theirs: Mapping[str, str], absent: str) -> Pairs:
    pairs = {name: (ours.get(name, absent), theirs.get(name, absent)) for name in {**ours, **theirs}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _may_be_one_path(one: str, other: str) -> bool:
    """Return whether one is what an export has left of the other."""
    is_cut = one.startswith("…/") != other.startswith("…/")
    return is_cut and one.rpartition("/")[2] == other.rpartition("/")[2]


def _code_changes(ours: Mapping[str, Path], theirs: Mapping[str, Path]) -> dict[str, list[str]]:
    keys, changes = values_to_hide(), {}
    for name in {**ours, **theirs}:
        if name not in ours or name not in theirs:
            changes[name] = [f"only {'A' if name in ours else 'B'} uses this file"]
        elif ours[name].name != theirs[name].name:  # a copy is named for its content
            old, new = (hidden(side[name].read_text("utf-8", "replace"), keys) for side in (ours, theirs))
            lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2))[2:]
            changes[name] = lines or ["they differ only in line ends, or in a key that is not shown"]
    return changes
