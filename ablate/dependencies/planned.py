"""The inputs that a config names, as they go into a `Record`."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ablate.dependencies import contents, watcher
from ablate.dependencies.commands import Mentions
from ablate.dependencies.journal import name_of
from ablate.dependencies.records import Record, Records
from ablate.spec.errors import UserError
from ablate.spec.ids import digest, unseal_text
from ablate.spec.schema import Role
from ablate.spec.usercode import source_files, split_file
from ablate.store.inputs import Inputs
from ablate.store.root import Store

# A larger file counts by its bytes: it is nothing that an editor has saved with other line ends.
_LARGEST_TEXT_BYTES = 1 << 30
_TEXT_FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".toml")
_A_FILE = "(file)"  # stands for a path in the settings, since paths decide nothing


def runs_users_code(planned: Mapping[str, str]) -> bool:
    """Return whether these inputs, by `ids.input_key`, hold any code but a built-in task."""
    return any(
        key.startswith(("code:", "command:")) and not key.startswith("code:ablate.") for key in planned
    )


def watch(
    store: Store,
    journal: Path,
    variables: Path,
    planned: Sequence[Mapping[str, str]],
    snapshot: Path | None = None,
) -> None:
    """Watch this process, which works in the project's folder and for each of the `planned` sets of inputs.

    The data and the models that all of them have are a part of the ids, and stay out of the journal.
    """
    shared = set.intersection(*map(set, planned))
    watcher.start(
        {
            "journal": str(journal),
            "project": str(Path.cwd()),
            "store": str(store.path),
            "variables": str(variables),
            "snapshot": str(snapshot) if snapshot else None,
            "covered": [
                key.partition(":")[2] for key in sorted(shared) if key.startswith(("data:/", "model:/"))
            ],
            "began": time.time(),
        }
    )


class PlannedInputs:
    """It reads each file once, so it serves one command or one job."""

    def __init__(self, store: Store, project: Path, inputs: Inputs) -> None:
        self.project = project
        self._store, self.inputs = store, inputs
        self._memo = str(store.path / "memo" / "contents")
        sources = str(Records(store).sources)
        self.files_behind = cache(self._files_behind)
        self.of_file = cache(self._of_file)
        self.source_copy = cache(lambda path: contents.keep_source(sources, path.read_bytes()))
        self.content = cache(self._content)

    def name(self, path: Path | str) -> str:
        return name_of(str(path), str(self.project))

    def names_behind(self, keys: Iterable[str]) -> set[str]:
        """Return the names of the files behind these inputs, which are given by `ids.input_key`."""
        found: list[Path | str] = []
        for kind, _, reference in (key.partition(":") for key in keys):
            is_code = Role(kind) in (Role.CODE, Role.COMMAND)
            found += self.files_behind(Role(kind), reference) if is_code else [reference]
        return set(map(self.name, found))

    def verify(self, planned: Mapping[str, str], record: Record | None) -> None:
        """Refuse to work on other data, models or files than were planned. Code comes from a snapshot."""
        changed = []
        for key, expected in planned.items():
            kind, _, reference = key.partition(":")
            role = Role(kind)
            if role in (Role.DATA, Role.MODEL) and not self._is_as_planned(role, reference, expected):
                changed.append(self.name(reference))
        for name, expected_file in record.files.items() if record else ():
            if self.of_file(self.project / name)[1] != expected_file[1]:
                changed.append(name)
        if changed:
            raise UserError(
                f"{changed[0]} changed after this run was planned; run the command again to use the new "
                "version"
            )

    def _is_as_planned(self, role: Role, reference: str, expected: str) -> bool:
        if role is Role.MODEL and not Path(reference).is_absolute():
            return True  # a commit never changes
        try:
            found = self.inputs.fingerprint(role, reference)
            if found == expected:
                return True
            return bool(self.content(role, reference, found) == self._store.recall("contents", expected))
        except (OSError, UserError):
            return False

    def _content(self, role: Role, reference: str, fingerprint: str) -> str:
        """Return a hash of data or a model without line ends and documents, given that of its bytes."""
        path = Path(reference)
        if not path.is_absolute() or (role is Role.DATA and path.is_dir()):
            return fingerprint
        known = self._store.recall("contents", fingerprint)
        if known:
            return str(known)
        if role is Role.MODEL:
            files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
            found = digest({f.name: self.of_file(f)[0] for f in files if not contents.is_document(f.name)})
        else:
            found = str(self.of_file(path)[0])
        self._store.remember("contents", fingerprint, found)
        return found

    def _of_file(self, path: Path) -> list[str | None]:
        """Return the fingerprints of a file or folder: when it is read as bytes, and as text."""
        if path.is_dir():
            files = map(Path, contents.files_below(str(path)))
            return [digest({str(file.relative_to(path)): self.of_file(file)[0] for file in files})] * 2
        if not path.is_file():
            return [None, None]
        limit = _LARGEST_TEXT_BYTES if path.suffix.lower() in _TEXT_FORMATS else contents.LARGE_BYTES
        if path.stat().st_size >= limit:
            return [self.inputs.fingerprint(Role.FILE, str(path))] * 2
        as_bytes = contents.fingerprint(str(path), False, self._memo)
        if path.suffix.lower() in _TEXT_FORMATS:
            return [as_bytes, as_bytes]
        return [as_bytes, contents.fingerprint(str(path), True, self._memo)]

    def _files_behind(self, role: Role, reference: str) -> list[Path]:
        """Return the files that a reference to code or a command shows without being run."""
        if role is Role.CODE:
            return source_files(reference, self.project)
        words = shlex.split(unseal_text(reference))
        found = []
        for script in Mentions(words, str(self.project)).scripts:
            found += source_files(script, self.project) if script.endswith(".py") else [Path(script)]
        for before, word in zip(["", *words], words, strict=False):
            found += source_files(word, self.project) if before == "-m" else []
        return list(dict.fromkeys(found))


class Collector(Mapping[str, str]):
    """Takes the place of the fingerprints while an identity is built, and so learns which inputs it has."""

    def __init__(self, planned: PlannedInputs, fingerprints: Mapping[str, str]) -> None:
        self._planned, self._fingerprints = planned, fingerprints
        self._record = Record(settings={})

    def __getitem__(self, key: str) -> str:
        kind, _, reference = key.partition(":")
        role = Role(kind)
        if role in (Role.DATA, Role.MODEL):
            content = self._planned.content(role, reference, self._fingerprints[key])
            if Path(reference).is_absolute():
                self._record.data[content] = self._planned.name(reference)
            return content
        if role is Role.FILE:
            return self.add_file(Path(reference))
        for path in self._planned.files_behind(role, reference):
            name = self._planned.name(path)
            if path.suffix == ".py":
                self._record.code[name] = self._planned.source_copy(path)
            else:
                self._record.files[name] = self._planned.of_file(path)
        return self._code(reference) if role is Role.CODE else self._command(reference)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fingerprints)

    def __len__(self) -> int:
        return len(self._fingerprints)

    def add_file(self, path: Path) -> str:
        """Count a file or folder by its content, and return what stands for it in the settings."""
        self._record.places.append(self._planned.name(path))
        self._record.files[self._planned.name(path)] = self._planned.of_file(path)
        return _A_FILE

    def record(self, settings: dict[str, Any], **others: Any) -> Record:
        return self._record.model_copy(update={"settings": settings, **others})

    def _code(self, reference: str) -> str:
        file, name = split_file(reference)
        if file is None:
            return name
        self._record.places.append(self._planned.name(file))
        return f"{_A_FILE}:{name}" if name else _A_FILE

    def _command(self, command: str) -> str:
        files = self._planned.files_behind(Role.COMMAND, command)
        self._record.scripts = [self._planned.name(file) for file in files if file.suffix == ".py"]
        words = []
        for word in shlex.split(command):
            name = self._planned.name(self._planned.project / re.sub(r"^[\w-]+=", "", word))
            is_planned = name in self._record.code or name in self._record.files
            self._record.places += [name] if is_planned else []
            words.append(re.sub(r"^([\w-]+=)?.*", rf"\1{_A_FILE}", word, count=1) if is_planned else word)
        return shlex.join(words)
