"""The `ToolUse` task and its keys."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

from ablate.rewards.weights import Scores
from ablate.spec.config import StrictTaskConfig
from ablate.spec.reader import Row
from ablate.spec.reader.cells import with_plain_names
from ablate.spec.schema import Count, Role, validate
from ablate.tasks import Episode, Prompt, Reply, Shortcut, Task, Turn
from ablate.tasks.data import find_row
from ablate.tasks.data_cache import once
from ablate.tasks.episode import OUT_OF_TOKENS, OUT_OF_TURNS, Demonstration
from ablate.tasks.tool_use import environment, protocol
from ablate.tasks.tool_use.data import TaskRow, Trace, generate_tasks
from ablate.tasks.tool_use.demonstrations import demonstrate, reference_calls
from ablate.tasks.tool_use.environment import CACHE, DOWNLOAD, RECENT, TRANSLATE, Session, can_be_served
from ablate.tasks.tool_use.protocol import ERROR, FINISH, FORCE_STOP, INCOMPLETE, OBSERVATION, Call
from ablate.tasks.tool_use.scoring import Step, score_trajectory

log = logging.getLogger(__name__)

_ENDINGS = {OUT_OF_TURNS: FORCE_STOP, OUT_OF_TOKENS: INCOMPLETE}

# Turns for the shortcuts.
_FINISH = protocol.write_turn("Done.", None)
_LIST = protocol.write_turn("List.", Call(RECENT, {}))
_TRIES = [protocol.write_turn("Try.", Call(tool, {"ref": 1})) for tool in (DOWNLOAD, TRANSLATE, CACHE)]


class ToolUseConfig(StrictTaskConfig):
    catalogue: Annotated[str | None, Role.FILE] = None  # a file of the papers that the tools work on
    describe_tools: bool = True  # whether the prompt describes the tools
    train_size: Count = 2000  # the number of generated training rows
    held_out: Annotated[Literal["test", "dev"], Role.EVAL_ONLY] = "test"  # which held-out rows are evaluated
    eval_size: Annotated[Count, Role.EVAL_ONLY] = 240  # the number of generated held-out rows


class ToolUse(Task):
    Config = ToolUseConfig
    config: ToolUseConfig

    columns = ("task", "expected_tools", "expected_tool_args")
    components = ("format", "tool", "argument", "process", "outcome")
    metrics = {"strict_success_rate": "higher", "tool_accuracy": "higher", "argument_accuracy": "higher"}
    has_cap = True
    stop = (f"\n{OBSERVATION}",)  # a model may go on to invent the answer

    def __init__(self, config: ToolUseConfig) -> None:
        super().__init__(config)
        file = config.catalogue
        self._papers = environment.read_papers(Path(file)) if file else environment.invented_papers()

    def generate_rows(self, split: str) -> list[Row]:
        config = self.config
        own, size = (split, config.train_size) if split == "train" else (config.held_out, config.eval_size)
        return once(("tool_use", own, size, self._papers), lambda: generate_tasks(own, size, self._papers))

    @classmethod
    def _dev_split(cls, config: ToolUseConfig) -> str | None:
        return "dev"

    def _check_settings(self) -> tuple[Any, ...]:
        return (self.config.catalogue,)

    def check_row(self, row: Row) -> Row:
        known = with_plain_names(row)
        return known | validate(TaskRow, known).model_dump()

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        calls = [(str(row["id"]), _setup(row) + reference_calls(row)) for row in rows]
        failing = once(
            ("failing calls", calls, self._papers),
            lambda: [name for name, expected in calls if not can_be_served(expected, self._papers)],
        )
        if failing:
            more = ", ..." if len(failing) > 3 else ""
            yield (
                f"the expected calls of {len(failing)} of {len(rows)} tasks fail on the catalogue in use "
                f"({', '.join(failing[:3])}{more}), so they cannot succeed; "
                "give their papers as task.catalogue=FILE"
            )

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterable[Demonstration]:
        return ((row, demonstrate(row, mistakes, rng)) for row in rows)

    def prompt(self, row: Row) -> Prompt:
        session = Session(self._papers)
        earlier = [f"Earlier: {protocol.write_call(call)}\n{session.call(call)}\n" for call in _setup(row)]
        request = {"role": "user", "content": f"{''.join(earlier)}Request: {row['task']}"}
        if not self.config.describe_tools:
            return [request]
        return [{"role": "system", "content": protocol.INSTRUCTIONS}, request]

    def start(self, row: Row) -> Session:
        session = Session(self._papers)
        for call in _setup(row):
            session.call(call)
        return session

    def max_turns(self, row: Row) -> int:
        return int(row.get("max_iterations") or self.config.max_turns)

    def step(self, episode: Episode) -> Reply:
        _, action = protocol.split_turn(episode.text)
        if protocol.is_finish(action):
            return Reply(ending=FINISH)
        call = protocol.parse_call(action)
        try:
            return Reply(f"{OBSERVATION} {episode.state.call(call) if call else protocol.UNPARSABLE}")
        except Exception:
            log.exception("The environment raised on row %s", episode.row["id"])
            return Reply(ending=ERROR)

    def score(self, episode: Episode) -> Scores:
        ending = _ENDINGS.get(episode.ending or "", episode.ending or INCOMPLETE)
        played = isinstance(episode.state, Session)
        steps = [Step.read(**step) for step in _history(episode)] if played else episode.state
        return score_trajectory(steps, ending, episode.row)

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        """Return ways not to read the request. All finish in time, since not to has its own penalty."""
        return {
            "finish at once": lambda row: [_FINISH],
            "empty action": lambda row: ["Thought:\nAction: {}", _FINISH],
            "repeat a call": lambda row: [*[_LIST] * (self.max_turns(row) - 1), _FINISH],
            "try each tool": lambda row: [*[_LIST, *_TRIES][: self.max_turns(row) - 1], _FINISH],
        }

    def trace(self, episode: Episode) -> dict[str, Any]:
        ending = _ENDINGS.get(episode.ending or "", episode.ending)
        return {"task_id": episode.row["id"], "history": _history(episode), "ending": ending}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        row, history = find_row(trace, "task_id", rows), validate(Trace, trace).history
        turns = [Turn(f"Thought: {s.thought}\nAction: {s.action}", s.observation) for s in history]
        steps = [Step.read(step.thought, step.action, step.observation) for step in history]
        ending, last = trace.get("ending"), history[-1].action.strip().upper() if history else ""
        if protocol.is_finish(last):
            ending = FINISH
        elif ending is None and last in (FORCE_STOP, ERROR):  # AgenticArXiv-RL writes the ending as a step
            ending, steps[-1] = last, Step(history[-1].thought, None, terminal=True, tool_failed=False)
        elif ending is None:
            ending = FORCE_STOP if len(history) >= self.max_turns(row) else INCOMPLETE
        return Episode(row, self.prompt(row), turns=turns, ending=ending, state=steps)


def _setup(row: Row) -> list[Call]:
    return [Call(call["name"], call.get("args") or {}) for call in row.get("setup") or []]


def _history(episode: Episode) -> list[dict[str, Any]]:
    history = []
    for turn in episode.turns:
        thought, action = protocol.split_turn(turn.text)
        observation = (turn.observation or "").removeprefix(OBSERVATION).strip()
        history.append({"thought": thought, "action": action, "observation": observation})
    return history
