"""The part of the preflight that looks at the user's components: their columns, and what they add to ids."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ablate.planning.preflight.prompts import Sources
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Notice, Trait
from ablate.spec.reader import Row
from ablate.tasks.base import Task
from ablate.tasks.components import verl
from ablate.tasks.components.arguments import column_names, response_parser
from ablate.tasks.components.loading import Component
from ablate.tasks.scorer import Scorer


def check_components(
    config: Config, scorer: Scorer, sources: Sources, train_rows: Sequence[Row]
) -> Iterator[Notice | Trait]:
    """Refuse a component that is used and lacks a column. Yield warnings, and traits for the ids."""
    yield from scorer.left_out_notices()
    for source, rows in sources.items():
        columns = column_names(rows) if scorer.added else []
        for component in scorer.added:
            if component.options.eval_only and rows is train_rows:
                continue
            if _is_used(component, config, scorer):
                _require_columns(component, columns, source)
            elif lacking := component.lacking(columns):
                yield component.unmeasured_notice(lacking, Path(source).name)
    yield from _state_traits(config, scorer)
    yield from _message_traits(config, scorer, sources)
    for component in (c for c in scorer.added if c.verl_name and c.name == verl.SCORE):
        # No setting names the function, and an edit of one that nothing names would count as harmless.
        reason = "another function is verl's reward"
        yield Trait(
            name="verl_reward", stages=["train", "evaluate"], reason=reason, value=component.verl_name
        )
    asked = sorted(c.name for c in scorer.added if c.by_weight)
    if asked:
        yield _evaluation_trait("weighted_components", "a weight names another component", asked)


def check_warm_start(config: Config, task: Task) -> Iterator[Notice | Trait]:
    """Yield the warning and the trait of a model from scratch that has nothing to imitate."""
    if not config.model.scratch or type(task).demonstrations is not Task.demonstrations:
        return
    message = (
        f"{type(task).__name__} has no demonstrations(), so the tiny policy gets no warm start and begins "
        "with random weights; add that method, or set model=NAME"
    )
    yield Notice(code="no_warm_start", message=message)
    reason = "a task without demonstrations has no warm start"
    yield Trait(name="no_warm_start", stages=["warm_start", "train", "evaluate"], reason=reason)


def _is_used(component: Component, config: Config, scorer: Scorer) -> bool:
    metric = config.eval.metric or next(iter(scorer.directions))
    ranks = f"_{metric.partition('_pass@')[0]}".endswith(f"_{component.name}")  # also as avg_NAME
    steers = component.name in config.steering_scores or bool(config.advantage.function)
    return not component.weightless or ranks or steers


def _require_columns(component: Component, columns: list[str], source: str) -> None:
    try:
        component.require_columns(columns, source)
    except UserError as error:
        if component.off_switch in str(error):
            raise
        raise UserError(f"{error} (to leave it out, set {component.off_switch})") from None


def _state_traits(config: Config, scorer: Scorer) -> Iterator[Trait]:
    trained = {field for c in _trained(scorer) for field in c.progress_read}
    if trained - {"global_step", "max_steps"}:
        reason = "trainer_state gives the true epoch and log"
        yield Trait(name="trainer_state", stages=["train"], reason=reason)
    read = {field for component in scorer.added for field in component.progress_read}
    if read:
        # Runs of any length share the evaluation of their start policy, unless a component asks for that.
        train, length = config.train, read & {"max_steps", "num_train_epochs"}
        value = [train.max_steps, train.epochs, train.prompts_per_step] if length else True
        yield _evaluation_trait("evaluated_state", "trainer_state is that of the checkpoint", value)


def _message_traits(config: Config, scorer: Scorer, sources: Sources) -> Iterator[Trait]:
    task = scorer.task
    readers = [c for c in scorer.added if c.options.model is None and c.accepts("completions")]
    chats = (not isinstance(task.prompt(rows[0]), str) for rows in sources.values() if rows)
    if not (config.model.name and readers and any(chats)):
        return
    from ablate.rollout.policy import Policy

    if response_parser(Policy.given(config).load_codec().tokenizer, bool(task.tools)) is not None:
        reason = "rewards get reasoning and tool calls apart from the content, as in TRL"
        if any(component in readers for component in _trained(scorer)):
            yield Trait(name="parsed_messages", stages=["train"], reason=reason)
        yield _evaluation_trait("evaluated_messages", reason, True)


def _trained(scorer: Scorer) -> list[Component]:
    return [c for c in scorer.added if not (c.weightless or c.options.eval_only)]


def _evaluation_trait(name: str, reason: str, value: object) -> Trait:
    return Trait(name=name, stages=["evaluate"], reason=reason, value=value)
