"""The files and variables that a command line and its shell scripts name. A shell cannot be watched."""

from __future__ import annotations

import os
import re

from ablate.dependencies.callers import is_installed

_PROGRAMS = (".py", ".sh", ".bash", ".js", ".mjs", ".ts", ".rb", ".pl", ".lua", ".R", ".jl", ".awk", ".jar")
_SCRIPTS = (*_PROGRAMS, ".yaml", ".yml", ".toml", ".cfg", ".ini", ".jinja")
_PATH = re.compile(r"[^\s'\"`=,;:|&<>(){}]+")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_COMMENT = re.compile(r"(?m)^\s*#.*")
_LONGEST_WORD = 4096  # a longer one is a program or a prompt


class Mentions:
    """What a command names, also in the shell scripts that it calls. Paths are absolute."""

    def __init__(self, words: list[str], folder: str) -> None:
        self.scripts: list[str] = []  # programs and their settings, which a command only reads
        self.others: list[str] = []  # paths that it may read or write
        self.variables: list[str] = []
        self._folder = folder
        for word in words:
            if len(word) < _LONGEST_WORD:
                self._add(os.path.join(folder, word), word)  # it may have a space in it
                self._scan(word, folder)

    def _scan(self, text: str, home: str) -> None:
        self.variables += _VARIABLE.findall(text)
        for word in _PATH.findall(text):
            self._add(os.path.join(self._folder, word), word)
            # As in "$(dirname "$0")/train.py" and $HERE/train.py
            self._add(os.path.join(home, re.sub(r"^(\$\w+)?/", "", word)), "")

    def _add(self, path: str, word: str) -> None:
        path = os.path.abspath(path)
        if path in self.scripts or path in self.others or is_installed(path):
            return
        if not os.path.isfile(path):
            if re.fullmatch(r"[\w./-]+\.[A-Za-z]\w*", word):
                self.others.append(path)
            return
        with open(path, "rb") as file:
            start = file.read(64)
            is_shell = path.endswith((".sh", ".bash")) or re.match(rb"#!.*sh\b", start)
            text = (start + file.read()).decode(errors="replace") if is_shell else ""
        if path.endswith(_SCRIPTS) or start.startswith(b"#!"):
            self.scripts.append(path)
            self._scan(_COMMENT.sub("", text), os.path.dirname(path))
        elif not start.startswith(b"\x7fELF") or not path.startswith(("/usr/", "/bin/")):
            self.others.append(path)
