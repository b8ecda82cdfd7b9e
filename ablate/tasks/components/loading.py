"""Finds the user's reward components, which have TRL's signature, and binds their arguments."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ablate.spec import usercode
from ablate.spec.config import ComponentConfig, RewardConfig, TaskConfig
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.plan import Notice
from ablate.spec.reader.cells import plain_name
from ablate.tasks.components.rewards_file import RewardsFile
from ablate.tasks.components.signatures import EXTRA_ARGUMENTS, TRL_ARGUMENTS, Signature, words_in

# The fields of `trainer_state` that tell how far a run has come.
PROGRESS = frozenset({"global_step", "max_steps", "epoch", "num_train_epochs", "log_history"})


@dataclass
class Component:
    """One reward function of the user's, with its options."""

    name: str
    function: Callable[..., Any]
    options: ComponentConfig
    weightless: bool = False  # it has the weight 0, so it is only measured
    by_weight: bool = False  # it counts only because a weight or an option names it

    @cached_property
    def signature(self) -> Signature:
        return Signature.of(self.function)

    @cached_property
    def words(self) -> set[str]:
        """The names and strings that its code mentions."""
        return words_in(self.function) | self.signature.named

    @property
    def progress_read(self) -> frozenset[str]:
        """The fields of `trainer_state` among `PROGRESS` that it appears to read."""
        return PROGRESS & self.words if "trainer_state" in self.words else frozenset()

    @property
    def off_switch(self) -> str:
        return f"task.components.{self.name}.enabled=false"

    def accepts(self, name: str) -> bool:
        """Return whether to pass it this argument. A column never replaces one that the config sets."""
        is_set = name in self.options.args and name in getattr(self.function, "keywords", ())
        return not is_set and (name in self.signature.named or self.signature.takes_all)

    def lacking(self, columns: Collection[str]) -> str | None:
        """Return the first column that it needs and that is not among `columns`."""
        known = {*TRL_ARGUMENTS, *EXTRA_ARGUMENTS, "id", *columns} - {"prompt", "completion"}
        return next((name for name in self.signature.required if name not in known), None)

    def unmeasured_notice(self, column: str, source: str) -> Notice:
        message = f"{self.name} is not measured on {source}, which lacks its column {column}"
        return Notice(code="unmeasured_component", message=f"{message}; {self.off_switch} leaves it out")

    def require_columns(self, columns: Collection[str], source: str) -> None:
        """Raise `UserError` if it needs an argument that the data in `source` cannot give."""
        name = self.lacking(columns)
        if name == "environments":
            raise UserError(
                f"the component {self.name} takes `environments`, and TRL's environment_factory is not "
                f"supported; write the environment as a Task, or set {self.off_switch}"
            )
        if name in ("prompt", "completion"):
            raise UserError(
                f"the component {self.name} takes `{name}`, and rewards get a whole batch; "
                f"take the list `{name}s`"
            )
        if name:
            raise UserError(
                f"the component {self.name} needs the column {name}, which {source} lacks; "
                f"{_column_hint(name, columns)}"
            )


def load_components(
    config: TaskConfig, reward: RewardConfig, built_in: Collection[str] = ()
) -> tuple[list[Component], dict[str, str]]:
    """Return the user's components, and what `task.rewards` holds besides that might be one, with the reason.

    Those of `task.rewards` come first, in the file's order. `built_in` names the task's own scores.
    """
    file = RewardsFile.load(config.rewards) if config.rewards else RewardsFile()
    weighted = [name for name in file.callables if name in reward.weights and name not in built_in]
    components = []
    for name in dict.fromkeys([*file.rewards, *config.components, *weighted]):
        options = config.components.get(name, ComponentConfig())
        if not (options.function or options.model or name in file.callables):
            raise UserError(_undefined(name, file, built_in))
        if options.enabled:
            weight = reward.weights.get(name, reward.default_weight)
            weightless = weight == 0 and not options.eval_only
            by_weight = not (name in file.rewards or options.function or options.model)
            components.append(Component(name, _function(name, options, file), options, weightless, by_weight))
    if config.rewards and not (file.rewards or components or config.components):
        raise UserError(_no_rewards(config.rewards, file))
    decided = {*config.components, *weighted}
    return components, {name: why for name, why in file.left_out.items() if name not in decided}


def _column_hint(name: str, columns: Collection[str]) -> str:
    plain = dict.fromkeys(map(plain_name, columns))
    for odd in plain:
        if not odd.isidentifier() and name.strip("_") in odd:
            return f"no argument can be called {odd}, so take **kwargs and read kwargs[{odd!r}]"
    return suggest(name, filter(str.isidentifier, plain))


def _undefined(name: str, file: RewardsFile, built_in: Collection[str]) -> str:
    if name in built_in:
        return f"task.components.{name} is the task's own, and takes no options; set reward.weights.{name}"
    return (
        f"task.components.{name} has no `function` or `model`, and task.rewards defines no {name}; "
        f"{suggest(name, [*file.rewards, *file.left_out])}"
    )


def _no_rewards(reference: str, file: RewardsFile) -> str:
    for name, function in file.callables.items():
        if _is_verls(function):
            return _not_trls(name)
    message = f"{reference} defines no public function with a `completions` argument"
    for name, why in file.left_out.items():
        if name.isidentifier():
            return f"{message}; {name} {why}, and counts once reward.weights.{name} is set"
    return message


def _is_verls(function: Callable[..., Any]) -> bool:
    return "solution_str" in Signature.of(function).required and not Signature.of(function).scores


def _not_trls(name: str) -> str:
    return (
        f"{name} has verl's signature, which is not supported; "
        "call it from a function that takes `completions` and returns a list"
    )


def _function(name: str, options: ComponentConfig, file: RewardsFile) -> Callable[..., Any]:
    """Return what to call for this component: its function with `args` bound, or its factory's product."""
    key, args = f"task.components.{name}", options.args
    if options.model:
        from ablate.tasks.components.classifier import RewardModel

        return _made(key, partial(RewardModel, options.model, options.label), args)
    source: Callable[..., Any] = usercode.load(options.function) if options.function else file.callables[name]
    if not callable(source):
        raise UserError(f"{key}.function must name a function, as in file.py:name")
    if _is_verls(source):
        raise UserError(_not_trls(options.function or name))
    in_file = not options.function and (name in file.rewards or not args)
    if not in_file and _is_factory(source, args):
        return _made(key, source, args)
    # `**kwargs` is there for the data's columns, and would swallow a misspelled argument.
    named = Signature.of(source).named
    for arg in args:
        if arg not in named:
            raise UserError(f"{key}.args.{arg}: no such argument; {suggest(arg, sorted(named))}")
    return partial(source, **args) if args else source


def _is_factory(source: Callable[..., Any], args: dict[str, Any]) -> bool:
    signature = Signature.of(source)
    if inspect.isclass(source) or "prompts" in args:
        return True
    needs_columns = signature.takes_all and not set(signature.required) <= args.keys()
    return not (signature.scores or "completion_ids" in signature.named or needs_columns)


def _made(key: str, factory: Callable[..., Any], args: dict[str, Any]) -> Callable[..., Any]:
    try:
        made: Callable[..., Any] = factory(**args)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}.args: calling the factory failed: {one_line(error)}") from error
    if not callable(made):
        raise UserError(f"{key}.function takes no `completions` and returns no function, so it is no reward")
    return made
