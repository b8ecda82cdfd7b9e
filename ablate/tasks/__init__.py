"""The `Task` interface, and a file or folder for each built-in task. Nothing imports torch at the top."""

from ablate.spec.config import TaskConfig
from ablate.store.cells import Chart
from ablate.tasks.base import Shortcut, Task
from ablate.tasks.episode import Choices, Episode, Prompt, Reply, Turn

__all__ = ["Chart", "Choices", "Episode", "Prompt", "Reply", "Shortcut", "Task", "TaskConfig", "Turn"]
