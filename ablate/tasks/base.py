"""What a task is: data, the protocol of an episode, named reward components, and metrics."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, final

from ablate.rewards.weights import Scores
from ablate.spec.config import TaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Direction, Notice, Stage, Trait
from ablate.spec.reader import Reading, Row, read_data
from ablate.spec.reader.cells import as_id, is_missing, plain_name, with_plain_names
from ablate.spec.schema import validate
from ablate.store.cells import Chart
from ablate.store.root import Store
from ablate.tasks import data
from ablate.tasks.episode import OUT_OF_TURNS, Choices, Episode, Prompt, Reply, RowNumber, StoredTrace, Turn

Shortcut = Callable[[Row], Sequence[str] | None]  # the turns to play on a row; None where it does not apply


class Task:
    """Subclass it, and name the class as `_target_` in a YAML file under `conf/task/`.

    class Guess(Task):
        components = ("found",)

        def prompt(self, row):
            return [{"role": "user", "content": "Guess my number."}]

        def step(self, episode):
            if episode.text.strip() == episode.row["number"]:
                return Reply(ending="found")
            return Reply(observation="No. Try again.")

        def score(self, episode):
            return {"found": float(episode.ending == "found")}
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    version: ClassVar[int] = 1  # a built-in task raises it when its data or scoring change

    columns: Sequence[str] = ("prompt",)  # some that its files have, which tell a CSV's header from a title
    components: Sequence[str] = ()  # the scores that rewards weigh
    metrics: Mapping[str, Direction | None] = {}  # further scores, with the better direction; the first leads
    success: str | None = None  # the score that is 1 for a solved episode, if the table's metric is not it
    has_cap = False  # whether `score` also gives `cap`, the most that `reward.caps` lets an episode earn
    stop: Sequence[str] = ()  # strings that end a turn, besides the model's own end token
    observation_role: str | None = "user"  # None continues the model's text instead of adding a message
    ends_when_cut = True  # whether a turn that reaches `max_turn_length` ends the episode
    tools: Sequence[dict[str, Any]] = ()  # JSON schemas for the chat template; see also `ToolsOrText`
    words: Sequence[str] = ()  # text that the tokenizer of a model from scratch keeps as single tokens
    new_tokens: Sequence[str] = ()  # tokens that the warm start adds to a pretrained model, too
    choices: Choices | None = None  # the only completions allowed, if beam search is to rank them

    def __init__(self, config: Any) -> None:
        self.config = config

    # Data

    def generate_rows(self, split: str) -> list[Row] | None:
        """The task's own `train` or `test` rows, for when no file is given."""
        return None

    def check_row(self, row: Row) -> Row:
        """Return a row of a file in the form that the task reads, or raise `UserError`."""
        return row

    def check_split(self, rows: Sequence[Row], source: str | None, split: str) -> None:
        """Raise `UserError` if these rows cannot be played for `train` or `test` under this config."""

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        """What is suspect about rows that can be used nonetheless."""
        return ()

    def sameness(self, row: Row) -> Any:
        """What a held-out row must share with a training row to have leaked, if its prompt is not enough."""
        return None

    def demonstrations(
        self, rows: Sequence[Row], mistakes: float, rng: random.Random
    ) -> Iterable[tuple[Row, list[str]]]:
        """Rows with the turns that a warm start should imitate, the share `mistakes` of them wrong."""
        return ()

    # Protocol

    def prepare(self, store: Store, split: str, report: Callable[[str], None]) -> None:
        """Open what `step` needs, such as an index, before a job plays `train` or `test` rows."""

    def prompt(self, row: Row) -> Prompt:
        """Text, or chat messages."""
        prompt: Prompt = row[column(row, "prompt")]
        return prompt

    def start(self, row: Row) -> Any:
        """Fresh state for one episode, kept as `episode.state`."""
        return None

    def max_turns(self, row: Row) -> int:
        return int(self.config.max_turns)

    def step(self, episode: Episode) -> Reply:
        """Answer the model's latest turn, `episode.text`."""
        return Reply(ending="done")

    def step_batch(self, episodes: Sequence[Episode]) -> list[Reply]:
        """Override this instead of `step` to serve a whole batch with one request."""
        return [self.step(episode) for episode in episodes]

    # Scoring

    def score(self, episode: Episode) -> Scores:
        """A value for each name in `components` and `metrics`; None where one does not apply."""
        return {}

    def score_group(self, episodes: Sequence[Episode]) -> list[Scores]:
        """Override this instead of `score` where a score depends on the other episodes of the same row."""
        return [self.score(episode) for episode in episodes]

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        """Ways to dodge the work, by name, for `ablate check` to score beside the policy's own attempts.

        `rows` are the training rows. A shortcut uses only what a policy could know without solving the row:

            return {"guess 7": lambda row: ["7"]}
        """
        return {"say nothing": lambda row: [""]}

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """Further tables for the report, as rows under a title, from one pass over an evaluation."""
        return {}

    def references(self, rows: Sequence[Row]) -> dict[str, Scores]:
        """Rows for the report's table: what methods that are no model score on the evaluated `rows`.

        As in `{"majority": {"accuracy": 0.44}}`, with any of the task's metrics. One that learns from
        `self.rows(self.config.data, "train")` needs `data` declared in its `Config` without
        `Role.TRAIN_ONLY`, so that evaluations fetch that file and follow its content.
        """
        return {}

    def charts(self, traces: Iterator[dict[str, Any]], rows: Sequence[Row]) -> dict[str, Chart]:
        """Plots for the report, as data under a file name, from one pass over an evaluation of `rows`."""
        return {}

    def eval_settings(self) -> dict[str, Any]:
        """Recorded with each evaluation besides the decoding. The report warns when arms differ in them."""
        return {}

    def documents(self, traces: Iterator[dict[str, Any]]) -> dict[str, Any]:
        """JSON files to put beside an evaluation's scores, by name, such as a submission."""
        return {}

    def trace(self, episode: Episode) -> dict[str, Any]:
        """Keys to store with an episode, besides those that every trace has."""
        return {}

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Rebuild an episode for scoring from a stored trace, or from a row with a `completion`."""
        if "turns" not in trace:  # its own columns come first: its id may be no more than a line number
            with suppress(UserError, KeyError):
                return self._predicted(trace, self.check_row(trace))
            return self._predicted(trace, find_row(trace, "id", rows) if rows else self.check_row(trace))
        stored, row = validate(StoredTrace, trace), find_row(trace, "id", rows)
        if trace.get("prompt", prompt := self.prompt(row)) != prompt:
            raise UserError(f"the row {row['id']} has another prompt than this trace; check task.eval_data")
        return Episode(row, prompt, turns=stored.turns, ending=stored.ending)

    def _predicted(self, trace: Row, row: Row) -> Episode:
        completion = trace[column(trace, "completion")]
        if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
            completion = completion[-1].get("content")
        if completion is None or isinstance(completion, list | dict):
            raise UserError("completion must be text, or chat messages")
        return Episode(row, self.prompt(row), turns=[Turn(str(completion))])

    def _scoring_traits(self, rows: Sequence[Row], stages: list[Stage]) -> list[Trait]:
        """Return the rules of a built-in task's scoring that only some data meets, for these stages."""
        return []

    # The rest is the same for every task.

    @cached_property
    def _readings(self) -> data.Readings:
        return {}

    @final
    def rows(self, source: str | None, split: str) -> list[Row]:
        return list(self.iter_rows(source, split))

    def iter_rows(self, source: str | None, split: str) -> Iterator[Row]:
        """The checked rows of a file, or the task's own. Each has an `id`."""
        if source is None:
            if (generated := self.generate_rows(split)) is None:
                key = "task.data" if split == "train" else "task.eval_data"
                raise UserError(f"this task has no {split} data of its own; set {key}=FILE")
            yield from ({"id": RowNumber(number), **row} for number, row in enumerate(generated))
            return
        checked = None
        for number, (place, row) in enumerate(read_file(self, Path(source), split)):
            try:
                checked = self.check_row(as_task_row(row, number))
                self.prompt(checked)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            except KeyError as error:
                raise UserError(f"{place}: no column {error}; the row has {', '.join(row)}") from None
            yield checked
        if checked is None:
            raise UserError(f"{source} has no rows")

    def begin(self, row: Row, sample: int = 0) -> Episode:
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

    def replay(self, row: Row, texts: Iterable[str]) -> Episode:
        """Play scripted turns, until they or the episode end."""
        episode = self.begin(row)
        for text in texts:
            if episode.ending is None:
                self.advance([episode], [text])
        return episode


def traits_of(task: Task, sources: Mapping[str, Sequence[Row]]) -> list[Trait]:
    """Return what decides this task's rows and scores beyond its config. `sources` holds each file's rows."""
    trained = sources.get(task.config.data or "", [])
    # Rows that are not held out are not evaluated, but one file may serve as both.
    only_trained = task.config.data if (Path(task.config.data or ""), "test") not in task._readings else None
    evaluated = [row for source, rows in sources.items() if source != only_trained for row in rows]
    return [
        *data.reading_traits(task._readings),
        *task._scoring_traits(trained, ["train"]),
        *task._scoring_traits(evaluated, ["evaluate"]),
    ]


def data_warnings(task: Task, sources: Mapping[str, Sequence[Row]]) -> list[Notice]:
    """Return what is suspect about the files that `task` has read, and about the prompts of `sources`."""
    config = task.config
    # An evaluation alone does not read the training data, which may be what has the column.
    if not config.data or any(path == Path(config.data) for path, _ in task._readings):
        data.require_typed_columns(config.column_types, task._readings)
    warnings = list(data.dropped_rows(task._readings))
    functions = any(not options.model for options in config.components.values())
    if config.rewards or functions or not type(task).__module__.startswith("ablate.tasks."):
        # A built-in task reads its own columns rightly; the user's code may take them for numbers.
        warnings += data.numbers_as_text(task._readings, getattr(config, "prompt_field", "prompt"))
    for source, rows in sources.items():
        warnings += data.suspect_prompts(source, rows, task.prompt)
    return list({warning.message: warning for warning in warnings}.values())


def read_file(task: Task, path: Path, split: str, also: Sequence[str] = ()) -> Iterator[tuple[str, Row]]:
    """Yield each row of a file after its place. `also` are columns to expect besides the task's own."""
    reading = task._readings[path, split] = Reading()
    return read_data(path, ("id", *also, *task.columns), task.config.column_types, reading)


def column(row: Row, name: str, key: str | None = None) -> str:
    """The row's column called `name`, in any letter case. `key` is the setting that asked for it."""
    if name in row:
        return name
    if found := next((known for known in row if plain_name(known) == plain_name(name)), None):
        return found
    as_written = {plain_name(known): known for known in reversed(row) if known != "id"}
    hint = suggest(name, (known for known in row if known in as_written.values()))
    raise UserError(f"no column {name}; set {key}: {hint}" if key else f"no column {name}; {hint}")


def as_task_row(row: Row, number: int) -> Row:
    """A file's row with `answer` beside `Answer`, None for NaN, and its number if it has no id."""
    row = with_plain_names({name: None if is_missing(value) else value for name, value in row.items()})
    if (own := row.get("id")) in (None, ""):
        return row | {"id": RowNumber(number)}
    return row if type(own) in (int, RowNumber) else row | {"id": as_id(own)}


def find_row(trace: Row, key: str, rows: Mapping[str, Row]) -> Row:
    name = str(trace[column(trace, key)])
    if name not in rows:
        raise UserError(f"no row has the id {name}; give the rows that were played as task.data=FILE")
    return rows[name]
