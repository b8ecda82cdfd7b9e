"""Compares what a result has used with what is there now."""

import ast
import glob
import os
import re
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path, PurePath
from typing import Any

from ablate.dependencies import contents, scope
from ablate.dependencies.behaviour import Use, behaviour, imported_modules
from ablate.dependencies.journal import BUILT, Entry, left_by_code
from ablate.dependencies.planned import PlannedInputs
from ablate.dependencies.records import Outputs, Record, Records
from ablate.dependencies.snapshot import Snapshot
from ablate.spec.launcher import LauncherConfig, service_variable
from ablate.spec.secrets import is_key_variable
from ablate.store.files import try_json
from ablate.store.inputs import Inputs, describe_command
from ablate.store.launches import Launch
from ablate.store.root import Store

_EXPORT = re.compile(r"\s*(?:export\s+)?([A-Za-z_]\w*)=(.*)")


def variable_hashes(store: Store, project: Path, launcher: LauncherConfig) -> dict[str, str]:
    """Return a hash of each variable that a job gets from this command, or from `launcher.setup`."""
    values = dict(os.environ)
    for line in launcher.setup:
        for assignment in filter(None, map(_EXPORT.fullmatch, line.split(";"))):
            values[assignment[1]] = assignment[2].strip().strip("'\"")
    for name, service in launcher.services.items():  # its port differs each time
        values[service_variable(name)] = repr(describe_command(service.command, store, project))
    salt = Records(store).salt
    return {
        name: scope.KEY if is_key_variable(name, value) else scope.hashed(value, salt)
        for name, value in values.items()
        if scope.variable_counts(name)
    }


class Present:
    """The project's files and the command's variables. Each is looked at once."""

    def __init__(
        self, store: Store, project: Path, launcher: LauncherConfig, launch: Launch | None = None
    ) -> None:
        """In a job, the code and the variables are those that its `launch` has frozen."""
        self.planned = PlannedInputs(store, project, Inputs(store, project))
        self.store, self.project, self.launcher = store, project, launcher
        self._launch = launch if launch and launch.variables.exists() else None
        self._snapshot = Snapshot(str(self._launch.snapshot)) if self._launch else None
        self._memo = str(store.path / "memo" / "contents")
        self._copies = Records(store).sources
        self._source = cache(self._read_source)
        self._copy = cache(self._read_copy)
        self._file = cache(
            lambda name, as_text: contents.fingerprint(str(project / name), as_text, self._memo)
        )

    @cached_property
    def hashes(self) -> dict[str, str]:
        if self._launch:
            return dict(try_json(self._launch.variables))
        return variable_hashes(self.store, self.project, self.launcher)

    def changes(self, made: Record, entries: list[Entry], wanted: Record) -> list[str]:
        """Return why a result is not what `wanted` would give now. `made` and `entries` are its records.

        The settings of the two are not compared.
        """
        moves = _moves(made, wanted)
        outputs = Outputs(entries)
        entries = [e for e in entries if e[0] == "variable" or (e[0] != "wrote" and e[1] not in outputs)]
        watched = {name for kind, name, _ in entries if kind != "variable"} - {*made.code, *made.files}
        found = [*self._code_changes(made, entries, wanted, moves)]
        for old, new in zip(made.places, wanted.places, strict=False):
            # Code may find its files through `__file__`, and then finds others in another place.
            same_folder = PurePath(old).parent == PurePath(new).parent
            if old != new and any(not same_folder or PurePath(old).stem in name for name in watched):
                found.append(f"{new} takes the place of {old}")
        read = {name for kind, name, _ in entries if kind in ("bytes", "text")}
        for name, (before, _) in made.files.items():
            now = self.planned.of_file(self.project / moves.get(name, name))[0]
            if name not in read and name not in outputs and now != before:
                found.append(_change(moves.get(name, name), before, now))
        for kind, name, before in entries:
            if kind not in ("code", "main"):
                found += self._entry_changes(kind, moves.get(name, name), before, outputs)
        return list(dict.fromkeys(found))

    def differs_from(self, entries: list[Entry]) -> bool:
        """Return whether anything in a journal has changed. Any edit of code counts, however harmless."""
        code = [(name, copy) for kind, name, copy in entries if kind in ("code", "main")]
        if any(contents.source_name(self._source(name)) != copy for name, copy in code):
            return True
        return bool(self.changes(Record(settings={}), entries, Record(settings={})))

    def renewed(self, entries: list[Entry]) -> list[Entry]:
        """Return a journal with the present value in each entry."""
        values = {(kind, name): self._value(kind, name) for kind, name, _ in entries}
        return [(kind, name, value) for (kind, name), value in values.items()]

    def _value(self, kind: str, name: str) -> Any:
        if kind in ("code", "main"):
            return contents.keep_source(str(self._copies), self._source(name))
        if kind == "variable":
            return scope.value_of(name, self.hashes)
        if kind == "listing":
            pattern = Path(glob.escape(str(self.project)), name)
            return [self.planned.name(path) for path in contents.listing(str(pattern))]
        if kind == "exists":
            return (self.project / name).exists()
        return None if kind == "wrote" else self._file(name, kind == "text")

    def _entry_changes(self, kind: str, name: str, before: Any, outputs: Outputs) -> list[str]:
        now = self._value(kind, name)
        if kind == "variable":
            return [] if now in (before, scope.KEY) else [f"the variable {name} changed"]
        if kind == "listing":
            root = self.planned.name(self.store.root)
            different = (n for n in sorted({*now} ^ {*before}) if not f"{n}/".startswith(f"{root}/"))
            inputs = (n for n in different if n not in outputs and not self._marker(n).exists())
            return [_change(n, n in before, n in now) for n in inputs]
        if now == before:
            return []
        # A cache that another job has added to is the same input. An index that it has built anew is not.
        marker = self._marker(name)
        is_same = marker.exists() and (not before or marker.read_bytes() != BUILT)
        return [] if is_same else [_change(name, before, now)]

    def _marker(self, name: str) -> Path:
        return Path(left_by_code(self._memo, name, self._file(name, False)))

    def _code_changes(
        self, made: Record, entries: list[Entry], wanted: Record, moves: dict[str, str]
    ) -> Iterator[str]:
        loaded = [(name, copy) for kind, name, copy in entries if kind in ("code", "main")]
        versions = [(moves.get(name, name), copy) for name, copy in made.code.items()]
        versions += [(name, copy) for name, copy in loaded if name not in made.code]
        different = [(n, copy) for n, copy in versions if contents.source_name(self._source(n)) != copy]
        added = wanted.code.keys() - {name for name, _ in versions}
        if not (different or added):
            return
        scripts = {*made.scripts, *(name for kind, name, _ in entries if kind == "main")}
        use = Use(
            names=frozenset(re.findall(r"\w+", str(wanted.settings))),
            unweighted=frozenset(
                (moves.get(f, f), name) for f, name in (*made.unweighted, *wanted.unweighted)
            ),
            scripts=frozenset(moves.get(name, name) for name in scripts),
        )
        now = {name: self._source(name) for name, _ in versions}
        # A new file counts only if it takes the place of a module that the result has imported.
        for name in added:
            module = PurePath(name.removesuffix("/__init__.py")).stem
            if module in imported_modules(now, use):
                yield f"{name} is new"
        # A file that was edited during the run has several versions, and each must be like the present one.
        for one in dict.fromkeys(tuple({**dict(different), name: copy}.items()) for name, copy in different):
            before = {name: self._copy(copy) for name, copy in one}
            old, new = behaviour(now | before, use), behaviour(now, use)
            changed = [name for name in now if old.get(name) != new.get(name)]
            for name in [name for name in changed if name in before] or (list(before) if changed else []):
                yield _change(name, True, (self.project / name).exists())

    def _read_source(self, name: str) -> bytes:
        path = self.project / name
        source = self._snapshot.read(str(path)) if self._snapshot else None
        if source is None:
            return path.read_bytes() if path.is_file() else b""
        return source

    def _read_copy(self, copy: str) -> bytes:
        try:
            return (self._copies / copy).read_bytes()
        except OSError:  # deleted, or another user's: it then differs from every source
            return f"raise {copy!r}".encode()


def _moves(made: Record, wanted: Record) -> dict[str, str]:
    """Return where `wanted` has the files of `made`: those that it names, and their siblings."""
    moves = {old: new for old, new in zip(made.places, wanted.places, strict=False) if old != new}
    for old, new in list(moves.items()):
        for name in (*made.code, *made.files):
            if PurePath(name).is_relative_to(PurePath(old).parent):
                moved = str(PurePath(new).parent / PurePath(name).relative_to(PurePath(old).parent))
                if moved in wanted.code or moved in wanted.files:
                    moves.setdefault(name, moved)
    return moves


def _change(name: str, before: object, now: object) -> str:
    if not now:
        return f"{name} is gone"
    return f"{name} changed" if before else f"{name} is new"


def presumed_journal(on_import: list[Entry], planned: Collection[str], present: Present) -> list[Entry]:
    """Return a journal for a result of ablate 0.1, which watched nothing.

    It holds `on_import`, and the files and variables that the code spells out, as they are now.
    `planned` names the files that are a part of ids, and so are left out.
    """
    seen = {name for _, name, _ in on_import}
    modules = [present.project / name for kind, name, _ in on_import if kind == "code"]
    guessed = [entry for module in modules for entry in _spelled_out(module, present) if entry[1] not in seen]
    entries = [*on_import, *present.renewed(guessed)]
    return [entry for entry in entries if entry[1] not in planned and entry[2] != scope.KEY]


def _spelled_out(module: Path, present: Present) -> Iterator[Entry]:
    source = module.read_bytes()
    asks_for_variables = b"environ" in source or b"getenv" in source
    for node in ast.walk(ast.parse(source)):
        text = node.value if isinstance(node, ast.Constant) else None
        if not isinstance(text, str) or not re.fullmatch(r"[\w ./-]{1,200}", text):
            continue
        if asks_for_variables and text.isupper() and scope.variable_counts(text):
            yield "variable", text, None
        for path in (present.project / text, module.parent / text):
            is_input = path.is_file() and path.suffix != ".log" and not contents.holds_only_a_key(str(path))
            if is_input:
                yield "code" if path.suffix == ".py" else "text", present.planned.name(path), None
