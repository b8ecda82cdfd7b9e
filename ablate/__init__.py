"""Reward ablations for GRPO training.

Example:
    import ablate

    results = ablate.run(["reward=baseline,uniform", "seed=42,43,44"])
    print(results.scores)
"""

from __future__ import annotations  # the watcher imports this package under Python 3.9 too

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablate.api import Plan, PlannedRun, RunsFailed, UserError, plan, reward_fn, run
    from ablate.report.frames import Results

__all__ = ["Plan", "PlannedRun", "RunsFailed", "UserError", "load", "plan", "reward_fn", "run"]


def load(study: str | os.PathLike[str], root: str | os.PathLike[str] = "artifacts") -> Results:
    """Return a study's results as pandas frames: `scores`, `training` and `traces()`.

    Args:
        study: Its folder, or its name under `root`.

    Raises:
        UserError: There is no such study.

    Example:
        scores = ablate.load("tool_use-reward").scores
    """
    from pathlib import Path

    from ablate.report.frames import Results
    from ablate.store.study import Study

    return Results(Study.find(os.fspath(study), Path(root)))


def __getattr__(name: str) -> Any:
    # Every process of a job imports this package, and most have no use for the API.
    if name not in __all__:
        raise AttributeError(f"module 'ablate' has no attribute {name!r}")
    from ablate import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
