"""Calls the user's components on made-up completions, so that a broken one shows before any job starts.

It is the last thing that the preflight's process does, after its answers are written and its journal is
closed. So a component that crashes, hangs or keeps state changes no id. One that tries to write a file, start
a process or reach a server is stopped there, and counts as not tried.
"""

import inspect
import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError
from ablate.spec.ids import digest
from ablate.spec.reader import Row
from ablate.spec.reader.cells import is_plain_number, plain_name
from ablate.spec.secrets import hidden
from ablate.tasks.base import Task
from ablate.tasks.components import verl
from ablate.tasks.components.arguments import Batch, Context, column_names
from ablate.tasks.components.calling import Caller, WrongKind
from ablate.tasks.components.loading import Component
from ablate.tasks.components.signatures import ENVIRONMENTS, EXTRA_ARGUMENTS, TRL_ARGUMENTS
from ablate.tasks.components.suspects import TimedOut
from ablate.tasks.components.trainer_state import Course, DeferredState
from ablate.tasks.episode import Episode, Turn
from ablate.tasks.prompts import ANSWER_FIELDS, Prompts
from ablate.tasks.scorer import Scorer

CALL_SECONDS = 2
SLOW_SECONDS = 0.5  # a component that takes this long and succeeds is not called again
ALL_SECONDS = 10  # no further component is tried after this
MOST_ROWS, MOST_BATCHES = 2, 5
LOOKED_AT, FEW_VALUES = 500, 6  # a column with so few values in so many rows may choose a branch of the code
MOST_NAMED = 3  # broken components in one error
_TEXTS = ("I think that the answer is 7.", "<think>It is 7.</think>\n<answer>\\boxed{7}</answer>", "")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events for what would outlast the trial, or cost money.
_EFFECTS = frozenset(
    (
        *("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"),
        *("socket.gethostbyname", "http.client.send", "sqlite3.connect", "subprocess.Popen", "os.system"),
        *("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.kill", "os.killpg", "os.remove"),
        *("os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate", "os.chmod"),
        *("os.utime", "shutil.rmtree"),
    )
)


class _Stopped(BaseException):
    """It is no `Exception`, which a reward might catch in order to try again."""


class Guard:
    """Stops each effect on the world outside this process, while it is `on`. It cannot be removed."""

    def __init__(self) -> None:
        self.on = self.has_stopped = False
        sys.addaudithook(self._hook)

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.on:
            return
        writes = event == "open" and arguments[2] & _WRITES and arguments[0] != os.devnull
        if writes or event in _EFFECTS:
            self.has_stopped = True
            raise _Stopped


@dataclass
class Trial:
    """One component, with all that is needed to call it as a job would."""

    config: Config
    task: Task
    component: Component
    batches: Sequence[Sequence[Row]]
    columns: Sequence[str]
    train_rows: int  # 0 where the component is called as in an evaluation

    @property
    def key(self) -> str:
        """The same for the trials of several arms that would make the same calls."""
        task = self.config.task.model_dump(mode="json", exclude={"components"})
        return digest([self.component.name, self.component.options.model_dump(mode="json"), task])

    def run(self, guard: Guard) -> str | None:
        """Return a warning if it fails on some completion. Raise `UserError` if it would fail on any."""
        for rows in self.batches:
            failures = self._failures(rows, guard)
            if failures is None:
                return None
            if failures:
                return self._warning(rows, failures)
        return None

    def _failures(self, rows: Sequence[Row], guard: Guard) -> dict[str, ComponentError] | None:
        """Return the error of each text that fails. None means that it must not be called again."""
        failures = {}
        options = self.component.options.model_copy(
            update={"timeout": CALL_SECONDS, "retries": 0, "cache": False}
        )
        component = replace(self.component, options=options, weightless=False)
        for text in self._texts(rows[0]):
            batch, guard.has_stopped = self._batch(rows, text), False
            began = time.monotonic()
            try:
                Caller(self.task._runner).call([component], batch)
            except ComponentError as error:
                failures[text] = error
            if guard.has_stopped or any(isinstance(e.__cause__, TimedOut) for e in failures.values()):
                return None
            if not failures and time.monotonic() - began > SLOW_SECONDS:
                return None
        return failures

    def _warning(self, rows: Sequence[Row], failures: dict[str, ComponentError]) -> str | None:
        """Return the warning about these failures, or raise `UserError` if no completion would avoid them."""
        text, first = next(iter(failures.items()))
        cause = hidden(str(first) if first.__cause__ else f"{first}{self._definition()}")
        cause += self._on_columns(rows[0], first.__cause__)
        way_out = f"task.components.{self.component.name}.trial=false skips this trial"
        if self.component.weightless:
            way_out = f"{self.component.off_switch} leaves it out"
        written = [text for text in self._texts(rows[0]) if text]  # an empty one often takes another path
        errors = [failures[text] for text in written if text in failures]
        # A later batch has rare rows, which training may never draw.
        counts = rows is self.batches[0] or isinstance(first.__cause__, NameError)
        if counts and len(errors) == len(written) and self._is_a_fault_of_the_code(errors):
            raise UserError(f"{cause}. It fails on every completion ({way_out})")
        launcher = self.config.launcher
        if launcher.services or launcher.setup:  # jobs have servers or variables that this process lacks
            return None
        return (
            f"on the made-up completion {hidden(text)!r:.60}, {cause}. If that happens in training, the run "
            f"fails ({way_out})"
        )

    def _is_a_fault_of_the_code(self, errors: Sequence[ComponentError]) -> bool:
        """Return whether errors on different completions show a mistake that no other one would avoid.

        Text that a reward cannot parse gives a `ValueError`, an `IndexError`, or an error about None.
        """
        if len(errors) < 2:
            return False
        if all(isinstance(error, WrongKind) for error in errors):
            return True
        cause = errors[0].__cause__
        is_slip = type(cause) in (NameError, TypeError, AttributeError) and "None" not in str(cause)
        return bool(is_slip or self._unknown_column(cause)) and len(set(map(str, errors))) == 1

    def _unknown_column(self, cause: BaseException | None) -> str | None:
        """Return the name that the component has asked its `**kwargs` for in vain, if that is the cause."""
        key = cause.args[0] if isinstance(cause, KeyError) and cause.args else None
        is_asked_for = isinstance(key, str) and key in self.component.signature.named
        given = (*self.columns, *TRL_ARGUMENTS, *EXTRA_ARGUMENTS, "id")
        return key if is_asked_for and key not in given else None

    def _on_columns(self, row: Row, cause: BaseException | None) -> str:
        """Return a hint, if a column's name or type may be the cause."""
        name = self._unknown_column(cause)
        if name:
            known = ", ".join(dict.fromkeys(map(plain_name, self.columns)))
            return f"; the data has no such column, but only {known}"
        if isinstance(cause, TypeError) and "'str'" in str(cause):
            for name in sorted(self.component.signature.named & row.keys()):
                if isinstance(row[name], str) and is_plain_number(row[name]):
                    return f"; the column {name} is text, unless you set task.column_types.{name}=number"
        return ""

    def _texts(self, row: Row) -> list[str]:
        """Return completions that the policy may well write."""
        if self.task.choices:
            return list(self.task.choices.texts[:3])
        answer = next((row[name] for name in ANSWER_FIELDS if name in row), verl.ground_truth(row))
        own = [str(answer)] if isinstance(answer, str | int | float) else []
        return list(dict.fromkeys([*own, *_TEXTS]))

    def _batch(self, rows: Sequence[Row], text: str) -> Batch:
        size = self.config.train.num_generations if self.train_rows else self.config.eval.samples
        episodes = []
        for row in rows:
            for sample in range(size):
                own = text if self.task.choices else text + " " * sample  # a real group has some spread
                ids = [*own.encode(errors="replace"), 0]  # any tokenizer has these numbers
                episode = Episode(row, self.task.prompt(row), sample, [Turn(own)], "done")
                episode.extend(ids, by_model=True)
                episodes.append(episode)
        state = DeferredState(Course(self.config.train, self.train_rows or None), 0)
        return Batch.of(episodes, Context(state, self.columns, training=bool(self.train_rows)))

    def _definition(self) -> str:
        """Return where the function begins, for an error that has no line of its own."""
        function = self.component.function
        function = inspect.unwrap(function.func if isinstance(function, partial) else function)
        code = getattr(function, "__code__", None)
        return f" ({Path(code.co_filename).name}:{code.co_firstlineno})" if code else ""


def trials_of(
    config: Config, scorer: Scorer, train_rows: Sequence[Row], eval_rows: Sequence[Row]
) -> Iterator[Trial]:
    """Yield a trial for each of the user's components that can be called without a model or a game."""
    for component in scorer.added:
        needs = component.signature.named
        needs_a_game = ENVIRONMENTS in needs or ("episodes" in needs and type(scorer.task) is not Prompts)
        # Planning has called verl's reward already, to learn its parts.
        if not component.options.trial or component.options.model or component.has_parts or needs_a_game:
            continue
        trains = bool(train_rows) and not component.options.eval_only
        rows = train_rows if trains else eval_rows
        columns = column_names(rows)
        if rows and not component.lacking(columns):
            batches = _batches(rows, min(MOST_ROWS, config.train.prompts_per_step), needs)
            yield Trial(config, scorer.task, component, batches, columns, len(rows) if trains else 0)


def _batches(rows: Sequence[Row], size: int, columns: Collection[str]) -> list[Sequence[Row]]:
    """Return the first rows, and then a batch for each further value of a column with few values."""
    rows, places = rows[:LOOKED_AT], set[int]()
    for name in columns:
        firsts: dict[str, int] = {}
        for place, row in enumerate(rows):
            firsts.setdefault(repr(row.get(name)), place)
        if len(firsts) <= FEW_VALUES:
            places.update(place for place in firsts.values() if place >= size)
    return [rows[:size], *(rows[place + 1 - size : place + 1] for place in sorted(places))][:MOST_BATCHES]


def run_trials(trials: dict[str, list[Trial]]) -> dict[str, list[str]]:
    """Return the warnings of the trials under each key, or raise `UserError`. Call it once in a process."""
    guard, deadline = Guard(), time.monotonic() + ALL_SECONDS
    found: dict[str, str | None] = {}
    broken: dict[str, str] = {}
    guard.on = True
    try:
        for trial in (trial for own in trials.values() for trial in own):
            name = trial.component.name
            if trial.key not in found and name not in broken and time.monotonic() < deadline:
                try:
                    found[trial.key] = trial.run(guard)
                except UserError as error:
                    broken[name] = str(error)
    finally:
        guard.on = False
    if broken:
        raise UserError(". Also, ".join(list(broken.values())[:MOST_NAMED]))
    return {key: [text for trial in own if (text := found.get(trial.key))] for key, own in trials.items()}
