"""Takes what belongs to one machine or person out of a study's data."""

import re
from collections.abc import Iterable
from typing import Any

from ablate.spec.secrets import HIDDEN, hidden, is_key, values_to_hide

_PART = r"/[^\s/,;:='\"()<>\[\]{}]+"
_PATH = rf"(?<![\w.:/~…)\]])(?:file://|~)?(?:{_PART}){{2,}}/?"
_REST = rf"(?:{_PART})*/?"
_WHOLE_PATH = re.compile(r"~?/[^\n:]*/[^\n:]*")
_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")


class Anonymizer:
    """An absolute path becomes `…/` and its last part. Paths that differed still differ."""

    def __init__(self, folders: Iterable[str]) -> None:
        # Known folders are matched as they are, since a space would end any other path within a sentence.
        known = sorted((folder for folder in folders if folder.strip("/")), key=len, reverse=True)
        self._paths = re.compile(
            "|".join([*(rf"(?<![\w./…]){re.escape(f)}(?![\w.-]){_REST}" for f in known), _PATH])
        )
        self._short: dict[str, str] = {}
        self._keys = values_to_hide()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): HIDDEN if _is_secret(key, item) else self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        if _WHOLE_PATH.fullmatch(value):
            return self._shorten(value)
        text = hidden(_LOGIN.sub("", value), self._keys)
        return self._paths.sub(lambda match: self._shorten(match[0]), text)

    def _shorten(self, path: str) -> str:
        path = path.rstrip("/")
        if path not in self._short:
            name = short = f"…/{path.rpartition('/')[2]}"
            copies = 1
            while short in self._short.values():
                copies += 1
                short = f"{name}#{copies}"
            self._short[path] = short
        return self._short[path]


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and is_key(key, value)
