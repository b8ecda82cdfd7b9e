"""Reward ablations for GRPO training.

Example:
    import ablate

    results = ablate.run(["reward=baseline,uniform", "seed=42,43,44"])
    print(results.scores)
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablate.api import Plan, PlannedRun, RunsFailed, UserError, load, plan, run

__all__ = ["Plan", "PlannedRun", "RunsFailed", "UserError", "load", "plan", "run"]


def __getattr__(name: str) -> Any:
    # Every process of a job imports this package, and most have no use for the API.
    if name not in __all__:
        raise AttributeError(f"module 'ablate' has no attribute {name!r}")
    from ablate import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
