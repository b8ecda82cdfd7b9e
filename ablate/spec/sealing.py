"""Keeps text that `${oc.env:NAME}` has put into a setting out of all that is stored.

No name tells whether a variable is secret. So wherever a setting is handed on to the user's own code, the
config holds a seal, `<env:NAME:DIGEST>`, and the process that needs the text reads it from its environment.
Ids are hashes of the text itself.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ablate.spec.errors import UserError
from ablate.spec.secrets import hide_variable

_SEAL = re.compile(r"<env:([^:<>\s]+):([0-9a-f]{6})>")


def seal(text: str, variables: Mapping[str, str]) -> str:
    """Return `text` with a seal in place of the value of each of `variables`."""
    names = {value: name for name, value in variables.items() if value}
    if not names:
        return text
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(values, lambda match: f"<env:{names[match[0]]}:{_digest(match[0])}>", text)


def unseal_text(text: str, strict: bool = True) -> str:
    """Return `text` with the values of its seals. One that this process lacks is an error if `strict`."""

    def value_of(match: re.Match[str]) -> str:
        value = os.environ.get(match[1])
        if value is not None and _digest(value) == match[2]:
            hide_variable(match[1])
            return value
        if strict:
            state = "is not set" if value is None else "has another value"
            raise UserError(
                f"the variable {match[1]} {state}, and a setting was taken from it when the study was "
                "planned; its value is not stored, so set it as it was then"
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


def _digest(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:6]
