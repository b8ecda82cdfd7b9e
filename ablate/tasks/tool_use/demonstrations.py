"""Scripted turns for the warm start.

Mistakes are systematic: they gather on half of the wordings. A policy that has the skill but a bad habit is
one that GRPO can improve in a hundred steps; one that is merely undertrained mostly is not.
"""

import random

from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.tasks.tool_use.environment import CACHE, DOWNLOAD, RECENT, SEARCH, TRANSLATE
from ablate.tasks.tool_use.protocol import Call, write_turn
from ablate.tasks.tool_use.scoring import expected_calls

THOUGHTS = {
    RECENT: "List.",
    SEARCH: "Search.",
    DOWNLOAD: "Download.",
    TRANSLATE: "Translate.",
    CACHE: "Check.",
}
REFUSALS = {
    "invalid_reference": "Invalid position.",
    "paper_not_found": "Paper not found.",
    "missing_context": "No earlier paper.",
    "unsupported_capability": "Unsupported request.",
}
MISTAKEN_FOR = {DOWNLOAD: CACHE, TRANSLATE: DOWNLOAD, CACHE: DOWNLOAD}


def demonstrate(row: Row, mistakes: float, rng: random.Random) -> list[str]:
    """Return the turns that serve a row, or with a chance that follows `mistakes`, turns that fail."""
    calls = reference_calls(row)
    prone = derive_seed("habit", row.get("wording", row["task"])) % 2 == 0
    mistaken = rng.random() < (2 * mistakes if prone else 2 * mistakes - 1)
    last_thought = "Done."
    if mistaken:
        calls = _mistake(calls)
    elif row.get("expected_terminal_mode") == "blocked":
        last_thought = REFUSALS.get(row.get("expected_terminal_reason", ""), "This cannot be done.")
    return [*(write_turn(THOUGHTS.get(c.name, "Call."), c) for c in calls), write_turn(last_thought, None)]


def reference_calls(row: Row) -> list[Call]:
    """Return the expected calls. One whose arguments are left open acts on the first paper."""
    names = row["expected_tools"]
    known = expected_calls(row) or [None] * len(names)
    guesses = [Call(name, {"ref": 1} if name in MISTAKEN_FOR else {}) for name in names]
    return [call or guess for call, guess in zip(known, guesses, strict=True)]


def _mistake(calls: list[Call]) -> list[Call]:
    """Return the calls with one fault: stop early, forget the last argument, or pick the wrong tool."""
    if len(calls) != 1:
        return calls[:-1]
    name, args = calls[0].name, calls[0].args
    if len(args) > 1:
        return [Call(name, dict(list(args.items())[:-1]))]
    return [Call(MISTAKEN_FOR.get(name, CACHE), args)]
