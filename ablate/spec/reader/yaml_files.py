"""Reads YAML as plain data. PyYAML parses it, and the rules for settings are applied to its events.

No library's own values fit. PyYAML reads `1e-5` as text and the name `no` as false. YAML 1.2, as in
ruamel.yaml, reads the account `0123` and the arm `0.10` as numbers.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ablate.spec.errors import UserError
from ablate.spec.reader.json_files import MAX_DEPTH, too_deep
from ablate.spec.reader.text import read_text

Keys = tuple[str, ...]
Expects = Callable[[Keys], type | None]  # `bool` or `str`, where the setting under these keys is one

MAX_YAML_CHARACTERS = 4_000_000
MAX_YAML_VALUES = 200_000  # with each alias counted as all that it stands for
_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?(?!0[0-9_]){_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:(?!0[0-9_]){_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?\.(inf|nan)")
_STANDARD = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {None, *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_PASTED = {
    r"^\xa0|:\xa0": "a no-break space, as in text copied from a web page; write a plain one",
    r"^[“‘].*[”’]$": "typographic quotes; write plain ones",  # noqa: RUF001
}


def read_yaml(path: Path, expects: Expects = lambda _: None, foreign: bool = False) -> dict[str, Any]:
    """Return a file's mapping. A bare `yes`, `no`, `on` or `off` is read as `expects` says, or refused.

    In a `foreign` file, which another tool wrote for itself, such words are text and tags are passed over.
    """
    content = parse_yaml(read_yaml_text(path), path, expects, foreign)
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected `key: value` lines at the top level")
    if not (content or foreign):  # as a sweep or a profile, it would run the default in its name
        raise UserError(f"{path} holds no settings; fill it in")
    return content


def read_yaml_text(path: Path) -> str:
    return read_text(path, MAX_YAML_CHARACTERS)


def parse_yaml(text: str, path: Path, expects: Expects, foreign: bool = False) -> Any:
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        return _Builder(events, path, expects, foreign).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), path) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: invalid YAML: {' '.join(str(error).split())}") from None


class _Builder:
    def __init__(self, events: Iterator[Any], path: Path, expects: Expects, foreign: bool) -> None:
        self._events, self._path, self._expects, self._foreign = events, path, expects, foreign
        self._anchors: dict[str, Any] = {}
        self._count = 0

    def document(self) -> Any:
        content = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), (), 0)
                if content is not None and value is not None:
                    raise self._fault(event, "a second document begins here; delete the `---`")
                content = content if value is None else value
        return {} if content is None else content

    def _value(self, event: Any, keys: Keys, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fault(event, f"*{event.anchor} names no anchor above it; quote it if it is text")
            self._count_in(event, depth, self._anchors[event.anchor])
            return self._anchors[event.anchor]
        if event.tag not in _HARMLESS_TAGS and not self._foreign:
            tag = event.tag.replace(_STANDARD, "!!")
            raise self._fault(event, f"the tag {tag} is not read, since settings are plain data; delete it")
        self._count_in(event, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, keys)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, keys, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(keys, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, keys: Keys, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fault(event, "a key must be text; quote a value that begins with { or [")
            key = self._unpasted(event)
            if key in own:
                raise self._fault(event, f"the key {key} appears twice; keep one")
            if key == "<<" and not event.style:
                merged = self._value(next(self._events), keys, depth)
                for source in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(source, dict):
                        raise self._fault(event, "`<<` takes the alias of a mapping")
                    inherited = source | inherited
            else:
                own[key] = self._value(next(self._events), (*keys, key), depth)
        return inherited | own

    def _scalar(self, event: Any, keys: Keys) -> Any:
        if (event.style and not event.tag) or event.tag == f"{_STANDARD}str":
            return event.value
        text = self._unpasted(event)
        lower = text.lower()
        if lower in _CONSTANTS:
            return _CONSTANTS[lower]
        if lower not in _WORDS and not _FLOAT.fullmatch(lower):
            return float(lower.replace(".", "")) if _NON_FINITE.fullmatch(lower) else text
        if (expected := self._expects(keys)) is str or len(text) > 1000:  # a name such as 1.10
            return text
        if lower not in _WORDS:
            return int(text) if _INTEGER.fullmatch(text) else float(text)
        if self._foreign:
            return text
        if expected is not bool:
            boolean = str(_WORDS[lower]).lower()
            raise self._fault(
                event, f'a bare {text} could be a Boolean or text; write {boolean}, or "{text}"'
            )
        return _WORDS[lower]

    def _unpasted(self, event: Any) -> str:
        text: str = event.value
        if not (event.style or self._foreign or text.isascii()) and (cause := _pasted(text)):
            raise self._fault(event, cause)
        return text

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _count_in(self, event: Any, depth: int, aliased: Any = None) -> None:
        """Count one value against the limits, and for an alias all that it stands for."""
        self._count += 1
        if depth > MAX_DEPTH:
            raise too_deep(f"{self._path}:{event.start_mark.line + 1}")
        if self._count > MAX_YAML_VALUES:
            most = f"{MAX_YAML_VALUES:,}"
            raise self._fault(
                event, f"over {most} values (the limit) once its aliases are expanded; use fewer"
            )
        if isinstance(aliased, list | dict):
            for item in aliased.values() if isinstance(aliased, dict) else aliased:
                self._count_in(event, depth + 1, item)

    def _fault(self, event: Any, cause: str) -> UserError:
        return UserError(f"{self._path}:{event.start_mark.line + 1}: {cause}")


def _pasted(text: str) -> str | None:
    return next((cause for pattern, cause in _PASTED.items() if re.search(pattern, text)), None)


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], path: Path) -> UserError:
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    # A parser may notice only on the next line.
    for number in (line - back for line in marks for back in (0, 1) if 0 <= line - back < len(lines)):
        tabbed = "a tab in the indentation; write spaces" if re.match(r" *\t", lines[number]) else None
        if cause := tabbed or _pasted(lines[number].lstrip(" ")):
            return UserError(f"{path}:{number + 1}: invalid YAML: {cause}")
    line = f":{min(marks[0] + 1, len(lines))}" if marks else ""
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and meets its own limit first
        return too_deep(f"{path}{line}")
    return UserError(f"{path}{line}: invalid YAML: {' '.join(filter(None, [error.problem, error.context]))}")
