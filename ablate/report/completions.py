"""Reads the stored completions of some runs, and picks those that a reader asks for."""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from ablate.report.results import TRACE_FAULTS, grouped, is_number
from ablate.report.units import as_text, listed
from ablate.rewards.weights import gated, total_reward, weights_at
from ablate.scheduling.scheduler import needed_runs
from ablate.scores.metrics import block_metrics, planned_metric, task_metric
from ablate.spec.config import CurriculumConfig, RewardConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Run
from ablate.spec.reader.cells import plain_name
from ablate.store.files import read_records, require_within
from ablate.store.study import Study

REWARD = "reward"
MOST_EXAMPLES = 6  # of a column's values, in a message
# Every other key of a trace is the task's own.
_COMMON_KEYS = ("id", "sample", "prompt", "turns", "ending", "components", "metrics", "columns")
_TRAINING_KEYS = ("step", "group", REWARD, "advantage")


@dataclass(frozen=True)
class Query:
    """Which completions are meant. Those that pass `pattern`, `row` and `where` are said to match."""

    training: bool = False
    step: int | None = None  # None is the last evaluated checkpoint, or all steps of training
    benchmark: str | None = None
    pattern: re.Pattern[str] | None = None  # sought in what the model wrote
    row: str | None = None  # its id
    where: Sequence[tuple[str, str]] = ()  # columns, each with its value
    order: Literal["best", "worst"] | None = None
    by: str | None = None  # the score that `order` goes by
    count: int = 3  # for each arm

    @property
    def filters(self) -> bool:
        return bool(self.pattern or self.where or self.row is not None)


@dataclass(frozen=True, eq=False)
class Source:
    """One file of traces: a checkpoint on a benchmark, or a step of training."""

    run: Run
    step: int
    benchmark: str | None  # None in training
    path: Path
    reward: RewardConfig | None  # with this step's weights; None for an import or a control


@dataclass(frozen=True, eq=False)
class Completion:
    source: Source
    place: int  # in its file
    trace: dict[str, Any]

    @cached_property
    def components(self) -> dict[str, float | None]:
        return _scores(self.trace.get("components"))

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        return _scores(self.trace.get("metrics"))

    @property
    def paid(self) -> dict[str, float | None]:
        """Its scores after the reward's gates."""
        scores = self.metrics | self.components
        return gated(scores, self.source.reward) if self.source.reward else scores

    @cached_property
    def totals(self) -> dict[str, float | None]:
        """Its reward and advantage in training. In an evaluation, what its arm would pay at full weights."""
        if self.source.benchmark is None:
            return _scores({name: self.trace.get(name) for name in (REWARD, "advantage")})
        config, paid = self.source.reward, self.paid
        weights = {name: weight for name, weight in config.weights.items() if weight} if config else {}
        if not (config and weights and weights.keys() <= paid.keys()):
            return {}
        return {REWARD: total_reward(paid, weights, config)}

    @property
    def scores(self) -> dict[str, float | None]:
        return self.metrics | self.components | self.totals

    @property
    def turns(self) -> list[dict[str, Any]]:
        turns = self.trace.get("turns")
        return [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []

    @property
    def columns(self) -> dict[str, Any]:
        columns = self.trace.get("columns")
        return columns if isinstance(columns, dict) else {}

    @property
    def extras(self) -> dict[str, Any]:
        """What its task has added to the trace."""
        common = {*_COMMON_KEYS, *(_TRAINING_KEYS if self.source.benchmark is None else ())}
        if not isinstance(self.trace.get("columns"), dict):
            common.remove("columns")
        return {key: value for key, value in self.trace.items() if key not in common}


@dataclass
class Picked:
    """The completions to show of one arm."""

    arm: str
    completions: list[Completion]
    by: str | None  # the score that ranked them
    read: int | None  # None if it took the first ones, and read no further
    matching: int | None


@dataclass
class Reader:
    """Streams the completions that a query means. It holds one at a time."""

    study: Study
    query: Query
    damaged: list[Path] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # what became of each run that `alike` found short
    _columns_seen: dict[str, None] = field(default_factory=dict)
    _scores_seen: dict[str, None] = field(default_factory=dict)
    _met: set[tuple[str, str]] = field(default_factory=set)
    _other_values: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)

    def sources(self, run: Run) -> list[Source]:
        """Return the run's files that the query means. The latest step of training comes first."""
        found, step = self._stored(run), self.query.step
        if step is None and not self.query.training:
            step = max((source.step for source in found), default=0)
            if not step and _last_step(run):  # the start policy says nothing of this run
                return []
        return [
            source
            for source in found
            if step in (None, source.step) and self.query.benchmark in (None, source.benchmark)
        ]

    def alike(self, runs: Sequence[Run]) -> list[Run]:
        """Return the runs whose completions may be counted together, and note the others in `unfinished`.

        A run that lacks its last checkpoint is left out, unless its arm has nothing else to show.
        """
        if self.query.training or self.query.step is not None:
            return list(runs)
        kept = []
        for own in grouped((arm_label(run), run) for run in runs).values():
            reached = {run.path: max((s.step for s in self.sources(run)), default=-1) for run in own}
            finished = [run for run in own if reached[run.path] >= _last_step(run)]
            kept += finished or own
            for run in (run for run in own if run not in finished):
                if finished:
                    self.unfinished.append(f"{run.label} is left out")
                elif reached[run.path] > 0:
                    self.unfinished.append(f"{run.label} is shown at step {reached[run.path]}")
        return kept

    def read(self, source: Source) -> Iterator[Completion]:
        require_within(source.path, self.study.results)
        try:
            for place, trace in enumerate(read_records(source.path)):
                completion = Completion(source, place, trace)
                self._columns_seen |= dict.fromkeys(completion.columns | completion.extras)
                self._scores_seen |= dict.fromkeys(completion.scores)
                yield completion
        except (*TRACE_FAULTS, AttributeError):
            if source.path not in self.damaged:
                self.damaged.append(source.path)

    def matches(self, completion: Completion) -> bool:
        query = self.query
        if query.row is not None and str(completion.trace.get("id")) != query.row:
            return False
        if query.where:
            own = {"ending": completion.trace.get("ending")} | completion.extras | completion.columns
            cells = {plain_name(name): value for name, value in own.items()}
            met = [self._meets(condition, cells.get(plain_name(condition[0]))) for condition in query.where]
            if not all(met):
                return False
        texts_written = (as_text(turn.get("text") or "") for turn in completion.turns)
        return query.pattern is None or any(map(query.pattern.search, texts_written))

    def unmet(self) -> Iterator[str]:
        """Yield a sentence for each condition of `where` that no completion has met."""
        for (name, text), values in self._other_values.items():
            if (name, text) not in self._met:
                yield f"no row has {name}={text}; {name} has values such as {', '.join(values)}"

    def _meets(self, condition: tuple[str, str], cell: Any) -> bool:
        if _is_written(cell, condition[1]):
            self._met.add(condition)
            return True
        others = self._other_values.setdefault(condition, {})
        if len(others) < MOST_EXAMPLES:
            others[as_text(cell)[:40]] = None
        return False

    def main_metric(self, run: Run) -> str:
        """Return the name that the table's metric has in a trace."""
        block = next(block for block in self.study.plan.blocks if block.label == run.block)
        if self.query.benchmark in block.harness:
            return next(iter(block.harness[self.query.benchmark]))
        return task_metric(block, planned_metric(block, block_metrics(block))).base

    def sign(self, run: Run, score: str) -> int:
        """Return -1 if less of this score is better, and else 1."""
        block = next(block for block in self.study.plan.blocks if block.label == run.block)
        directions = block.harness.get(self.query.benchmark or "", block.directions)
        return -1 if directions.get(score) == "lower" else 1

    def require_known_names(self, scores: Iterable[str]) -> None:
        """Refuse a column of the query, or one of `scores`, that no completion has had."""
        if self.damaged and not self._scores_seen:
            raise UserError(f"{self.damaged[0]} is damaged, and none of its completions can be read")
        known = {"ending", *map(plain_name, self._columns_seen)}
        for name, _ in self.query.where:
            if plain_name(name) not in known:
                hint = suggest(name, [*self._columns_seen, "ending"])
                raise UserError(f"--where {name}: these traces have no such column; {hint}")
        for name in scores:
            if name not in self._scores_seen:
                hint = suggest(name, self._scores_seen)
                raise UserError(f"these completions have no score {name}; name one with --by: {hint}")

    def nothing_stored(self, runs: Sequence[Run]) -> UserError:
        """Return the error that says why these runs have no file that the query means."""
        query, stored = self.query, [source for run in runs for source in self._stored(run)]
        benchmarks = dict.fromkeys(str(source.benchmark) for source in stored)
        if not stored and query.training:
            return UserError(
                "no training rollouts are stored; they are kept by runs that train with "
                "train.keep_trajectories=true"
            )
        if not stored and self.study.plan.standalone:
            return UserError("this study was imported or exported without traces, so it has no completions")
        if not stored:
            return UserError("nothing has been evaluated yet; see `ablate status`")
        if query.benchmark and query.benchmark not in benchmarks:
            hint = suggest(query.benchmark, benchmarks)
            return UserError(f"--benchmark {query.benchmark}: no traces of it are stored; {hint}")
        steps = sorted({source.step for source in stored if query.benchmark in (None, source.benchmark)})
        known = listed(steps) if len(steps) < 8 else f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
        asked = "the last step" if query.step is None else f"step {query.step}"
        return UserError(f"no traces of {asked} are stored; give --step one of {known}")

    def _stored(self, run: Run) -> list[Source]:
        setup = run.setup or self.study.plan.arm_of(run).setup
        config = setup.config if setup else {}
        reward = RewardConfig.model_validate(config["reward"]) if "reward" in config else None
        if reward and reward.teaches_nothing:
            reward = None
        if self.query.training:
            kept = self.study.run_folder(run).trajectories
            curriculum = CurriculumConfig.model_validate(config.get("curriculum", {}))
            return [
                Source(run, step, None, kept.file(step), reward and _at_step(reward, curriculum, step))
                for step in reversed(kept.steps())
            ]
        whole = {(cell.step, cell.dataset) for cell in run.start_cells + run.cells if cell.limit is None}
        sources = []
        for cell in run.start_cells + run.cells:
            folder = self.study.cell_folder(run, cell)
            is_part_of_another = cell.limit is not None and (cell.step, cell.dataset) in whole
            if folder.summary_file.exists() and folder.traces_file.exists() and not is_part_of_another:
                sources.append(Source(run, cell.step, cell.dataset, folder.traces_file, reward))
        return sources


def counted_runs(study: Study, runs: Sequence[Run]) -> list[Run]:
    """Return those of `runs` that the table counts. If there are none, return them all."""
    needed = {run.path for run in needed_runs(study)}
    counted = [run for run in runs if run.path in needed and run.seed not in study.plan.tuning_seeds]
    return counted or list(runs)


def arm_label(run: Run) -> str:
    return run.label.rpartition("/")[0]


def pick(reader: Reader, runs: Sequence[Run]) -> list[Picked]:
    """Return the completions to show for each arm. Arms are ranked apart, since their rewards differ."""
    sources: dict[Path, Source] = {}
    for source in (source for run in runs for source in reader.sources(run)):
        # All arms and seeds share the traces of a start policy, which are shown once.
        sources.setdefault(source.path if source.step == 0 else source.path / source.run.path, source)
    if not sources:
        raise reader.nothing_stored(runs)
    by_arm = grouped((arm_label(source.run), source) for source in sources.values())
    picks = [_pick_of_arm(reader, arm, own) for arm, own in by_arm.items()]
    reader.require_known_names(picked.by for picked in picks if picked.by)
    return picks


def _pick_of_arm(reader: Reader, arm: str, sources: list[Source]) -> Picked:
    query, run = reader.query, sources[0].run

    def in_turn(completion: Completion) -> tuple[int, int]:
        return -completion.source.step, completion.place  # the seeds and benchmarks take turns

    if not (query.order or query.filters):
        latest = sorted(sources, key=lambda source: -source.step)
        if query.training:  # each file has at least one, so further steps would not be shown
            latest = [s for s in latest if s.step >= latest[: query.count][-1].step]
        firsts = chain.from_iterable(islice(reader.read(source), query.count) for source in latest)
        return Picked(arm, heapq.nsmallest(query.count, firsts, in_turn), None, None, None)

    counts: Counter[str] = Counter()

    def matching() -> Iterator[Completion]:
        for completion in chain.from_iterable(map(reader.read, sources)):
            counts["read"] += 1
            if reader.matches(completion):
                counts["matching"] += 1
                yield completion

    if not query.order:
        chosen = heapq.nsmallest(query.count, matching(), in_turn)
        return Picked(arm, chosen, None, counts["read"], counts["matching"])
    has_reward = query.training or any(c.totals for s in sources for c in islice(reader.read(s), 1))
    by = query.by or (REWARD if has_reward else reader.main_metric(run))
    sign = reader.sign(run, by) * (-1 if query.order == "best" else 1)
    scored = ((sign * value, c) for c in matching() if (value := c.scores.get(by)) is not None)
    ranked = heapq.nsmallest(query.count, scored, lambda pair: (pair[0], _other_questions_first(pair[1])))
    return Picked(arm, [completion for _, completion in ranked], by, counts["read"], counts["matching"])


def _other_questions_first(completion: Completion) -> tuple[int, bool, int, int]:
    """Order equal scores, so that one question at several seeds does not take all places."""
    source = completion.source
    return -source.step, bool(completion.trace.get("sample")), source.run.seed, completion.place


def _last_step(run: Run) -> int:
    return max((cell.step for cell in run.cells), default=0)


def _is_written(value: Any, text: str) -> bool:
    """Return whether `text` spells the value. `True` and `true` both do, and so do `2` and `2.0`."""
    if isinstance(value, bool):
        return text.lower() == as_text(value)
    if is_number(value):
        return text.removesuffix(".0") == as_text(value).removesuffix(".0")
    return text == as_text(value)


def _at_step(reward: RewardConfig, curriculum: CurriculumConfig, step: int) -> RewardConfig:
    return reward.model_copy(update={"weights": weights_at(reward.weights, curriculum, max(0, step - 1))})


def _scores(stored: Any) -> dict[str, float | None]:
    """Return the numbers of a mapping in a trace. An imported trace may hold anything there."""
    items = stored.items() if isinstance(stored, dict) else ()
    return {name: value if is_number(value) else None for name, value in items}
