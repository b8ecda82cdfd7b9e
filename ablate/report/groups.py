"""Splits a table by a column of the evaluation's rows, such as `difficulty`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ablate.report.contrasts import Test
from ablate.report.results import TRACE_FAULTS, grouped
from ablate.report.table import START_POLICY, Row, Scores, Table
from ablate.report.units import as_text, listed
from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.scores.metrics import Metric
from ablate.spec.errors import UserError, suggest
from ablate.spec.reader.cells import plain_name, with_plain_names
from ablate.stats import significance
from ablate.stats.effects import Difference, difference, exact_mean, question_gaps, question_terms
from ablate.stats.sequential import LEVELS
from ablate.stats.significance import Verdict

FEWEST_QUESTIONS = 20  # for an interval; with fewer, a few answers that happen to agree hide the noise
MOST_GROUPS = 30
FEW_QUESTIONS = "few questions"
_LEVELS_IN_ORDER = ["easy", "medium", "hard"]

Question = tuple[str, str]  # its benchmark and its id
Values = NDArray[np.float64]


@dataclass
class Group:
    """The arms' results on the questions that have one value in the column."""

    value: str | None  # None for the questions without one
    questions: int
    scores: dict[str, dict[str, Scores]] = field(default_factory=dict)  # by arm, then by metric
    start: dict[str, float] = field(default_factory=dict)
    tests: dict[str, Test] = field(default_factory=dict)  # by arm, against the baseline


@dataclass(frozen=True)
class Split:
    column: str
    groups: list[Group]
    comparisons: int  # that the tests are corrected for


def split_by(table: Table, column: str, metrics: Sequence[Metric]) -> Split:
    """Score each arm on each group of questions, and test all arms in all groups as one family.

    The questions are those of the main metric's benchmarks, pooled.
    """
    _require_same_questions(table, column, metrics)
    values = _Column(table, column).values()
    members = grouped(((value,), question) for question, value in values.items())
    if len(members) > MOST_GROUPS:
        raise UserError(
            f"--by {column}: it has {len(members):,} different values, and a table takes {MOST_GROUPS}; "
            "choose a column with a few values, such as a difficulty"
        )
    answers = _Answers(table, list(values))
    for metric in metrics:
        if not any(answers.by_seed(row.by_seed, metric) for row in table.scored_rows):
            raise UserError(f"--by {column}: {metric.name} has no score for each question; leave it out")

    groups, differences = [], []
    for value in _in_order([value for (value,) in members]):
        chosen = np.array([own == value for own in values.values()])
        group = Group(value, int(chosen.sum()))
        groups.append(group)
        for metric in metrics:
            _add_scores(group, table, answers, metric, chosen)
        for row in table.rows:
            if row.vs_baseline and not table.obstacle(row, table.baseline):
                found = _difference(table, row, answers, chosen)
                if found:
                    differences.append((group, row, *found))
    return Split(column, groups, _add_tests(table, differences))


def _require_same_questions(table: Table, column: str, metrics: Sequence[Metric]) -> None:
    for notice in table.warnings:
        if notice.code == "different_questions":
            raise UserError(f"--by {column} needs the same questions in every run. {notice.message}")
    for metric in metrics:
        if metric.datasets != table.metric.datasets:
            raise UserError(
                f"--by {column} splits the questions of {table.metric.name}, and {metric.name} has others; "
                f"give it a table of its own with --metric {metric.name}"
            )


class _Column:
    """Reads one column from the traces. A question whose traces lack it in one run has it from another."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name, self._plain_name = table, name, plain_name(name)
        self._found: dict[Question, str] = {}
        self._columns: dict[str, None] = {}  # all that the traces have
        self._damaged: list[str] = []

    def values(self) -> dict[Question, str | None]:
        """Return the value of each question that the compared runs have a score for."""
        table = self._table
        questions: dict[Question, None] = {}
        for checkpoint in (checkpoint for row in table.rows for checkpoint in row.checkpoints):
            for evaluation in table.metric.evaluations(checkpoint):
                sheet = table.questions.sheets.of(evaluation)
                if sheet:
                    questions |= dict.fromkeys((evaluation.cell.dataset, own) for own in sheet.ids)
                    self._read(evaluation)
        if not questions.keys() & self._found.keys():
            raise UserError(f"--by {self._name}: {self._why_not()}")
        return {question: self._found.get(question) for question in questions}

    def _read(self, evaluation: Evaluation) -> None:
        folder = evaluation.folder
        if not folder.traces_file.exists():  # an export may have left them out
            return
        try:
            rows = [(str(trace["id"]), trace.get("columns")) for trace in folder.traces()]
        except (*TRACE_FAULTS, KeyError, UserError):
            self._damaged.append(str(folder.traces_file))
            return
        for question, columns in rows:
            if not isinstance(columns, dict):
                continue
            self._columns |= dict.fromkeys(columns)
            cell = (
                columns[self._name]
                if self._name in columns
                else with_plain_names(columns).get(self._plain_name)
            )
            if cell in (None, ""):
                continue
            value = as_text(cell)
            earlier = self._found.setdefault((evaluation.cell.dataset, question), value)
            if earlier != value:
                raise UserError(
                    f"--by {self._name}: question {question} of {evaluation.cell.dataset} has two values, "
                    f"{earlier[:40]} and {value[:40]}; choose a column that is the same in every run"
                )

    def _why_not(self) -> str:
        if self._plain_name in map(plain_name, self._columns):
            return "this column is empty in every row; choose another"
        if self._columns:
            return f"the evaluation data has no such column; {suggest(self._name, self._columns)}"
        if self._damaged:
            return f"cannot read {listed(self._damaged, most=1)}; restore the traces from a copy"
        return (
            "this study's traces keep no columns of the rows. They were imported, left out of an export, "
            "or made by an earlier version; or the rows have no other columns"
        )


class _Answers:
    """Each checkpoint's scores as one array over all questions. NaN stands where a metric does not apply."""

    def __init__(self, table: Table, questions: list[Question]) -> None:
        self._sheets = table.questions.sheets
        self._places = {question: place for place, question in enumerate(questions)}
        self._known: dict[tuple[int, str], Values | None] = {}

    def by_seed(self, checkpoints: dict[int, Checkpoint], metric: Metric) -> dict[int, Values]:
        found = {seed: self._of(checkpoint, metric) for seed, checkpoint in checkpoints.items()}
        return {seed: values for seed, values in found.items() if values is not None}

    def _of(self, checkpoint: Checkpoint, metric: Metric) -> Values | None:
        key = (id(checkpoint), metric.name)
        if key not in self._known:
            self._known[key] = self._read(checkpoint, metric)
        return self._known[key]

    def _read(self, checkpoint: Checkpoint, metric: Metric) -> Values | None:
        """Return the scores, or None unless the checkpoint has answered just the table's questions."""
        values, count = np.full(len(self._places), np.nan), 0
        for dataset in metric.datasets:
            sheets = [self._sheets.of(evaluation) for evaluation in checkpoint.evaluations.get(dataset, [])]
            repeats = [sheet for sheet in sheets if sheet and metric.base in sheet.columns]
            if len(repeats) != len(sheets) or len({id(sheet.ids) for sheet in repeats}) != 1:
                return None
            places = [self._places.get((dataset, question), -1) for question in repeats[0].ids]
            if -1 in places:
                return None
            values[places] = np.mean([sheet.columns[metric.base] for sheet in repeats], axis=0)
            count += len(places)
        return values if count == len(values) else None


def _in_order(values: list[str | None]) -> list[str | None]:
    """Sort numbers by size, `easy` before `hard`, and other text by the alphabet. None comes last."""

    def rank(value: str) -> tuple[float, str]:
        if value.lower() in _LEVELS_IN_ORDER:
            return _LEVELS_IN_ORDER.index(value.lower()), value
        try:
            number = float(value)
        except ValueError:
            return math.inf, value
        return (number if math.isfinite(number) else math.inf), value

    named = sorted((value for value in values if value is not None), key=rank)
    return [*named, None] if None in values else [*named]


def _means(by_seed: dict[int, Values], chosen: NDArray[np.bool_]) -> dict[int, float]:
    known = {seed: values[chosen & np.isfinite(values)] for seed, values in by_seed.items()}
    return {seed: float(values.mean()) for seed, values in known.items() if values.size}


def _add_scores(
    group: Group, table: Table, answers: _Answers, metric: Metric, chosen: NDArray[np.bool_]
) -> None:
    for row in table.rows:
        means = _means(answers.by_seed(row.by_seed, metric), chosen)
        if means:
            group.scores.setdefault(row.name, {})[metric.name] = Scores(means)
    starts = {results.run.seed: results.start for results in table.baseline.runs if results.start}
    means = _means(answers.by_seed(starts, metric), chosen)
    if means and START_POLICY in table.yardsticks:
        group.start[metric.name] = exact_mean(list(means.values()))


def _difference(
    table: Table, row: Row, answers: _Answers, chosen: NDArray[np.bool_]
) -> tuple[Difference, int] | None:
    """Return an arm's difference from the baseline on some questions, and how many questions it pairs."""
    sides = [
        answers.by_seed({results.run.seed: checkpoint for results, checkpoint in side.items()}, table.metric)
        for side in table.compared(row)
    ]
    ours, theirs = (list(_means(side, chosen).values()) for side in sides)
    if not (ours and theirs):
        return None
    high, low = ([values[chosen] for values in side.values()] for side in sides)
    gaps = question_gaps([high], [low])
    return difference([ours], [theirs], question_terms([gaps])), len(gaps)


def _add_tests(table: Table, differences: list[tuple[Group, Row, Difference, int]]) -> int:
    """Give each group its tests, and return how many comparisons they are corrected for."""
    testable = []
    for group, row, found, questions in differences:
        cause = _why_untested(row, found, questions)
        if cause:
            group.tests[row.name] = Test(found, no_verdict=cause)
        else:
            testable.append((group, row, found))

    looks = [row.vs_baseline.look if row.vs_baseline else None for _, row, _ in testable]
    estimates = [found.estimate() for *_, found in testable]
    corrected = significance.holm([1.0 if look else e.p for look, e in zip(looks, estimates, strict=True)])
    for (group, row, found), look, estimate, p_holm in zip(
        testable, looks, estimates, corrected, strict=True
    ):
        improvement = table.metric.sign * found.delta
        if look:
            # The results chose the number of seeds. Only a look's own level holds wherever a study stops.
            low, high = found.interval(LEVELS[look] / len(testable))
            direction: Verdict = "better" if improvement > 0 else "worse"
            test = Test(
                found, (low, high), verdict=direction if low * high > 0 else "inconclusive", look=look
            )
        else:
            test = Test(found, estimate.ci, estimate.p, p_holm, significance.verdict(improvement, p_holm))
        group.tests[row.name] = test
    return len(testable)


def _why_untested(row: Row, found: Difference, questions: int) -> str | None:
    """Return why a group gets no interval. What has no verdict on all questions has none on a part."""
    assert row.vs_baseline
    if row.vs_baseline.no_verdict:
        return row.vs_baseline.no_verdict
    if not found.seeds:
        return "one seed"
    if questions < FEWEST_QUESTIONS:
        return FEW_QUESTIONS
    return None if found.seeds.variance or found.questions.variance else "zero variance"
