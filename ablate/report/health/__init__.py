"""Run health. Pure Python and quick, since `ablate status` and the trainer call it."""

from ablate.report.health.runs import entry_of, flags_of, run_entry, run_flags
from ablate.report.health.training import Flag, training_flags

__all__ = ["Flag", "entry_of", "flags_of", "run_entry", "run_flags", "training_flags"]
