"""Scores predictions or traces that were made elsewhere."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ablate.evaluate.traces import make_trace, means, question_scores
from ablate.rewards.weights import gated, total_reward
from ablate.rollout.codec import Codec
from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError, errors_at
from ablate.spec.plan import Notice
from ablate.spec.reader import Row
from ablate.spec.reader.cells import unpacked
from ablate.tasks.base import Task, read_file
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.components.loading import PROGRESS
from ablate.tasks.components.trainer_state import Course, DeferredState
from ablate.tasks.data import as_task_row
from ablate.tasks.data_checks import data_warnings
from ablate.tasks.episode import Episode, turns_of
from ablate.tasks.scorer import Scorer

BATCH = 256


def score_file(
    path: Path, scorer: Scorer, config: Config, codec: Codec | None = None, known: Sequence[Notice] = ()
) -> dict[str, Any]:
    """Return `n`, any `warnings`, and the mean of every metric, every component and the reward of `config`.

    `codec` gives tokens to the completions that the file holds only as text. `known` are earlier warnings.
    """
    task, rows = scorer.task, _rows_by_id(scorer.task)
    notices = [*known, *scorer.left_out_notices()]
    columns = column_names(e.row for e in _episodes(task, path, rows, None)) if scorer.added else []
    for component in scorer.added if columns else ():
        if not component.weightless:
            component.require_columns(columns, str(path))
        elif lacking := component.lacking(columns):
            notices.append(component.unmeasured_notice(lacking, path.name))
    state = DeferredState(Course(config.train, None), 0)
    context = Context(state, columns, codec and codec.tokenizer)

    def traces() -> Iterator[dict[str, Any]]:
        episodes = _episodes(task, path, rows, codec)
        while batch := list(islice(episodes, BATCH)):
            for episode, scores in zip(batch, scorer.score(batch, context=context), strict=True):
                reward = total_reward(gated(scores, config.reward), config.reward.weights, config.reward)
                yield make_trace(scorer, episode, {"reward": reward} | scores)

    try:
        scores = question_scores(traces(), scorer.directions | {"reward": None}, samples=1)
    except ComponentError as error:
        raise UserError(f"{path}: {error}") from error
    if not scores.ids:
        raise UserError(f"{path} has no rows")
    read = sorted(state.fields_read & PROGRESS)
    if read:
        message = f"a component reads trainer_state.{read[0]}; these are the scores before the first step"
        notices.append(Notice(code="scored_at_step_0", message=message))
    warnings = [notice.model_dump() for notice in (*notices, *data_warnings(task, {}))]
    return {"n": len(scores.ids), "metrics": means(scores)} | ({"warnings": warnings} if warnings else {})


def episodes_in(path: Path, task: Task) -> Iterator[Episode]:
    """Yield the file's episodes, without their tokens."""
    yield from _episodes(task, path, _rows_by_id(task), None)


def _rows_by_id(task: Task) -> dict[str, list[Row]]:
    """Return the given rows, or else the task's own held-out ones. Evaluation rows win where ids clash."""
    sources: list[str | None] = [source for source in (task.config.data, task.config.eval_data) if source]
    if not sources and task.generate_rows("test") is not None:
        sources = [None]
    found: dict[str, list[Row]] = {}
    for source in sources:
        own = defaultdict(list)
        for row in task.rows(source, "test"):
            own[str(row["id"])].append(row)
        found |= own
    return found


class _Join(Mapping[str, Row]):
    """The rows by id, for one trace after another.

    Of several rows with one id, a trace gets the one that has its prompt, or else the next in order.
    """

    def __init__(self, task: Task, rows: dict[str, list[Row]]) -> None:
        self._task, self._rows = task, rows
        self._taken: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
        self._trace: Row = {}
        self._chosen: dict[str, Row] = {}

    def move_to(self, trace: Row) -> None:
        self._trace, self._chosen = trace, {}

    def __getitem__(self, name: str) -> Row:
        if name not in self._chosen:
            rows = self._rows[name]
            places = self._candidates(rows)
            key = (name, str(self._trace.get("sample")), places)
            self._chosen[name] = rows[places[self._taken[key] % len(places)]]
            if len(places) > 1:
                self._taken[key] += 1
        return self._chosen[name]

    def _candidates(self, rows: list[Row]) -> tuple[int, ...]:
        trace, places = self._trace, list(range(len(rows)))
        if len(rows) > 1:
            shown = [row | {"prompt": self._task.prompt(row)} for row in rows]
            for name in trace:
                places = [n for n in places if shown[n].get(name) == trace[name]] or places
        return (places[0],) if all(rows[n] == rows[places[0]] for n in places) else tuple(places)

    def require_all_paired(self, path: Path) -> None:
        for (name, _, places), count in self._taken.items():
            if count != len(places):
                raise UserError(
                    f"{path}: the id {name} has {len(places)} rows in the data and {count} here, so they "
                    "cannot be paired in order; add each row's prompt, or make the ids unique"
                )

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def _episodes(task: Task, path: Path, rows: dict[str, list[Row]], codec: Codec | None) -> Iterator[Episode]:
    join = _Join(task, rows)
    for number, (place, given) in enumerate(read_file(task, path, "test", also=["completion"])):
        with errors_at(place):
            trace = as_task_row(given, number)
            join.move_to(trace)
            episode = _episode(task, trace, join)
            task._restore(episode)
            _add_tokens(episode, trace, task, codec)
        yield episode
    join.require_all_paired(path)


def _episode(task: Task, trace: Row, rows: Mapping[str, Row]) -> Episode:
    """Rebuild the episode. A completion that is a list of messages keeps all of them."""
    messages = unpacked(trace.get("completion"))
    is_chat = isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)
    turns = turns_of(messages) if is_chat and "turns" not in trace else []
    if not turns:
        return task.episode_from(trace, rows)
    episode = task.episode_from(trace | {"completion": turns[-1].text}, rows)
    if not isinstance(episode.prompt, str):
        episode.turns, episode.messages = turns, messages
    elif isinstance(trace["completion"], str):  # after a text prompt, text that looks like messages is text
        return task.episode_from(trace, rows)
    return episode


def _add_tokens(episode: Episode, trace: Row, task: Task, codec: Codec | None) -> None:
    ids = unpacked(trace.get("completion_ids"))
    if ids is not None:
        if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
            raise UserError("completion_ids must be a list of whole numbers")
        episode.completion_ids = ids
        if len(episode.turns) == 1:  # else nothing says which of them are the environment's
            episode.model_mask = [1] * len(ids)
    elif codec and episode.turns:
        codec.add_tokens(episode, task.observation_role, task.stop)
        metrics = trace.get("metrics")
        was_cut = isinstance(metrics, dict) and metrics.get("truncated")
        if was_cut and episode.completion_ids[-1] == codec.closing_id(episode.prompt):
            del episode.completion_ids[-1], episode.model_mask[-1]
