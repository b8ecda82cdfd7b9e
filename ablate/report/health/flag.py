"""What a health check reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    code: str
    step: int  # where it began
    message: str  # a clause that follows the run's name
