"""`Task`, the interface that every task implements."""

import asyncio
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, final

from ablate.rewards.weights import Scores
from ablate.spec.config import TaskConfig
from ablate.spec.errors import UserError
from ablate.spec.plan import Direction, Stage, Trait
from ablate.spec.reader import Reading, Row, read_data
from ablate.spec.reader.rows import has_header
from ablate.spec.schema import validate
from ablate.store.cells import Chart
from ablate.store.root import Store
from ablate.tasks.data import as_task_row, column, find_row
from ablate.tasks.data_cache import shared_rows
from ablate.tasks.episode import OUT_OF_TURNS, Choices, Episode, Prompt, Reply, RowNumber, StoredTrace, Turn

Shortcut = Callable[[Row], Sequence[str] | None]  # gives the turns to play on a row, or None to skip it


class Task:
    """The data, the protocol of an episode, and its scores.

    Write `prompt`, `step` and `score` in a subclass, and name the class as `_target_` in a file under
    `conf/task/`. A row is a dict from the file `task.data` or `task.eval_data`. All else is optional.
    """

    # --- What a task implements ---

    components: Sequence[str] = ()  # the names of the scores that the reward weighs

    def prompt(self, row: Row) -> Prompt:
        """Return the text or the chat messages that open an episode. The default is the column `prompt`.

        It is called for each episode, and also to check a row, so the same row must give the same prompt.

        Example:
            def prompt(self, row):
                return [{"role": "user", "content": "Guess my number."}]
        """
        prompt: Prompt = row[column(row, "prompt")]
        return prompt

    def step(self, episode: Episode) -> Reply:
        """Return the environment's reply after each turn of the model. The default ends the episode.

        Example:
            def step(self, episode):
                if episode.text.strip() == str(episode.row["number"]):
                    return Reply(ending="found")
                return Reply(observation="No. Try again.")
        """
        return Reply(ending="done")

    def score(self, episode: Episode) -> Scores:
        """Return a finished episode's value for each of `components` and `metrics`; None if it has none.

        Example:
            def score(self, episode):
                return {"found": float(episode.ending == "found")}
        """
        return {}

    # --- Optional: settings ---

    Config: ClassVar[type[TaskConfig]] = TaskConfig  # a subclass declares the task's own keys
    version: ClassVar[int] = 1  # a built-in task raises it when its data or scoring change

    def __init__(self, config: Any) -> None:
        """Keep the keys of `task` as `self.config`. Planning and every job build their own task."""
        self.config = config

    # --- Optional: data ---

    columns: Sequence[str] = ("prompt",)  # some columns of its files, to tell a CSV's header from a title

    def generate_rows(self, split: str) -> list[Row] | None:
        """Return the task's own `train` or `test` rows. It is called when no file is given."""
        return None

    def check_row(self, row: Row) -> Row:
        """Return a row in the form that the task uses, or raise `UserError`. Each row of a file passes it."""
        return row

    def check_split(self, rows: Sequence[Row], source: str | None, split: str) -> None:
        """Raise `UserError` if these rows cannot be used as `train` or `test` data. Planning calls it."""

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        """Return warnings about rows that are suspect, but usable. Planning calls it for each data set."""
        return ()

    def sameness(self, row: Row) -> Any:
        """Return what planning compares to find held-out rows in the training data. None means the prompt."""
        return None

    def iter_rows(self, source: str | None, split: str) -> Iterator[Row]:
        """Yield the checked rows of the file `source`, or else the generated ones, each with an `id`.

        Every stage gets its rows from here. Override it to filter or split them.
        """
        if source is None:
            generated = self.generate_rows(split)
            if generated is None:
                key = "task.data" if split == "train" else "task.eval_data"
                raise UserError(f"this task has no {split} data of its own; set {key}=FILE")
            yield from ({"id": RowNumber(number), **row} for number, row in enumerate(generated))
            return
        path = Path(source)
        rows = _checked_rows(self, source, read_file(self, path, split))
        settings = self._check_settings()
        if settings is not None and "_check_settings" in vars(type(self)):  # a subclass may read others
            check = (type(self), self.config.column_types, settings)
            rows = shared_rows(path, check, rows, self._readings[path, split])
        yield from rows

    # --- Optional: the episode ---

    stop: Sequence[str] = ()  # strings that end a turn, besides the model's own end token
    observation_role: str | None = "user"  # the role of a reply's message; None continues the model's text
    ends_when_cut = True  # whether a turn that reaches `max_turn_length` ends the episode
    tools: Sequence[dict[str, Any]] = ()  # JSON schemas for the chat template; see also `ToolsOrText`
    choices: Choices | None = None  # the only completions allowed, if beam search is to rank them

    def prepare(self, store: Store, split: str, report: Callable[[str], None]) -> None:
        """Open what `step` needs, such as an index, before a job plays rows. `report` logs a line."""

    def start(self, row: Row) -> Any:
        """Return fresh state when an episode begins. It is kept as `episode.state`."""
        return None

    def max_turns(self, row: Row) -> int:
        """Return how many turns an episode may have. It is asked after each turn."""
        return int(self.config.max_turns)

    def step_batch(self, episodes: Sequence[Episode]) -> list[Reply]:
        """Return a reply for each running episode of a batch. Override it to serve all with one request."""
        return [self.step(episode) for episode in episodes]

    # --- Optional: scoring ---

    metrics: Mapping[str, Direction | None] = {}  # further scores, with the better direction; the first leads
    success: str | None = None  # the score that is 1 for a solved episode, if the table's metric is not it
    has_cap = False  # whether `score` also gives `cap`, the most that `reward.caps` lets an episode earn

    def score_group(self, episodes: Sequence[Episode]) -> list[Scores]:
        """Return the scores of one row's finished episodes. Override it if they depend on each other."""
        return [self.score(episode) for episode in episodes]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        """Return ways to dodge the work, such as `{"guess 7": lambda row: ["7"]}`, for `ablate check` to try.

        `rows` are the training rows. A shortcut uses only what a policy could know without solving the row.
        """
        return {"say nothing": lambda row: [""]}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Return the episode of a stored trace, or of a row with a `completion`, for `ablate score`."""
        if "turns" not in trace:  # its own columns come first: its id may be no more than a line number
            with suppress(UserError, KeyError):
                return _completed(self, trace, self.check_row(trace))
            return _completed(self, trace, find_row(trace, "id", rows) if rows else self.check_row(trace))
        stored, row = validate(StoredTrace, trace), find_row(trace, "id", rows)
        prompt = self.prompt(row)
        if trace.get("prompt", prompt) != prompt:
            raise UserError(
                f"the row {row['id']} has a different prompt from the one in this trace; check task.eval_data"
            )
        return Episode(row, prompt, turns=stored.turns, ending=stored.ending)

    # --- Optional: the warm start ---

    words: Sequence[str] = ()  # text that the tokenizer of a model from scratch keeps as single tokens
    new_tokens: Sequence[str] = ()  # tokens that the warm start adds to a pretrained model, too

    def demonstrations(
        self, rows: Sequence[Row], mistakes: float, rng: random.Random
    ) -> Iterable[tuple[Row, list[str]]]:
        """Return rows with the turns that the warm start imitates. The share `mistakes` should be wrong."""
        return ()

    # --- Optional: what an evaluation stores for the report ---

    def trace(self, episode: Episode) -> dict[str, Any]:
        """Return keys to add to a scored episode's trace, besides those that every trace has."""
        return {}

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """Return further tables, as lists of rows by title, when an evaluation ends."""
        return {}

    def charts(self, traces: Iterator[dict[str, Any]], rows: Sequence[Row]) -> dict[str, Chart]:
        """Return plots, as a `Chart` for each file name, when an evaluation of `rows` ends."""
        return {}

    def references(self, rows: Sequence[Row]) -> dict[str, Scores]:
        """Return what methods without a model score on `rows`, when an evaluation of them ends.

        Each becomes a row of the table, as in `{"majority": {"accuracy": 0.44}}`. If one learns from
        `self.rows(self.config.data, "train")`, declare `data` in `Config` without `Role.TRAIN_ONLY`.
        Evaluations then fetch that file, and follow its content.
        """
        return {}

    def documents(self, traces: Iterator[dict[str, Any]]) -> dict[str, Any]:
        """Return JSON files by name, such as a submission, to store when an evaluation ends."""
        return {}

    def eval_settings(self) -> dict[str, Any]:
        """Return settings to record when an evaluation ends. The report warns if arms differ in them."""
        return {}

    # --- To call, and not to override ---

    @final
    def rows(self, source: str | None, split: str) -> list[Row]:
        """Return all of `iter_rows` as a list."""
        return list(self.iter_rows(source, split))

    def replay(self, row: Row, texts: Iterable[str]) -> Episode:
        """Play `texts` as the model's turns, and return the episode. It tests a task without a model.

        As in `task.score(task.replay({"number": 7}, ["3", "7"]))`.
        """
        episode = self.begin(row)
        for text in texts:
            if episode.ending is None:
                self.advance([episode], [text])
        return episode

    def begin(self, row: Row, sample: int = 0) -> Episode:
        """Return a new episode of `row`, before its first turn."""
        return Episode(row, self.prompt(row), sample, state=self.start(row), tools=self.tools)

    def advance(self, episodes: Sequence[Episode], texts: Sequence[str]) -> None:
        """Give each episode its next turn and the environment's reply."""
        for episode, text in zip(episodes, texts, strict=True):
            episode.turns.append(Turn(text))
        for episode, reply in zip(episodes, self.step_batch(episodes), strict=True):
            episode.turns[-1].observation = reply.observation
            episode.ending = reply.ending
            if reply.ending is None and len(episode.turns) >= self.max_turns(episode.row):
                episode.ending = OUT_OF_TURNS

    _last_metrics: Mapping[str, Direction | None] = {}  # these follow the components, and so do not lead
    _unseen_prompt_tokens = 0  # what `begin` may add to `prompt`

    @cached_property
    def _runner(self) -> asyncio.Runner:
        """One loop for all of the user's code, since an async client stays bound to the first that it met."""
        return asyncio.Runner()

    @property
    def _steps_one_by_one(self) -> bool:
        """Whether replying to a few episodes at a time gives the same, as quickly, as replying to all."""
        return type(self).step_batch is Task.step_batch

    @property
    def _has_one_turn(self) -> bool:
        return self._steps_one_by_one and type(self).step is Task.step

    def _restore(self, episode: Episode) -> None:
        """Give an episode that was read from a file the state that its scores need."""

    @cached_property
    def _readings(self) -> dict[tuple[Path, str], Reading]:
        """What the reader has noticed, by file and by the split that it was read for."""
        return {}

    def _check_settings(self) -> tuple[Any, ...] | None:
        """Return all that decides a built-in task's `columns`, `check_row`, and whether `prompt` refuses."""
        return None

    @classmethod
    def _dev_split(cls, config: Any) -> str | None:
        """Return the `task.held_out` with which a built-in task generates development rows, if any."""
        return None

    def _scoring_traits(self, rows: Sequence[Row], stages: list[Stage]) -> list[Trait]:
        """Return the rules of a built-in task's scoring that only some data meets, for these stages."""
        return []


def read_file(task: Task, path: Path, split: str, also: Sequence[str] = ()) -> Iterator[tuple[str, Row]]:
    """Yield the place and the row for each row of a file. `also` are columns besides the task's own."""
    reading = task._readings[path, split] = Reading()
    expected, types = ("id", *also, *task.columns), task.config.column_types
    key = (expected if has_header(path) else (), types)
    return shared_rows(path, key, read_data(path, expected, types, reading), reading)


def _checked_rows(task: Task, source: str, rows: Iterator[tuple[str, Row]]) -> Iterator[Row]:
    checked = None
    for number, (place, row) in enumerate(rows):
        try:
            checked = task.check_row(as_task_row(row, number))
            task.prompt(checked)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        except KeyError as error:
            raise UserError(f"{place}: no column {error}; the row has {', '.join(row)}") from None
        yield checked
    if checked is None:
        raise UserError(f"{source} has no rows")


def _completed(task: Task, trace: Row, row: Row) -> Episode:
    completion = trace[column(trace, "completion")]
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    if completion is None or isinstance(completion, list | dict):
        raise UserError("completion must be text, or chat messages")
    return Episode(row, task.prompt(row), turns=[Turn(str(completion))])
