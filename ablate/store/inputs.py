"""Fingerprints of what a run depends on: data, code, models and servers."""

import os
import re
import shlex
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ablate.spec.errors import ServiceError, UserError, suggest
from ablate.spec.ids import digest, input_key, map_inputs, unseal, unseal_text
from ablate.spec.reader import is_table
from ablate.spec.reader.rows import saved_files, saved_split
from ablate.spec.schema import ModelT, Role
from ablate.spec.usercode import source_files, split_file
from ablate.store.files import checksum
from ablate.store.models import Hub, is_hub_dataset
from ablate.store.root import Store

# A larger file is hashed once for each size and time of change. A small one is always read.
_LARGE_BYTES = 32 << 20
_CLOCK_TICK_SECONDS = 2  # a younger file may change again and keep its times
_SCRIPT_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
_HUB_MODEL = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Options and variables of a command that say where a server runs, and where it writes.
_PLACE = re.compile(r"(?i)(^|[-_])(port|host|gpus?|devices?|parallel[-_]size|[tdp]p[-_]size)([-_]|$)")
_OUTPUT = re.compile(
    r"(?i)-*(root|(access[-_])?(logs?|out|output|pid|cache|download)([-_]?(file|dir|path|level))?)"
)


class Inputs:
    """Finds and fingerprints inputs. Once frozen, a path is absolute and a hub name is not."""

    def __init__(self, store: Store, project: Path) -> None:
        self.hub = Hub(store)
        self._store = store
        self._project = project
        self._known = cache(self._fingerprint)

    def anchor(self, role: Role, reference: str, key: str) -> str:
        """Return `reference` as it is frozen: an absolute path that exists, a hub name or an import path."""
        if role is Role.COMMAND:
            return reference
        reference = unseal_text(reference)  # the name of data or of a model is part of the experiment
        if role is Role.CODE:
            file, name = split_file(reference)
            if file is None:
                return reference
            path = self._existing(str(file), key)
            return f"{path}:{name}" if name else str(path)
        path = self._project / Path(reference).expanduser()
        # A name whose first part is a folder here is a mistyped path, and not worth a trip to the hub.
        if not path.exists() and not (self._project / reference.partition("/")[0]).is_dir():
            if role is Role.MODEL and _HUB_MODEL.fullmatch(reference):
                return reference
            if role is Role.DATA and is_hub_dataset(reference) and not is_table(path):
                split = "train" if key.startswith("task.data") else "test"
                return reference if ":" in reference else f"{reference}:{split}"
        path = self._existing(reference, key)
        if role is Role.DATA and path.is_dir():
            path = saved_split(path, key)
        configs = (path / "config.json", path / "adapter_config.json")
        if role is Role.MODEL and not any(map(Path.exists, configs)):
            raise UserError(
                f"{key}={reference} has no config.json; give the folder that save_pretrained wrote"
            )
        return str(path)

    def fingerprint(self, role: Role, reference: str, revision: str | None = None) -> str:
        return self._known(role, reference, revision)

    def verify(self, planned: Mapping[str, str]) -> None:
        """Raise `UserError` if an input has changed since it was planned."""
        for key, expected in planned.items():
            role, _, reference = key.partition(":")
            if Role(role) is Role.MODEL and not Path(reference).is_absolute():
                continue  # a commit never changes
            try:
                same = self.fingerprint(Role(role), reference) == expected
            except (OSError, UserError):
                same = False
            if not same:
                imports = " or a file that it uses" if Role(role) in (Role.CODE, Role.COMMAND) else ""
                raise UserError(
                    f"{reference}{imports} changed after this run was planned; run the command again to use "
                    "the new version"
                )

    def localize(self, section: ModelT, planned: Mapping[str, str], weights: bool = False) -> ModelT:
        """Return `section` with each hub name replaced by its place on disk, and its seals opened."""

        def place(role: Role, reference: str, _: str) -> str:
            fingerprint = planned.get(input_key(role, reference))
            if fingerprint is None or role not in (Role.MODEL, Role.DATA) or Path(reference).is_absolute():
                return reference
            if role is Role.DATA:
                return str(self.hub.dataset(reference))
            return str(self.hub.model(reference, fingerprint.rpartition("@")[2], weights))

        localized: ModelT = unseal(map_inputs(section, place))
        return localized

    def _fingerprint(self, role: Role, reference: str, revision: str | None) -> str:
        path = Path(reference)
        if role is Role.COMMAND:
            return self._command(reference)
        if role is Role.CODE:
            sources = [self._content(file) for file in source_files(reference, self._project)]
            name = split_file(reference)[1]
            return f"{name}@{digest(sources)}" if sources else name
        if role is Role.DATA and path.is_absolute() and path.is_dir():
            return digest([self._content(file) for file in saved_files(path)])
        if path.is_absolute():
            return self._content(path, nested=role is not Role.MODEL)
        if role is Role.DATA:
            return self._content(self.hub.dataset(reference))
        return f"{reference}@{self.hub.pin(reference, revision)}"

    def _command(self, command: str) -> str:
        try:
            words = shlex.split(unseal_text(command))
        except ValueError as error:
            raise UserError(f"train.command: {error}") from None
        parts = []
        for before, word in zip(["", *words], words, strict=False):
            path = self._project / word
            if before == "-m" or path.suffix == ".py":
                word = self.fingerprint(Role.CODE, word if before == "-m" else str(path))
            elif path.suffix in _SCRIPT_SUFFIXES and path.is_file():
                word = self._content(path)
            parts.append(word)
        return digest(parts)

    def _content(self, path: Path, nested: bool = True) -> str:
        if path.is_dir():
            files = (file for file in (path.rglob("*") if nested else path.iterdir()) if file.is_file())
            named = {str(file.relative_to(path)): file for file in files}
            return digest({n: self._content(f) for n, f in named.items() if not re.search(r"(^|/)\.", n)})
        stat = path.stat()
        if stat.st_size < _LARGE_BYTES:
            return checksum(path)[:16]
        # A copy can keep a file's size and time of modification, but nothing keeps `st_ctime`.
        key = digest([str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino])
        known = self._store.recall("checksums", key)
        if not known:
            known = checksum(path)[:16]
            if time.time() - stat.st_ctime > _CLOCK_TICK_SECONDS:
                self._store.remember("checksums", key, known)
        return str(known)

    def _existing(self, reference: str, key: str) -> Path:
        path = (self._project / Path(reference).expanduser()).absolute()
        if not path.exists():
            nearby = sorted(p.name for p in path.parent.glob(f"*{path.suffix}") if path.suffix)[:10]
            hint = suggest(path.name, nearby) if nearby else "check the path"
            raise UserError(f"{key}: {reference} does not exist; {hint}")
        return path


def identity_of(store: Store, question: Any, ask: Callable[[], Any], otherwise: Any) -> Any:
    """Return what a server says it is, or `otherwise` if it says nothing.

    `ask` returns the answer, or None if the server has none, and raises `ServiceError` if it is down.
    The last answer to the same `question`, which holds the URL, then stands.
    """
    place = ("services", digest(question))
    before = store.recall(*place)
    try:
        answer = ask()
    except ServiceError:
        if before is None:
            store.remember(*place, {"reached": False, "answer": None})
            return otherwise
        answer = before["answer"]
    else:
        if answer is not None and store.recall("service_answers", digest(answer)) is None:
            # Jobs that were planned while the server was still starting have `otherwise` in their ids.
            awaited = before is not None and not before["reached"]
            store.remember("service_answers", digest(answer), {"identity": otherwise if awaited else answer})
        if before != {"reached": True, "answer": answer}:
            store.remember(*place, {"reached": True, "answer": answer})
    if answer is None:
        return otherwise
    return (store.recall("service_answers", digest(answer)) or {"identity": answer})["identity"]


def describe_command(command: str, store: Store, project: Path) -> list[str]:
    """Return the words of a service's command, with files by their content and without ports or GPUs."""
    inputs = Inputs(store, project)
    words = shlex.split(command)
    described = []
    for before, word in zip(["", *words], words, strict=False):
        option, equals, value = word.partition("=")
        is_option = bool(equals) or word.startswith("-")
        if "{port}" in word or (is_option and (_PLACE.search(option) or _OUTPUT.fullmatch(option))):
            continue
        owner = before if before.startswith("-") and "=" not in before and not is_option else ""
        # A switch such as --faiss_gpu has no value, and a file may follow it.
        if _OUTPUT.fullmatch(owner) or (_PLACE.search(owner) and not os.access(project / word, os.F_OK)):
            continue
        if before == "-m" and all(part.isidentifier() for part in word.split(".")):
            described.append(inputs.fingerprint(Role.CODE, word))
        elif not before and not (project / word).is_relative_to(project):
            described.append(Path(word).name)  # an installed program, wherever this machine keeps it
        elif equals:
            described.append(f"{option}={_by_content(value, inputs, store, project)}")
        else:
            described.append(_by_content(word, inputs, store, project))
    return described


def _by_content(word: str, inputs: Inputs, store: Store, project: Path) -> str:
    """Return the fingerprint of the file or folder that `word` names, or else `word`."""
    path = project / word
    try:
        is_file, is_folder = path.is_file(), path.is_dir()
    except OSError:  # too long for a name, as a chat template is
        return word
    if is_file:
        return inputs.fingerprint(Role.CODE if path.suffix == ".py" else Role.FILE, str(path))
    # A folder that holds the project or its results changes with every run.
    if is_folder and not any(own.resolve().is_relative_to(path.resolve()) for own in (project, store.root)):
        return inputs.fingerprint(Role.MODEL if (path / "config.json").exists() else Role.FILE, str(path))
    return word
