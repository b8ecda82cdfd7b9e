"""`Agent`, which plays prompts with tools and environments as TRL's `GRPOTrainer` does."""

import copy
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.errors import ComponentError, UserError, suggest
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.cells import plain_name
from ablate.store.root import Store
from ablate.tasks.agent import tools as toolkit
from ablate.tasks.agent.environments import Environment, failures_of, load_environments
from ablate.tasks.components.calling import own_randomness
from ablate.tasks.components.signatures import ENVIRONMENTS, Signature, is_async
from ablate.tasks.data import column
from ablate.tasks.episode import OUT_OF_TURNS, Episode, Message, Prompt, Reply, RowNumber
from ablate.tasks.prompts import Prompts, PromptsConfig

TOOL_ERRORS, OWN_REWARD = "tool_errors", "environment_reward"
ROWS_WITHOUT_DATA = {"train": 1000, "test": 200}
RESET_TOKENS = 1024  # what planning allows for the text of `reset`, which it does not call
_NO_PROMPT = [{"role": "user", "content": ""}]


@dataclass(eq=False)
class State:
    """What an episode keeps. Its environment is free again once this is gone."""

    tools: dict[str, toolkit.Tool] = field(default_factory=dict)
    calls: int = 0
    errors: int = 0


class Agent(Prompts):
    """An episode goes on while the model calls tools. Its environment is its row's column `environments`."""

    observation_role = "tool"

    def __init__(self, config: PromptsConfig) -> None:
        super().__init__(config)
        self._functions = toolkit.load_tools(config.tools)
        self.environments = load_environments(config.environment) if config.environment else {}
        self.schemas = {
            name: toolkit.describe([*self._functions, *environment.tools()])
            for name, environment in self.environments.items()
        } or {None: toolkit.describe(self._functions)}
        self.tools = max(self.schemas.values(), key=lambda schemas: len(str(schemas)))  # for planning
        rewarding = (environment.name for environment in self.environments.values() if environment.has_reward)
        self.words = [*self.words, *toolkit.CALL_TAGS]
        self.components = [*self.components, *dict.fromkeys(rewarding)]
        if len(self.environments) > 1 and all(e.has_reward for e in self.environments.values()):
            self.metrics = {**self.metrics, OWN_REWARD: "higher"}  # each class's covers only its own rows
        self._last_metrics = {TOOL_ERRORS: "lower"} if self.tools else {}
        self._unseen_prompt_tokens = RESET_TOKENS if self.environments else 0
        self._is_training = False

    # Rows

    @property
    def _owns_the_data(self) -> bool:
        return None in self.environments and not self.config.data

    def generate_rows(self, split: str) -> list[Row] | None:
        own = super().generate_rows(split)
        if own or not self._owns_the_data:
            return own and list(map(self.check_row, own))
        return [self.check_row({"id": f"{split}-{number}"}) for number in range(ROWS_WITHOUT_DATA[split])]

    def check_row(self, row: Row) -> Row:
        if not self.environments:
            return super().check_row(row)
        self._name_of_environment(row)
        row = row | {ENVIRONMENTS: None}  # each episode puts its own here
        given = next((row[name] for name in row if plain_name(name) == "prompt"), None)
        if not given and (self.config.prompt_field == "prompt" or self._owns_the_data):
            return row | {self.config.prompt_field: _NO_PROMPT}
        return super().check_row(row)

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        yield from super().row_warnings(rows)
        empty = sum(row[self.config.prompt_field] == _NO_PROMPT for row in rows)
        if empty and not self._owns_the_data:
            yield (
                f"{empty:,} of the rows have no prompt, so the model reads only what reset() returns; "
                "if another column has it, set task.prompt_field"
            )

    def sameness(self, row: Row) -> Any:
        is_placeholder = self._owns_the_data and row[self.config.prompt_field] == _NO_PROMPT
        return row["id"] if is_placeholder else super().sameness(row)

    def _question_of(self, row: Row) -> Any:
        if not self.environments:
            return super()._question_of(row)
        columns = {name: value for name, value in row.items() if name.casefold() != "id"}  # `reset` reads any
        return json.dumps(columns, sort_keys=True, default=str, ensure_ascii=False)

    def prompt(self, row: Row) -> Prompt:
        prompt = super().prompt(row)
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def _name_of_environment(self, row: Row) -> str | None:
        if None in self.schemas:
            return None
        name, known = str(row[column(row, "environment")]), map(str, self.environments)
        if name not in self.environments:
            raise UserError(f"task.environment has no environment {name}; {suggest(name, known)}")
        return name

    # The episode

    def prepare(self, store: Store, split: str, report: Callable[[str], None]) -> None:
        self._is_training = split == "train"

    def begin(self, row: Row, sample: int = 0) -> Episode:
        name, state, prompt = self._name_of_environment(row), State(), self.prompt(row)
        tools = list(self._functions)
        if self.environments:
            instance = self.environments[name].lend(state)
            prompt = _with_observation(prompt, self._reset(instance, row, self.environments[name]), row)
            row = row | {ENVIRONMENTS: instance}
            tools += self.environments[name].tools(instance)
        state.tools = {tool.__name__: tool for tool in tools}
        messages: list[Message] | None = [] if self.tools else None
        return Episode(row, prompt, sample, state=state, tools=self.schemas[name], messages=messages)

    def _reset(self, instance: Any, row: Row, environment: Environment) -> Any:
        """Reset with the row's columns. A held-out row seeds it, so that all arms get the same question."""
        hidden = {ENVIRONMENTS} if None in self.environments else {ENVIRONMENTS, "environment"}
        columns = {n: value for n, value in row.items() if n not in hidden and type(value) is not RowNumber}
        columns["prompt"] = self.prompt(row)
        signature = Signature.of(instance.reset)
        given = {
            name: value for name, value in columns.items() if signature.takes_all or name in signature.named
        }
        chance = nullcontext() if self._is_training else own_randomness(derive_seed("reset", str(row["id"])))
        with chance, failures_of(f"{environment.name}.reset on row {row['id']}"):
            return self._settled(instance.reset(**copy.deepcopy(given)))

    def max_turns(self, row: Row) -> int:
        return sys.maxsize  # `step_batch` counts, since TRL does not make the calls of the last turn

    def step_batch(self, episodes: Sequence[Episode]) -> list[Reply]:
        if not self.tools:
            return super().step_batch(episodes)
        said = [self._latest_message(episode) for episode in episodes]
        calling = [
            n for n, e in enumerate(episodes) if said[n].get("tool_calls") and self._may_call(len(e.turns))
        ]
        replies = [Reply(ending=OUT_OF_TURNS if message.get("tool_calls") else "done") for message in said]
        answered = self._answer([(episodes[n], said[n]) for n in calling])
        for n, messages in zip(calling, answered, strict=True):
            episodes[n].messages = [*(episodes[n].messages or ()), *messages]
            replies[n] = Reply("\n".join(message["content"] for message in messages))
        return replies

    @property
    def _steps_one_by_one(self) -> bool:
        """Async tools are all in flight at once, so the last turn's call takes as long as all together."""
        methods = (tool for environment in self.environments.values() for tool in environment.tools())
        return not any(map(is_async, [*self._functions, *methods]))

    @property
    def _has_one_turn(self) -> bool:
        return not self.tools

    def _latest_message(self, episode: Episode) -> Message:
        """Return the model's turn. The episode loop has parsed it already if TRL knows the model's format."""
        assert episode.messages is not None
        if sum(message["role"] == "assistant" for message in episode.messages) < len(episode.turns):
            episode.messages.append(toolkit.read_calls(episode.text))
        return episode.messages[-1]

    def _may_call(self, turn: int) -> bool:
        most = self.config.max_tool_calling_iterations
        return most is None or turn <= most

    def _answer(self, turns: Sequence[tuple[Episode, Message]]) -> list[list[Message]]:
        def seeded(episode: Episode, tool: toolkit.Tool) -> toolkit.Tool:
            def call(**arguments: Any) -> Any:
                episode.state.calls += 1
                with self._chance(episode, episode.state.calls):
                    return tool(**arguments)

            return call

        calls = [(said, {n: seeded(e, tool) for n, tool in e.state.tools.items()}) for e, said in turns]
        results = toolkit.answer(calls, self._runner)
        for (episode, _), own in zip(turns, results, strict=True):
            episode.state.errors += sum(isinstance(result, BaseException) for _, result in own)
        return [[toolkit.reply_message(*result) for result in own] for own in results]

    def _chance(self, episode: Episode, moment: int | str) -> AbstractContextManager[None]:
        """Outside training, let the episode alone decide what is drawn, so that a replay draws the same."""
        if self._is_training:
            return nullcontext()
        return own_randomness(derive_seed(str(episode.row["id"]), episode.sample, moment))

    def _settled(self, result: Any) -> Any:
        async def wait() -> Any:
            return await result

        return self._runner.run(wait()) if inspect.isawaitable(result) else result

    # Scores and traces

    def score(self, episode: Episode) -> Scores:
        scores: Scores = {e.name: None for e in self.environments.values() if e.has_reward}
        instance = episode.row.get(ENVIRONMENTS)
        name = type(instance).__name__
        if name in scores:
            with (
                self._chance(episode, "reward"),
                failures_of(f"{name}.get_reward on row {episode.row['id']}"),
            ):
                scores[name] = self._settled(instance.get_reward())  # type: ignore[union-attr]
        if OWN_REWARD in self.metrics:
            scores[OWN_REWARD] = scores.get(name)
        errors = dict.fromkeys(self._last_metrics, episode.state and episode.state.errors)
        return errors | super().score(episode) | scores

    def trace(self, episode: Episode) -> dict[str, Any]:
        return super().trace(episode) | ({} if episode.messages is None else {"messages": episode.messages})

    def eval_settings(self) -> dict[str, Any]:
        most = self.config.max_tool_calling_iterations
        return super().eval_settings() | {"max_turns": None if most is None else most + 1}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        if "turns" not in trace:
            return super().episode_from(trace, rows)
        unprompted = {key: value for key, value in trace.items() if key != "prompt"}  # it has reset's text
        episode = super().episode_from(unprompted, rows)
        episode.prompt, episode.messages = trace.get("prompt", episode.prompt), trace.get("messages")
        episode.sample = trace.get("sample", 0)
        return episode

    def _restore(self, episode: Episode) -> None:
        """Make the episode's calls again, on a new environment, since rewards read its state."""
        fresh, turns = self.begin(episode.row), episode.turns
        if episode.ending and episode.prompt != fresh.prompt:
            raise UserError(
                f"the row {episode.row['id']} now gives a different prompt from the one in this trace; "
                "check task.eval_data, and let reset() draw from `random`, NumPy or torch alone"
            )
        episode.row, episode.prompt, episode.state, episode.tools = (
            fresh.row,
            fresh.prompt,
            fresh.state,
            fresh.tools,
        )
        if not self.tools:
            return
        episode.messages = episode.messages or [toolkit.read_calls(turn.text) for turn in turns]
        if not episode.ending:  # it is no trace of ablate's
            episode.messages = list(map(toolkit.with_decoded_arguments, episode.messages))
        said = (message for message in episode.messages if message["role"] == "assistant")
        for turn, message in enumerate(said, start=1):
            if self._may_call(turn):
                self._answer([(episode, message)])

    # The warm start

    def _turns_in(self, completion: list[Message]) -> list[str]:
        said = (message for message in completion if message["role"] == "assistant")
        return [toolkit.write_calls(toolkit.with_decoded_arguments(message)) for message in said]


def as_agent(cls: type[Prompts]) -> type[Agent]:
    """Return `Prompts`, or a user's subclass of it, with an agent's ways."""
    if issubclass(cls, Agent):
        return cls
    for hook in ("start", "step", "step_batch", "max_turns"):
        if getattr(cls, hook) is not getattr(Prompts, hook):
            raise UserError(f"{cls.__name__} has its own {hook}(); leave out task.tools and task.environment")
    return Agent if cls is Prompts else type(cls.__name__, (Agent, cls), {})


def _with_observation(prompt: Prompt, observation: Any, row: Row) -> Prompt:
    """Return the prompt with what `reset` returned at the end of its last message."""
    assert not isinstance(prompt, str)
    content = prompt[-1]["content"]
    if observation is None:
        if not content:
            raise ComponentError(
                f"row {row['id']} has no prompt, and reset() returned none; give one of them"
            )
        return prompt
    is_parts = isinstance(observation, list) and all(isinstance(p, dict) and "type" in p for p in observation)
    if not (isinstance(observation, str) or is_parts):
        raise ComponentError(f"reset() returned {observation!r:.60} for row {row['id']}; return text or None")
    text = toolkit.as_text(observation, "reset()")
    added = [{"type": "text", "text": text}] if isinstance(content, list) else text
    return [*prompt[:-1], prompt[-1] | {"content": content + added}]
