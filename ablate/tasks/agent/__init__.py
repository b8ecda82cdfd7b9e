"""TRL's agents: `task=prompts` with `task.tools` or `task.environment`."""
