"""Keys and tokens: refused in settings, which are saved, and hidden in what a job prints."""

from __future__ import annotations  # the watcher imports this module, also under Python 3.9

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ablate.spec.errors import UserError

HIDDEN = "(hidden)"

# What servers that check no key are given, and what examples show.
_PLACEHOLDER = re.compile(
    r"(?i)\$.*|[a-z_-]*(empty|none|null|dummy|needed|required|unused|placeholder|your|ollama|studio)[a-z_-]*|"
)
_SHORTEST_SOUGHT = 8  # a shorter value would be found in any text
_ENDING = r"API_?KEY|(?:ACCESS|SECRET|PRIVATE)_KEY|TOKEN|SECRET|PASSWORD"
_VARIABLE = re.compile(rf"(^|_)({_ENDING})$")
_NAME = (
    r"api[-_]?keys?|(?:secret|access|private)[-_]key|passw(?:or)?d|(?:client|api|app)[-_]secret"
    r"|(?:hub|hf|auth|access|api|bearer)[-_]token"
)
_SURE_NAME = re.compile(rf"(?i)(?:{_NAME})$")
# A task may well have an `answer_token` or a `secret`, so there the value must look like a key too.
_LIKELY_NAME = re.compile(r"(?i)(?:^|[-_.])(?:token|secret|key|auth|authorization|credentials?)$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{24,}", re.ASCII)
# Sixteen or more characters, with a letter and a digit among them.
_RANDOM_AHEAD = r"(?=[\w+=./-]{16})(?=[\w+=./-]{0,64}\d)(?=[\w+=./-]{0,64}[A-Za-z])"
_PREFIXED = r"(?:hf_|gsk_|xai-)[A-Za-z0-9]{30,}|(?:gh[pous]|github_pat)_\w{30,}|AIza[\w-]{35}"
_BEFORE_KEY = "|".join(
    [
        rf"(?<![A-Za-z0-9])(?:{_ENDING})=(?=\S{{{_SHORTEST_SOUGHT}}})",
        rf"(?i:--(?:{_NAME}|token)[= ](?!-)|authorization: bearer )",
        # A short word may be code in a prompt: password=given
        rf"(?i:{_NAME})=(?=['\"]?(?:[\w.-]*\d|[A-Za-z]{{20}}))",
        # In a printed dict, YAML or header; after an HTTP scheme; in a URL's query; in a connection string
        rf"(?i:{_NAME}|subscription-key)['\"]? ?[:=] ?['\"]?{_RANDOM_AHEAD}",
        rf"(?:\bBearer|(?i:authorization)['\"]?: ['\"]?(?i:bearer|basic|token)) {_RANDOM_AHEAD}",
        rf"(?:[?&](?i:key|token|sig|signature|auth)|AccountKey|(?:OPENAI|ANTHROPIC|AZURE)_KEY)={_RANDOM_AHEAD}",
        rf"\b(?:wandb login |hooks\.slack\.com/services/){_RANDOM_AHEAD}",
    ]
)
_KEY_IN_TEXT = re.compile(
    "|".join(
        [
            rf"\b(?:{_PREFIXED})",
            r"(?<![\w/])(?<!\w-)sk-[\w-]{30,}",  # but not within a name such as org/sk-learn-…
            rf"(?P<before>(?:{_BEFORE_KEY})['\"]?)(?P<value>[\w+=./-]+)",
            r"(?<=://)(?:[^\s/@:]*:(?!\$)[^\s/@]+|(?=[A-Za-z]*\d)\w{20,})(?=@)",
        ]
    ),
    re.ASCII,
)
_SURE_VARIABLE = re.compile(
    r"(^|_)(API_?(KEY|TOKEN)|(ACCESS|SECRET|PRIVATE|AUTH|BEARER|SUBSCRIPTION)_(KEY|TOKEN)|SECRET"
    r"|(PG)?PASSWORD|PASSWD|(DB|MYSQL)_PWD"
    r"|(AZURE|OPENAI|ANTHROPIC|GEMINI|GOOGLE|AWS|HF|HUB|HUGGINGFACE|WANDB|GH|GITHUB|OPENROUTER)_(KEY|TOKEN))S?(_\d+)?$"
)
_LIKELY_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASS|PASSPHRASE|CREDENTIALS?|CREDS|AUTH|PAT)(_|\d*$)")
# Ten or more letters and digits in a row, with a digit among them. Words and file names have no such part.
_KEY_LIKE = re.compile(r"[\w+=:.~-]*?(?=[A-Za-z]*\d)[A-Za-z\d]{10}\S*", re.ASCII)
_ISSUED = re.compile(rf"{_PREFIXED}|sk-[\w-]{{20,}}", re.ASCII)
# What a key looks like under any name: one word, with a long run of letters and digits.
_OPAQUE = re.compile(r"(?=.{20})(?=.*[A-Za-z])(?=.*\d)(?=.*[A-Za-z\d]{16})[\w+=][\w+=/.~-]*", re.ASCII)
_URL_PASSWORD = re.compile(r"://[^\s/@:]*:([^\s/@]+)@")

_hidden_variables: set[str] = set()


def is_key_variable(name: str, value: str) -> bool:
    """Return whether a variable of the environment holds a key, a token or a password.

    A name such as `JUDGE_API_KEY` is enough. With `ANSWER_KEY`, the value must look like a key too.
    """
    name, value = name.upper(), value.strip()
    if _SURE_VARIABLE.search(name) or _ISSUED.fullmatch(value):
        return True
    return bool(_LIKELY_VARIABLE.search(name) and _KEY_LIKE.fullmatch(value))


def is_named_like_key(name: str) -> bool:
    """Return whether a variable's name ends like a key's, as `JUDGE_TOKEN` does."""
    return bool(_VARIABLE.search(name.upper()))


def keys_in_environment() -> dict[str, str]:
    """The variables that are named like a key, the longest value first."""
    found = {
        name: value.strip()
        for name, value in os.environ.items()
        if is_named_like_key(name) or is_key_variable(name, value)
    }
    by_length = sorted(found.items(), key=lambda item: -len(item[1]))
    return {
        name: value
        for name, value in by_length
        if len(value) >= _SHORTEST_SOUGHT and not _PLACEHOLDER.fullmatch(value)
    }


def hide_variable(name: str) -> None:
    """Hide a variable's value in this process's errors and log, whatever its name and its look."""
    if name not in _hidden_variables:
        _hidden_variables.add(name)
        os.putenv(name, os.environ[name])  # which a masked log listens to


def parts_to_hide(name: str, value: str) -> list[str]:
    """Return what of a variable's value must not be shown. A doubt counts against showing it."""
    value = value.strip()
    named = name in _hidden_variables or is_named_like_key(name) or is_key_variable(name, value)
    if named or (_OPAQUE.fullmatch(value) and not os.access(value, os.F_OK)):
        parts = [value, *value.splitlines(), *value.split(",")]
    else:
        within = (match["value"] for match in _KEY_IN_TEXT.finditer(value))  # as in `Bearer …` or `?key=…`
        parts = [*_URL_PASSWORD.findall(value), *filter(None, within)]
    long = (part for part in dict.fromkeys(parts) if len(part) >= _SHORTEST_SOUGHT)
    return [part for part in long if not _PLACEHOLDER.fullmatch(part)]


def values_to_hide() -> list[str]:
    """Return all of the environment that logs, errors and exports must not show, the longest first."""
    parts = {part for name, value in os.environ.items() for part in parts_to_hide(name, value)}
    return sorted(parts, key=len, reverse=True)


def is_key(name: str, text: str) -> bool:
    """Whether the whole of a setting is one, going by its name."""
    if _SURE_NAME.search(name):
        return not _PLACEHOLDER.fullmatch(text)
    return bool(_LIKELY_NAME.search(name) and _RANDOM.fullmatch(text))


def hidden(text: str, keys: Iterable[str] | None = None) -> str:
    """Return `text` without `keys`, by default the environment's, and without what is written like a key."""
    for key in values_to_hide() if keys is None else keys:
        text = text.replace(key, HIDDEN)
    return _KEY_IN_TEXT.sub(_covered, text)


def starred(text: str, keys: Iterable[str]) -> str:
    """Return what `hidden` does, but with a star for each hidden character."""
    for key in keys:
        text = text.replace(key, "*" * len(key))
    return _KEY_IN_TEXT.sub(lambda match: _covered(match, "*" * len(match["value"] or match[0])), text)


def require_no_keys(settings: Any) -> None:
    """The message names the setting, and never shows its value."""
    keys = keys_in_environment()
    for name, text in _texts(settings, ""):
        variable = next((variable for variable, key in keys.items() if key in text), None)
        if variable or _holds_key(name, text):
            held = f"the value of {variable}" if variable else "a key or a password"
            raise UserError(
                f"{name} holds {held}, and configs are saved and shared; export it as a variable, "
                "which jobs inherit, and read that in your code or name it as api_key_env"
            )


def _texts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if type(value) in (str, int):
        yield name, str(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, name)


@lru_cache(maxsize=4096)  # the arms of a sweep share most of their settings
def _holds_key(name: str, text: str) -> bool:
    return is_key(name, text) or _KEY_IN_TEXT.sub(_covered, text) != text


def _covered(match: re.Match[str], cover: str = HIDDEN) -> str:
    if not match["value"]:
        return cover
    return match[0] if _PLACEHOLDER.fullmatch(match["value"]) else match["before"] + cover
