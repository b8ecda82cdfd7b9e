"""What identifies a server: what it says it is, or the command that starts it."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ablate.spec.errors import ServiceError
from ablate.spec.ids import digest
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from ablate.store.root import Store

# Options and variables of a command that say where a server runs, and where it writes.
_PLACE = re.compile(r"(?i)(^|[-_])(port|host|gpus?|devices?|parallel[-_]size|[tdp]p[-_]size)([-_]|$)")
_OUTPUT = re.compile(
    r"(?i)-*(root|(access[-_])?(logs?|out|output|pid|cache|download)([-_]?(file|dir|path|level))?)"
)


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
