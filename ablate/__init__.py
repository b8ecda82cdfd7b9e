"""Reward ablations for GRPO training."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ablate.report.frames import Results

__all__ = ["load"]


def load(study: str | os.PathLike[str], root: str | os.PathLike[str] = "artifacts") -> "Results":
    """A study, by its folder or its name under `root`, as pandas frames: `scores`, `training`, `traces()`."""
    # Every command imports this package, and most have no use for pandas.
    from pathlib import Path

    from ablate.report.frames import Results
    from ablate.store.study import Study

    return Results(Study.find(os.fspath(study), Path(root)))
