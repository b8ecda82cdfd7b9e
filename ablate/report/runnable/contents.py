"""The user's code and files that a study used: where each goes in an export, and whether it may."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ablate.dependencies import contents
from ablate.dependencies.planned import PlannedInputs
from ablate.report.runnable.keys import holds_key, without_keys
from ablate.report.used import Used, results_of, used_by
from ablate.spec.errors import UserError
from ablate.spec.plan import Run
from ablate.spec.schema import Role
from ablate.spec.secrets import values_to_hide
from ablate.spec.usercode import split_file
from ablate.store.inputs import Inputs
from ablate.store.study import Study

LARGEST_BYTES = 25_000_000  # of one file or folder that is copied
OUTSIDE = "outside"  # the folder for what did not lie in the project
EARLIER = "exported/earlier"  # for the other texts of a file that was edited between two launches
_GONE_OR_CHANGED = "it has changed since, or is gone"


@dataclass
class Item:
    """A file or folder that the study used."""

    name: str  # in the export
    kind: str  # code, data, model or file
    fingerprint: str
    content: dict[str, bytes] = field(default_factory=dict)  # by name in the export
    missing: str | None = None  # why it is not copied
    is_named: bool = False  # by a setting, so that its fingerprint is that of `Inputs`
    is_executable: bool = False
    hidden_lines: list[int] = field(default_factory=list)  # of code, where a key was taken out


class Contents:
    """Gathers all that these runs used. Nothing is copied unless its fingerprint is the recorded one."""

    def __init__(self, study: Study, runs: list[Run], with_data: bool) -> None:
        self.project = Path(study.plan.project or ".")
        self._study, self._with_data, self._keys = study, with_data, values_to_hide()
        self._inputs = Inputs(study.store, self.project)
        self.used: Used = used_by(study, (result for run in runs for result in results_of(run)))
        setups = {id(setup): setup for setup in map(study.plan.setup_of, runs)}.values()
        self.planned = {key: value for s in setups for key, value in (s.inputs | s.eval_inputs).items()}
        code = self._code()
        self._outside = _outside_folders([path for path in code if not path.is_relative_to(self.project)])
        self.items = {path: self._code_item(path, texts) for path, texts in code.items()}
        for key, fingerprint in self.planned.items():
            kind, _, reference = key.partition(":")
            if kind in ("data", "file", "model") and Path(reference).is_absolute():
                self.items.setdefault(self.path(reference), self._named_item(kind, reference, fingerprint))
        named = {text for setup in setups for text in _texts(setup.config)}
        for name, fingerprints in self.used.files.items():
            path = self.path(name)
            if not (path.is_dir() or self._has(path)):
                self.items[path] = self._read_item(path, fingerprints, is_in_config=str(path) in named)

    def path(self, name: str) -> Path:
        return Path(os.path.normpath(self.project / name))

    def place(self, path: Path) -> str:
        """Return the name in the export of a path of this machine."""
        if path.is_relative_to(self.project):
            return str(path.relative_to(self.project))
        folder = next((known for known in self._outside if path.is_relative_to(known)), None)
        if folder is None:
            folder = path.parent
            self._outside.append(folder)
        return str(Path(OUTSIDE, str(self._outside.index(folder) + 1), path.relative_to(folder)))

    def only_looked_for(self) -> list[str]:
        """Return the project's files whose presence the code noticed, and that it did not read."""
        paths = (path for path in map(self.path, self.used.listed) if path.is_relative_to(self.project))
        return sorted(self.place(path) for path in paths if path.is_file() and not self._has(path))

    def _has(self, path: Path) -> bool:
        return any(place in self.items for place in (path, *path.parents))

    def _code(self) -> dict[Path, list[bytes]]:
        """Return each file's texts, the newest last."""
        code = {}
        for name, copies in self.used.code.items():
            if not copies[-1].exists():
                raise UserError(f"the store's copy of {name} is gone; export without --runnable")
            code[self.path(name)] = [copy.read_bytes() for copy in copies if copy.exists()]
        on_disk = PlannedInputs(self._study.store, self.project, self._inputs)
        for key, fingerprint in self.planned.items():
            kind, _, reference = key.partition(":")
            file = split_file(reference)[0] if kind == "code" else None
            is_users = kind == "command" or (kind == "code" and "@" in fingerprint)
            if is_users and (self.path(str(file)) not in code if file else not self.used.code):
                # The first release kept no copy, and neither does a dry run.
                if not self._is_unchanged(Role(kind), reference, fingerprint):
                    raise UserError(
                        f"{on_disk.name(reference)} has changed since the study was planned, and no copy "
                        "of it is stored; undo the edit, or export without --runnable"
                    )
                for path in on_disk.files_behind(Role(kind), reference):
                    if path.suffix == ".py":
                        code.setdefault(self.path(str(path)), [path.read_bytes()])
                    elif path.is_file():
                        self.used.files[str(path)].append(str(on_disk.of_file(path)[0]))
        return code

    def _code_item(self, path: Path, texts: list[bytes]) -> Item:
        name = self.place(path)
        source, lines = without_keys(texts[-1], self._keys)
        content = {name: source}
        for number, text in enumerate(texts[:-1], 1):
            content[f"{EARLIER}/{name}.{number}"] = without_keys(text, self._keys)[0]
        fingerprint = contents.source_name(texts[-1])[:16]
        return Item(name, "code", fingerprint, content, None, False, os.access(path, os.X_OK), lines)

    def _named_item(self, kind: str, reference: str, fingerprint: str) -> Item:
        path = self.path(reference)
        item = Item(self.place(path), kind, fingerprint, is_named=True)
        files = list(map(Path, contents.files_below(str(path)))) if path.is_dir() else [path]
        if kind == "model":
            item.missing = "an export has no weights"
        elif kind == "data" and not self._with_data:
            item.missing = "the export was made with --no_data"
        elif _size(files) <= LARGEST_BYTES and not self._is_unchanged(Role(kind), reference, fingerprint):
            item.missing = _GONE_OR_CHANGED
        else:
            self._fill(item, path, files)
        return item

    def _read_item(self, path: Path, fingerprints: list[str], is_in_config: bool) -> Item:
        """Return a file that the code opened by itself."""
        is_near = any(path.is_relative_to(folder) for folder in (self.project, *self._code_folders()))
        item = Item(self.place(path), "file", fingerprints[-1])
        memo = str(self._study.store.path / "memo" / "contents")
        now = (contents.fingerprint(str(path), as_text, memo) for as_text in (False, True))
        if not (is_near or is_in_config):
            item.name, item.missing = f"…/{path.name}", "the code reads it from outside the project"
        elif not self._with_data:
            item.missing = "the export was made with --no_data"
        elif _size([path]) <= LARGEST_BYTES and fingerprints[-1] not in now:
            item.missing = _GONE_OR_CHANGED
        else:
            self._fill(item, path, [path])
        return item

    def _code_folders(self) -> list[Path]:
        return [path.parent for path, item in self.items.items() if item.kind == "code"]

    def _fill(self, item: Item, path: Path, files: list[Path]) -> None:
        if _size(files) > LARGEST_BYTES:
            item.missing = f"it is larger than {LARGEST_BYTES // 10**6} MB"
            return
        content = {file: file.read_bytes() for file in files}
        is_hidden = any(part.startswith(".") for part in Path(item.name).parts) or contents.is_dotenv(
            item.name
        )
        if is_hidden or any(self._holds_key(file, text) for file, text in content.items()):
            item.missing = "it may hold a key or a password"
            return
        item.content = {str(Path(item.name, file.relative_to(path))): text for file, text in content.items()}
        item.is_executable = path.is_file() and os.access(path, os.X_OK)

    def _holds_key(self, file: Path, content: bytes) -> bool:
        return contents.holds_only_a_key(str(file)) or holds_key(content, self._keys, file.name)

    def _is_unchanged(self, role: Role, reference: str, fingerprint: str) -> bool:
        try:
            return self._inputs.fingerprint(role, reference) == fingerprint
        except (OSError, UserError):
            return False


def _outside_folders(code: list[Path]) -> list[Path]:
    """Return the folders that hold these files with their packages. None lies within another."""
    folders = set()
    for path in code:
        folder = path.parent
        while folder / "__init__.py" in code:
            folder = folder.parent
        folders.add(folder)
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)
        ]
    return [value] if isinstance(value, str) else []
