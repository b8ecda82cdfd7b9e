"""Reward components of the user's own, with TRL's signature."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ablate.spec import usercode
from ablate.spec.config import ComponentConfig, TaskConfig
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.reader.cells import plain_name

# What a component may ask for besides the data's columns. TRL passes all but the last.
STANDARD_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    "episodes",
)


@dataclass
class Component:
    name: str
    function: Callable[..., Any]
    options: ComponentConfig

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to call it with. A column never replaces one that the config sets."""
        named = {parameter.name for parameter in self._parameters}
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)
        bound = self.function.keywords if isinstance(self.function, partial) else {}
        return {
            name: value
            for name, value in arguments.items()
            if name not in bound and (name in named or (takes_all and name != "episodes"))
        }

    def require_columns(self, columns: Collection[str], source: str) -> None:
        for parameter in self._parameters:
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            needed = parameter.default is parameter.empty and not variadic
            if needed and parameter.name not in (*STANDARD_ARGUMENTS, *columns):
                raise UserError(
                    f"the component {self.name} needs the column {parameter.name}, which {source} lacks; "
                    f"{_column_hint(parameter.name, columns)}"
                )


def _column_hint(name: str, columns: Collection[str]) -> str:
    plain = dict.fromkeys(map(plain_name, columns))
    if odd := next((c for c in plain if not c.isidentifier() and name.strip("_") in c), None):
        return f"no argument can be called {odd}, so take **kwargs and read kwargs[{odd!r}]"
    return suggest(name, filter(str.isidentifier, plain))


def load_components(config: TaskConfig) -> list[Component]:
    """The functions of `task.rewards`, in the file's order, then those listed in `task.components`."""
    functions = _functions_in(config.rewards) if config.rewards else {}
    components = {name: Component(name, f, ComponentConfig()) for name, f in functions.items()}
    for name, options in config.components.items():
        if options.model:
            from ablate.tasks.reward_model import RewardModel

            source: Callable[..., Any] = partial(RewardModel, options.model, options.label)
        elif options.function:
            source = usercode.load(options.function)
        elif name in functions:
            source = functions[name]
        else:
            raise UserError(
                f"task.components.{name} has no `function` or `model`, and task.rewards defines no {name}; "
                f"{suggest(name, functions)}"
            )
        components[name] = Component(name, _with_arguments(name, source, options.args), options)
    return list(components.values())


def _functions_in(reference: str) -> dict[str, Callable[..., Any]]:
    module = usercode.load(reference)
    if not inspect.ismodule(module):
        raise UserError(
            f"task.rewards={reference} must be a whole file; list one function in task.components"
        )
    functions = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and callable(value)
        and not inspect.isclass(value)
        and getattr(value, "__module__", None) == module.__name__
        and _scores_completions(value)
    }
    if not functions:
        raise UserError(f"{reference} defines no public function with a `completions` argument")
    return functions


def _scores_completions(function: Callable[..., Any]) -> bool:
    return "completions" in inspect.signature(function).parameters


def _with_arguments(name: str, source: Any, args: dict[str, Any]) -> Callable[..., Any]:
    """Bind `args` to a reward function, or call a factory with them."""
    key = f"task.components.{name}"
    if not callable(source):
        raise UserError(f"{key}.function must name a function, as in file.py:name")
    parameters = inspect.signature(source).parameters
    if not inspect.isclass(source) and {"completions", "completion_ids"} & parameters.keys():
        # `**kwargs` is there for the data's columns, and would swallow a misspelled argument.
        if unknown := next((arg for arg in args if arg not in parameters), None):
            raise UserError(f"{key}.args.{unknown}: no such argument; {suggest(unknown, parameters)}")
        return partial(source, **args)
    try:
        made = source(**args)
    except Exception as error:
        raise UserError(f"{key}.args: calling the factory failed: {one_line(error)}") from error
    if not callable(made):
        raise UserError(f"{key}.function takes no `completions` and returns no function, so it is no reward")
    function: Callable[..., Any] = made
    return function
