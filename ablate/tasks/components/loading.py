"""Finds the user's reward components, which have TRL's signature or verl's, and binds their arguments."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ablate.spec import usercode
from ablate.spec.config import ComponentConfig, RewardConfig, TaskConfig
from ablate.spec.errors import UserError, one_line, suggest
from ablate.spec.plan import Notice
from ablate.spec.reader.cells import plain_name
from ablate.tasks.components import verl
from ablate.tasks.components.rewards_file import RewardsFile
from ablate.tasks.components.signatures import (
    ENVIRONMENTS,
    EXTRA_ARGUMENTS,
    TRL_ARGUMENTS,
    Signature,
    words_in,
)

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
    verl_name: str | None = None  # the user's name for the function, if that has verl's signature
    one_by_one: bool = False  # that function takes a single completion

    @property
    def has_parts(self) -> bool:
        """Whether the other numbers that it returns are components too."""
        return bool(self.verl_name) and self.name == verl.SCORE and not self.options.eval_only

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
        if name == ENVIRONMENTS:
            raise UserError(
                f"the component {self.name} takes `environments`, and the task has none; with task=prompts, "
                f"name TRL's environment_factory as task.environment=FILE.py:CLASS, or set {self.off_switch}"
            )
        if name in ("prompt", "completion"):
            raise UserError(
                f"the component {self.name} takes `{name}`, but rewards get a whole batch; take the list "
                f"`{name}s`"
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
    sources = dict(file.callables)
    main = _verls_function(config, reward, file)
    weighted = [name for name in sources if name in reward.weights and name not in built_in]
    if main:
        sources[verl.SCORE] = sources[main]
    if main or _lists_verls_score(config):  # a helper is often named as the part that it computes
        weighted = [name for name in weighted if Signature.of(file.callables[name]).scores]
    counted = [*([verl.SCORE] if main else []), *file.rewards]
    components = []
    for name in dict.fromkeys([*counted, *config.components, *weighted]):
        options = config.components.get(name, ComponentConfig())
        if not (options.function or options.model or name in sources):
            raise UserError(_undefined(name, file, built_in))
        if options.enabled:
            component = _component(name, options, sources.get(name), name in file.rewards)
            if options.cache and ENVIRONMENTS in component.signature.named:
                raise UserError(
                    f"task.components.{name}.cache cannot see an environment's state; leave it out"
                )
            if main and name == verl.SCORE:
                component.verl_name = main
            weight = reward.weights.get(name, reward.default_weight)
            component.weightless = weight == 0 and not (options.eval_only or name in reward.gatekeepers)
            component.by_weight = not (name in counted or options.function or options.model)
            components.append(component)
    if config.rewards and not (counted or components or config.components):
        raise UserError(_no_rewards(config.rewards, file))
    decided = {*config.components, *weighted}
    left_out = {name: why for name, why in file.left_out.items() if name not in decided}
    if file.verls and not any(component.verl_name for component in components) and verl.SCORE not in decided:
        left_out[verl.SCORE] = f"verl's {file.verls[0]}, beside TRL's rewards"
    return components, left_out


def _lists_verls_score(config: TaskConfig) -> bool:
    options = config.components.get(verl.SCORE)
    reference = options.function if options and options.enabled else None
    return bool(reference and verl.is_verls(usercode.load(reference)))


def _verls_function(config: TaskConfig, reward: RewardConfig, file: RewardsFile) -> str | None:
    """Return the function of `task.rewards` that is `score`. Beside TRL's rewards it must be asked for."""
    options = config.components.get(verl.SCORE)
    is_taken = verl.SCORE in file.rewards or (options and (options.function or options.model))
    if is_taken or not file.verls or (file.rewards and not (options or verl.SCORE in reward.weights)):
        return None
    if verl.USUAL_NAME in file.verls:
        return verl.USUAL_NAME
    if len(file.verls) > 1:
        raise UserError(
            f"{config.rewards} has several functions with verl's signature: {', '.join(file.verls)}; "
            f"choose one, as in task.components.score.function={config.rewards}:{file.verls[0]}"
        )
    return file.verls[0]


def _column_hint(name: str, columns: Collection[str]) -> str:
    plain = dict.fromkeys(map(plain_name, columns))
    for odd in plain:
        if not odd.isidentifier() and _letters(name) in _letters(odd):
            return f"no argument can be called {odd}, so take **kwargs and read kwargs[{odd!r}]"
    return suggest(name, filter(str.isidentifier, plain))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name))


def _undefined(name: str, file: RewardsFile, built_in: Collection[str]) -> str:
    if name in built_in:
        return (
            f"task.components.{name} is built into the task, and takes no options; set reward.weights.{name}"
        )
    return (
        f"task.components.{name} has no `function` or `model`, and task.rewards defines no {name}; "
        f"{suggest(name, [*file.rewards, *file.left_out])}"
    )


def _no_rewards(reference: str, file: RewardsFile) -> str:
    message = f"{reference} defines no public function with a `completions` argument"
    for name, why in file.left_out.items():
        if name.isidentifier():
            return f"{message}; {name} {why}, and counts once reward.weights.{name} is set"
    return message


def _component(name: str, options: ComponentConfig, in_file: Any, is_reward: bool) -> Component:
    """Return the component with its function: one with `args` bound, or its factory's product."""
    key, args = f"task.components.{name}", options.args
    if options.model:
        from ablate.tasks.components.classifier import RewardModel

        return Component(name, _made(key, partial(RewardModel, options.model, options.label), args), options)
    source = usercode.load(options.function) if options.function else in_file
    if not callable(source):
        raise UserError(f"{key}.function must name a function, as in file.py:name")
    if verl.is_verls(source):
        own_name = re.findall(r"\w+", options.function or name)[-1]
        function = verl.adapted(source, args, key)
        return Component(name, function, options, verl_name=own_name, one_by_one=not verl.takes_batch(source))
    is_ready = not options.function and (is_reward or not args)
    if not is_ready and _is_factory(source, args):
        return Component(name, _made(key, source, args), options)
    # `**kwargs` is there for the data's columns, and would swallow a misspelled argument.
    named = Signature.of(source).named
    for arg in args:
        if arg not in named:
            raise UserError(f"{key}.args.{arg}: no such argument; {suggest(arg, sorted(named))}")
    return Component(name, partial(source, **args) if args else source, options)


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
        raise UserError(
            f"{key}.function takes no `completions` and returns no function, so it is not a reward function"
        )
    return made
