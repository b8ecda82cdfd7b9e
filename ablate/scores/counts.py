"""What any task's episode spends, counted from its trace."""

from collections.abc import Mapping
from typing import Any

from ablate.spec.plan import Direction

# A score of the task or the user that has one of these names takes its place.
COUNTS: dict[str, Direction | None] = {"turns": None, "tool_calls": None}


def counts_of(trace: Mapping[str, Any]) -> dict[str, int]:
    """Return the model's turns, and how many of them the environment answered, if only with an error."""
    turns = trace.get("turns", ())
    return {"turns": len(turns), "tool_calls": sum(turn.get("observation") is not None for turn in turns)}
