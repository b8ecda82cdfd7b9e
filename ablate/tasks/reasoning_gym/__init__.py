"""`task=reasoning_gym`: questions from reasoning-gym's generators, scored by their own verifiers."""

from ablate.tasks.reasoning_gym.task import ReasoningGym as ReasoningGym
