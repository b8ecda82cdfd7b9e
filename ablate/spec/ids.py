"""Ids, which are hashes of all that decides a result, and seals, which keep variables out of stored files.

No name tells whether a variable is secret. So where `${oc.env:NAME}` has put text into a setting for the
user's own code, the config holds a seal, `<env:NAME:DIGEST>`. The process that needs the text reads it from
its environment. Ids are hashes of the text itself.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import BaseModel

from ablate.spec.errors import UserError
from ablate.spec.schema import ModelT, Role, roles
from ablate.spec.secrets import hide_variable

INPUT_ROLES = frozenset({Role.DATA, Role.FILE, Role.CODE, Role.MODEL, Role.COMMAND})
_SEAL = re.compile(r"<env:([^:<>\s]+):([0-9a-f]{6})>")


def digest(value: Any) -> str:
    """Return twelve hex digits for a JSON value. The order of keys does not count, and 1 equals 1.0."""
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def derive_seed(*parts: Any) -> int:
    """Return a 32-bit seed that depends only on `parts`."""
    return int(digest(parts)[:8], 16)


def input_key(role: Role, reference: str) -> str:
    """Return the key of one input in a run's fingerprints."""
    return f"{role.value}:{reference}"


def identity(section: BaseModel, inputs: Mapping[str, str], without: Collection[Role] = ()) -> dict[str, Any]:
    """Return the part of `section` that decides results, with each path replaced by its fingerprint.

    Fields at their default are left out, so that a later release can add one and keep every id.
    """
    fields = type(section).model_fields
    result: dict[str, Any] = {}
    for name, value in section:
        marks = roles(section, name)
        if marks & {Role.UNHASHED, *without} or (name in fields and value == fields[name].default):
            continue
        result[name] = _identity_of(value, next(iter(marks & INPUT_ROLES), None), inputs)
    return result


def _identity_of(value: Any, role: Role | None, inputs: Mapping[str, str]) -> Any:
    if isinstance(value, BaseModel):
        return identity(value, inputs)
    if isinstance(value, dict):
        return {key: _identity_of(item, role, inputs) for key, item in value.items()}
    if isinstance(value, list):
        return [_identity_of(item, role, inputs) for item in value]
    return inputs[input_key(role, value)] if role and value is not None else value


def map_inputs(
    section: ModelT, change: Callable[[Role, str, str], str], without: Collection[Role] = (), prefix: str = ""
) -> ModelT:
    """Return `section` with each file, model or code reference set to `change(role, reference, key)`."""

    def mapped(value: Any, role: Role | None, key: str) -> Any:
        if isinstance(value, BaseModel):
            return map_inputs(value, change, without, f"{key}.")
        if isinstance(value, dict):
            return {name: mapped(item, role, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [mapped(item, role, key) for item in value]
        return change(role, value, key) if role and value is not None else value

    changes = {}
    for name, value in section:
        marks = roles(section, name)
        if marks.isdisjoint(without):
            new = mapped(value, next(iter(marks & INPUT_ROLES), None), prefix + name)
            if new != value:
                changes[name] = new
    return section.model_copy(update=changes)


def _canonical(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, str):
        return unseal_text(value, strict=False)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def seal(text: str, variables: Mapping[str, str]) -> str:
    """Return `text` with a seal in place of the value of each of `variables`."""
    names = {value: name for name, value in variables.items() if value}
    if not names:
        return text
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(values, lambda match: f"<env:{names[match[0]]}:{_seal_digest(match[0])}>", text)


def seals_as_interpolations(text: str) -> str:
    """Return `text` with `${oc.env:NAME}` in place of each seal, as the user once wrote it."""
    return _SEAL.sub(r"${oc.env:\1}", text)


def unseal_text(text: str, strict: bool = True) -> str:
    """Return `text` with the values of its seals. One that this process lacks is an error if `strict`."""

    def value_of(match: re.Match[str]) -> str:
        value = os.environ.get(match[1])
        if value is not None and _seal_digest(value) == match[2]:
            hide_variable(match[1])
            return value
        if strict:
            state = "is not set" if value is None else "has another value"
            raise UserError(
                f"the variable {match[1]} {state}, and a setting was taken from it when the study was "
                "planned; its value is not stored, so set it to the value that it had then"
            )
        return match[0]

    return _SEAL.sub(value_of, text) if "<env:" in text else text


def unseal(value: Any) -> Any:
    """Return a config, a section or plain data with the values of all its seals."""
    if isinstance(value, str):
        return unseal_text(value)
    if isinstance(value, list):
        return [unseal(item) for item in value]
    if isinstance(value, dict):
        return {key: unseal(item) for key, item in value.items()}
    if isinstance(value, BaseModel):
        opened = {name: unseal(item) for name, item in value}
        return value.model_copy(update={name: opened[name] for name, item in value if opened[name] != item})
    return value


def _seal_digest(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:6]
