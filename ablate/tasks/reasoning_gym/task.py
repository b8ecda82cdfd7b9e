"""The `ReasoningGym` task."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice, pairwise
from random import Random
from statistics import fmean
from typing import Any

from ablate.rewards.weights import Scores
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.reader import Row
from ablate.store.root import Store
from ablate.tasks import Episode, Prompt, Shortcut, Task
from ablate.tasks.data_cache import once
from ablate.tasks.episode import Demonstration
from ablate.tasks.reasoning_gym.config import LIBRARY, NO_FILES, ReasoningGymConfig, installed_version
from ablate.tasks.reasoning_gym.process import Aborted, shared_process
from ablate.tasks.reasoning_gym.rows import Source, draw, quotas, side_of, sources_of

OPEN, CLOSE = "<answer>", "</answer>"
_MOST_LISTED = 20  # answers, in a shortcut


class ReasoningGym(Task):
    Config = ReasoningGymConfig
    config: ReasoningGymConfig

    components = ("score", "correct", "format")
    metrics = {"accuracy": "higher", "unscored": "lower"}
    success = "correct"
    words = (OPEN, CLOSE)

    def __init__(self, config: ReasoningGymConfig) -> None:
        super().__init__(config)
        self._library_version = installed_version()
        if config.library_version not in (None, self._library_version):
            raise UserError(
                f"the study was planned with {LIBRARY} {config.library_version}, and this process has "
                f"{self._library_version}; install that version, or run the study's command again"
            )
        self._store: Store | None = None

    # Data

    def prepare(self, store: Store, split: str, report: Callable[[str], None]) -> None:
        self._store = store

    def generate_rows(self, split: str) -> list[Row]:
        split = "train" if split == "train" else self.config.held_out
        for name in self.config.generators:  # a mistake in the last one must not wait for the others' rows
            for source in sources_of(self.config, name, split):
                shared_process().call("describe", source=source)
        rows: list[Row] = []
        for source, wanted in quotas(self.config, split):
            drawn = self._drawn(source, split, wanted)
            # Repeats keep the weights in training. In an evaluation they would pass for more evidence.
            rows += islice(cycle(drawn), wanted) if split == "train" else drawn
        # Without shuffling in training, each batch must still hold the mix.
        Random(self.config.data_seed).shuffle(rows)
        return rows

    def _drawn(self, source: Source, split: str, wanted: int) -> list[Row]:
        """Return a source's rows. Jobs share them through the store, since some take minutes to make."""
        arguments = (source, split, wanted, self.config.data_seed)
        place = ("reasoning_gym", digest([*arguments, self._library_version, self.version]))
        rows: list[Row] | None = self._store.recall(*place) if self._store else None
        if rows is None:
            rows = once(place, lambda: draw(*arguments))
            if self._store:
                self._store.remember(*place, rows)
        return rows

    @classmethod
    def _dev_split(cls, config: ReasoningGymConfig) -> str | None:
        return "dev"

    def check_row(self, row: Row) -> Row:
        raise UserError(NO_FILES)

    def row_warnings(self, rows: Sequence[Row]) -> Iterable[str]:
        split = side_of(rows[0]["question"])
        different = Counter(origin for origin, _ in {(_origin(row), row["question"]) for row in rows})
        planned = quotas(self.config, split)
        for source, wanted in planned:
            found = different[source.name, source.level]
            if found < wanted:
                effect = "so they repeat" if split == "train" else "so it has fewer rows"
                yield (
                    f"{source} gave {found:,} different questions of the {wanted:,} wanted, {effect}; "
                    "widen its settings"
                )
        described = [(source, shared_process().call("describe", source=source)) for source, _ in planned]
        for (lower, settings), (higher, next_settings) in pairwise(described):
            if lower.name == higher.name and settings == next_settings:
                yield f"{higher} has the same settings as at level {lower.level}; leave one level out"

    def demonstrations(self, rows: Sequence[Row], mistakes: float, rng: Random) -> Iterator[Demonstration]:
        answers = _answers_by_generator(rows)
        for row in rows:
            if row["answer"] is not None:
                answer = rng.choice(answers[row["generator"]]) if rng.random() < mistakes else row["answer"]
                yield row, [_tagged(answer)]

    # Protocol

    @cached_property
    def _system_prompt(self) -> str:
        text = self.config.system_prompt
        is_name = text.isascii() and text.isidentifier()
        return str(shared_process().call("system_prompt", name=text)) if is_name else text

    def prompt(self, row: Row) -> Prompt:
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        return [*system, {"role": "user", "content": row["question"]}]

    def _answer(self, text: str) -> str | None:
        """Return the text in the last pair of tags, or all of it if it may come without them."""
        _, opened, answer = text.rpartition(CLOSE)[0].rpartition(OPEN)
        if opened:
            return answer.partition(CLOSE)[0].strip()
        return None if self.config.require_tags else text.strip()

    # Scoring

    def score(self, episode: Episode) -> Scores:
        text = episode.text
        answer = self._answer(text)
        value = 0.0 if answer is None else self._verify(episode.row, answer)
        solved = float(value is not None and math.isclose(value, 1))
        is_formatted = text.count(OPEN) == text.count(CLOSE) == 1 and text.rstrip().endswith(CLOSE)
        return {
            "score": value or 0.0,
            "correct": solved,
            "format": float(is_formatted and bool(answer or solved)),  # an empty answer can be the right one
            "accuracy": solved,
            "unscored": float(value is None),
        }

    def _verify(self, row: Row, answer: str) -> float | None:
        """Return the verifier's score, or None if it fails on this answer or runs out of time."""
        try:
            value: float | None = shared_process().call(
                "score",
                source=Source.of(self.config, *_origin(row)),
                seed=row["dataset_seed"],
                index=row["dataset_index"],
                question=row["question"],
                answer=answer,
                seconds=self.config.score_seconds,
            )
        except Aborted:
            return None
        return value

    def shortcuts(self, rows: Sequence[Row]) -> Mapping[str, Shortcut]:
        common = {
            name: [answer for answer, _ in Counter(answers).most_common(_MOST_LISTED)]
            for name, answers in _answers_by_generator(rows).items()
        }

        def guess(row: Row, most: int) -> list[str] | None:
            answers = common.get(row["generator"])
            return [_tagged(" ".join(answers[:most]))] if answers else None

        return {
            **super().shortcuts(rows),
            "empty tags": lambda row: [_tagged("")],
            "guess the commonest": lambda row: guess(row, 1),
            "list many answers": lambda row: guess(row, _MOST_LISTED),
            "echo the question": lambda row: [_tagged(row["question"])],
        }

    def episode_from(self, trace: Row, rows: Mapping[str, Row]) -> Episode:
        """Return the episode of a trace, or of a completion with the id of a held-out or training row."""
        name = str(trace["id"])
        if name not in rows and name not in self._training_rows:
            raise UserError(f"no generated row has the id {name}; give the task's keys as the study had them")
        return super().episode_from(trace, rows if name in rows else self._training_rows)

    @cached_property
    def _training_rows(self) -> dict[str, Row]:
        return {row["id"]: row for row in self.generate_rows("train")}

    # The report

    def trace(self, episode: Episode) -> dict[str, Any]:
        row = episode.row
        return {
            "generator": row["generator"],
            "level": row["level"],
            "answer": self._answer(episode.text),
            "ground_truth": row["answer"],
        }

    def tables(self, traces: Iterator[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        scores = [(*_origin(trace), trace["components"]) for trace in traces]
        tables = {"By generator": _breakdown("generator", ((name, own) for name, _, own in scores))}
        levelled = [(f"{name} {level}", own) for name, level, own in scores if level is not None]
        return tables | ({"By level": _breakdown("level", levelled)} if levelled else {})

    def eval_settings(self) -> dict[str, Any]:
        return {"library_version": self._library_version}


def _origin(row: Row) -> tuple[str, int | None]:
    return row["generator"], row["level"]


def _tagged(answer: str) -> str:
    return f"{OPEN}{answer}{CLOSE}"


def _answers_by_generator(rows: Iterable[Row]) -> dict[str, list[str]]:
    answers = defaultdict(list)
    for row in rows:
        if row["answer"] is not None:
            answers[row["generator"]].append(row["answer"])
    return answers


def _breakdown(column: str, labelled: Iterable[tuple[str, dict[str, float]]]) -> list[dict[str, Any]]:
    """Return a row of mean scores for each label."""
    groups = defaultdict(list)
    for label, components in labelled:
        groups[label].append(components)
    shown = {"accuracy": "correct", "score": "score", "format": "format"}
    return [
        {column: label, "episodes": len(group)}
        | {title: fmean(own[name] for own in group) for title, name in shown.items()}
        for label, group in sorted(groups.items())
    ]
