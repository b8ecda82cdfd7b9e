"""Finds and builds the task that a config names."""

from ablate.spec import usercode
from ablate.spec.config import Config, TaskConfig
from ablate.spec.errors import UserError
from ablate.spec.schema import validate
from ablate.tasks.agent.task import as_agent
from ablate.tasks.base import Task
from ablate.tasks.prompts import Prompts, PromptsConfig

DEFAULT_BENCHMARK, DEV_BENCHMARK = "test", "dev"


def build_task(config: TaskConfig) -> Task:
    """Return the task of `config`. For a user's task, this imports their code."""
    cls = task_class(config.target)
    own = validate(cls.Config, config.model_dump(exclude_unset=True), "task.")
    if issubclass(cls, Prompts) and isinstance(own, PromptsConfig) and own.has_agent:
        return as_agent(cls)(own)
    return cls(own)


def task_class(target: str) -> type[Task]:
    """Import and return the subclass of `Task` that `target` names."""
    found = usercode.load(target)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task._target_={target} must be a subclass of ablate.tasks.Task")
    if found.rows is not Task.rows:  # evaluations would not see them
        raise UserError(f"task._target_={target} overrides rows; override generate_rows or iter_rows instead")
    return found


def built_in_class(target: object) -> type[Task]:
    """Return a built-in task's class, or plain `Task` for a user's, whose code planning never runs."""
    return task_class(target) if isinstance(target, str) and target.startswith("ablate.tasks.") else Task


def with_task_schema(config: Config) -> Config:
    """Return `config` with a built-in task's own keys typed, so that its files and defaults are known."""
    schema = built_in_class(config.task.target).Config
    return config.model_copy(update={"task": validate(schema, config.task.model_dump(), "task.")})


def benchmarks(config: Config) -> dict[str, str | None]:
    """Return each benchmark's file by name. None stands for the task's own held-out rows."""
    named = config.eval.benchmarks
    if config.task.eval_data or not named:
        return {DEFAULT_BENCHMARK: config.task.eval_data} | named
    return named


def has_own_dev_split(config: Config) -> bool:
    """Return whether `eval.benchmarks.dev=null` gives rows that the task generates for development."""
    return _dev_split(config) is not None


def for_benchmark(config: Config, name: str) -> Config:
    """Return the config that gives a benchmark its rows and ids: for the task's own `dev`, another split."""
    is_dev = name == DEV_BENCHMARK and benchmarks(config)[name] is None
    split = _dev_split(config) if is_dev else None
    if split is None:
        return config
    return config.model_copy(update={"task": config.task.model_copy(update={"held_out": split})})


def benchmark_task(task: Task, config: Config, name: str) -> Task:
    """Return the task that has a benchmark's rows. For most it is `task`, which was built from `config`."""
    own = for_benchmark(config, name)
    return task if own is config else build_task(own.task)


def _dev_split(config: Config) -> str | None:
    return built_in_class(config.task.target)._dev_split(with_task_schema(config).task)


def trained_part(task: TaskConfig, keep: str | None = None) -> TaskConfig:
    """Return `task` without the components that only evaluations compute, except for `keep`."""
    # One that `task.rewards` defines stays: being marked for evaluation is what takes it out of the reward.
    kept = {
        n: c for n, c in task.components.items() if n == keep or not (c.eval_only and (c.function or c.model))
    }
    return task.model_copy(update={"components": kept})
