"""`task=prompts`: the user's prompts, answered in one turn and scored by their reward functions."""

from ablate.tasks.prompts.task import Prompts

__all__ = ["Prompts"]
