"""The part of the preflight that looks at an agent: whether its calls can be read, and its ids."""

from collections.abc import Iterator, Sequence
from random import Random

from ablate.planning.preflight.prompts import load_codec, stages_that_play
from ablate.rollout.codec import Codec, TemplateRefusal
from ablate.rollout.tool_format import tool_format
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Trait
from ablate.spec.reader import Row
from ablate.tasks.agent.task import Agent
from ablate.tasks.agent.tools import CALL_TAGS, calls_in, read_calls, write_calls
from ablate.tasks.base import Task
from ablate.tasks.episode import Episode

_CALL = {"name": "some_tool", "arguments": {"key": "value"}}
_QUESTION = [{"role": "user", "content": "?"}]
_CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]}


def check_agent(config: Config, task: Task, train_rows: Sequence[Row]) -> Iterator[Trait]:
    """Refuse a model whose calls would pass for text. Yield the trait of what the model is offered."""
    if not isinstance(task, Agent):
        return
    if task.tools and not config.model.scratch:
        codec = load_codec(config)
        own_format = tool_format(codec)
        if own_format is None:
            _require_tagged_calls(codec)
        elif config.has_warm_start and _demonstrates_calls(task, train_rows):
            episode = Episode({}, _QUESTION, prompt_ids=codec.prompt_ids(_QUESTION))
            ids = [*codec.encode(write_calls(_CALLING)), codec.closing_id(_QUESTION)]
            if calls_in(own_format.read(episode, ids)) != [_CALL]:
                raise UserError(
                    f"the warm start writes calls as JSON in {CALL_TAGS[0]} tags, and this model has another "
                    "format; set warm_start.steps=0"
                )
    # The model reads the tools' docstrings, and no setting names the functions of a whole file.
    classes = [environment.name for environment in task.environments.values()]
    offered = [[name, list(schemas)] for name, schemas in task.schemas.items()]
    reason = "the model is offered other tools"
    yield Trait(name="tools", stages=stages_that_play(config), reason=reason, value=[offered, classes])


def _demonstrates_calls(task: Task, rows: Sequence[Row]) -> bool:
    return any(CALL_TAGS[0] in text for _, turns in task.demonstrations(rows, 0, Random(0)) for text in turns)


def _require_tagged_calls(codec: Codec) -> None:
    try:
        text = codec.tokenizer.decode(codec.dialogue_ids([*_QUESTION, _CALLING], goes_on=False))
    except TemplateRefusal:
        return
    # A template's own instructions may show the tags before the call.
    last = CALL_TAGS[0] + text.rpartition(CALL_TAGS[0])[2]
    if str(_CALL["name"]) in text and calls_in(read_calls(last)) != [_CALL]:
        raise UserError(
            "the model's chat template writes tool calls in a form that TRL cannot parse; give the "
            "tokenizer a response_template, or give another template as model.chat_template"
        )
