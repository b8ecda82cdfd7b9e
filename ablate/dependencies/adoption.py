"""A journal for a result of ablate 0.1, which watched nothing.

Loading its code again shows what that uses on import. What it used when it was called can only be guessed.
"""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.dependencies import contents, variables
from ablate.dependencies.present import Present

if TYPE_CHECKING:
    from ablate.dependencies.journal import Entry


def presumed_journal(on_import: "list[Entry]", planned: Collection[str], present: Present) -> "list[Entry]":
    """Return `on_import`, and the files and variables that the code spells out, as they are now.

    `planned` names the files that are a part of ids, and so are left out.
    """
    seen = {name for _, name, _ in on_import}
    modules = [present.project / name for kind, name, _ in on_import if kind == "code"]
    guessed = [entry for module in modules for entry in _spelled_out(module, present) if entry[1] not in seen]
    entries = [*on_import, *present.renewed(guessed)]
    return [entry for entry in entries if entry[1] not in planned and entry[2] != variables.KEY]


def _spelled_out(module: Path, present: Present) -> "Iterator[Entry]":
    source = module.read_bytes()
    asks_for_variables = b"environ" in source or b"getenv" in source
    for node in ast.walk(ast.parse(source)):
        text = node.value if isinstance(node, ast.Constant) else None
        if not isinstance(text, str) or not re.fullmatch(r"[\w ./-]{1,200}", text):
            continue
        if asks_for_variables and text.isupper() and variables.can_count(text):
            yield "variable", text, None
        for path in (present.project / text, module.parent / text):
            is_input = path.is_file() and path.suffix != ".log" and not contents.holds_only_a_key(str(path))
            if is_input:
                yield "code" if path.suffix == ".py" else "text", present.planned.name(path), None
