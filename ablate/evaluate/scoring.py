"""Scores predictions or traces that were made elsewhere."""

from itertools import islice
from pathlib import Path
from typing import Any

from ablate.evaluate.traces import make_trace, means, question_scores
from ablate.rewards.weights import total_reward
from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError
from ablate.spec.reader import Row, read_rows
from ablate.tasks.base import Task, as_task_row
from ablate.tasks.episode import Episode
from ablate.tasks.scorer import Scorer, column_names

BATCH = 256


def score_file(path: Path, scorer: Scorer, config: Config) -> dict[str, Any]:
    """`n`, and the mean of every metric, every component and the reward that `config` defines."""
    rows = _rows_by_id(scorer.task)
    given = read_rows(path, ("id", "completion", *scorer.task.columns))
    episodes = (_episode(scorer.task, n, place, trace, rows) for n, (place, trace) in enumerate(given))

    def traces() -> Any:
        while batch := list(islice(episodes, BATCH)):
            for component in scorer.added:
                component.require_columns(column_names([episode.row for episode in batch]), str(path))
            for episode, scores in zip(batch, scorer.score(batch), strict=True):
                reward = total_reward(scores, config.reward.weights, config.reward)
                yield make_trace(scorer, episode, {"reward": reward} | scores)

    try:
        scores = question_scores(traces(), scorer.directions | {"reward": None}, samples=1)
    except ComponentError as error:
        raise UserError(f"{path}: {error}") from error
    if not scores.ids:
        raise UserError(f"{path} has no rows")
    return {"n": len(scores.ids), "metrics": means(scores)}


def _rows_by_id(task: Task) -> dict[str, Row]:
    """The given rows, or else the task's own held-out ones. Evaluation rows win where ids clash."""
    sources = [source for source in (task.config.data, task.config.eval_data) if source]
    rows = [row for source in sources for row in task.rows(source, "test")]
    if not sources and task.generate_rows("test") is not None:
        rows = task.rows(None, "test")
    return {str(row["id"]): row for row in rows}


def _episode(task: Task, number: int, place: str, trace: Row, rows: dict[str, Row]) -> Episode:
    try:
        return task.episode_from(as_task_row(trace, number), rows)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
