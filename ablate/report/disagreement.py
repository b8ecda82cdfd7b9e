"""The questions on which two arms score differently, with a completion of each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from statistics import fmean

from ablate.report.completions import REWARD, Completion, Reader, Source
from ablate.spec.errors import UserError
from ablate.spec.plan import Run

_SAME_SCORE = 1e-9
_Question = tuple[str, int]  # its id, and how many earlier rows have that id


@dataclass(frozen=True)
class Side:
    name: str
    runs: Sequence[Run]
    is_start_policy: bool = False  # it stands for what these runs began with


@dataclass(frozen=True)
class Disagreement:
    means: tuple[float, float]  # over each side's samples of the question
    completions: tuple[Completion, Completion]  # of each side, the sample nearest to its mean


@dataclass
class Comparison:
    names: tuple[str, str]
    by: str
    questions: int  # that both have a score for, counted once for each seed
    wins: tuple[int, int]
    shown: list[Disagreement]


@dataclass(frozen=True)
class _Gap:
    sources: tuple[Source, Source]
    question: _Question
    means: tuple[float, float]


def compare(reader: Reader, first: Side, second: Side) -> Comparison:
    """Return the largest gaps between two arms at the same seed. The two take turns at being better."""
    run = first.runs[0]
    by = reader.query.by or reader.main_metric(run)
    if by == REWARD:
        raise UserError("--by reward: each arm has its own reward; compare them on a component or a metric")
    sign, questions = reader.sign(run, by), 0
    won: tuple[list[_Gap], list[_Gap]] = ([], [])
    for pair in _paired(reader, first, second):
        (ours, matched), (theirs, matched_too) = (_means(reader, source, by) for source in pair)
        for question in ours:
            if question in theirs and (question in matched or question in matched_too):
                questions += 1
                gap = sign * (ours[question] - theirs[question])
                if abs(gap) > _SAME_SCORE:
                    won[0 if gap > 0 else 1].append(_Gap(pair, question, (ours[question], theirs[question])))
    reader.require_known_names([by])
    largest = map(_largest_first, won)
    in_turn = filter(None, chain.from_iterable(zip_longest(*largest)))
    shown = [_with_completions(reader, gap, by) for gap in islice(in_turn, reader.query.count)]
    return Comparison((first.name, second.name), by, questions, (len(won[0]), len(won[1])), shown)


def _largest_first(gaps: list[_Gap]) -> list[_Gap]:
    """Return each question once, at the seed where its gap is largest."""
    largest: dict[tuple[str | None, _Question], _Gap] = {}
    for gap in sorted(gaps, key=lambda gap: -abs(gap.means[0] - gap.means[1])):
        largest.setdefault((gap.sources[0].benchmark, gap.question), gap)
    return list(largest.values())


def _paired(reader: Reader, first: Side, second: Side) -> list[tuple[Source, Source]]:
    """Return the two sides' files of each benchmark, at each seed that both have."""

    def by_seed(side: Side) -> dict[int, list[Source]]:
        own = replace(reader, query=replace(reader.query, step=0)) if side.is_start_policy else reader
        found = {run.seed: own.sources(run) for run in side.runs}
        if not any(found.values()):
            raise UserError(f"{side.name}: {own.nothing_stored(side.runs)}")
        return {seed: sources for seed, sources in found.items() if sources}

    ours, theirs = by_seed(first), by_seed(second)
    seeds = [(seed, seed) for seed in ours if seed in theirs] or [(next(iter(ours)), next(iter(theirs)))]
    pairs = {
        (seed, one.benchmark): (one, other)
        for seed, other_seed in seeds
        for one in ours[seed]
        for other in theirs[other_seed]
        if one.benchmark == other.benchmark
    }
    if not pairs:
        raise UserError(f"{first.name} and {second.name} have no benchmark in common; name two other arms")
    return list(pairs.values())


def _by_question(reader: Reader, source: Source) -> Iterator[tuple[_Question, Completion]]:
    seen: Counter[tuple[str, str]] = Counter()
    for completion in reader.read(source):
        name, sample = str(completion.trace.get("id")), str(completion.trace.get("sample"))
        yield (name, seen[name, sample]), completion
        seen[name, sample] += 1


def _means(reader: Reader, source: Source, by: str) -> tuple[dict[_Question, float], set[_Question]]:
    """Return each question's mean score, and the questions that have a matching completion."""
    values, matched = defaultdict(list), set()
    for question, completion in _by_question(reader, source):
        value = completion.scores.get(by)
        if value is not None:
            values[question].append(value)
        if reader.matches(completion):
            matched.add(question)
    return {question: fmean(found) for question, found in values.items()}, matched


def _with_completions(reader: Reader, gap: _Gap, by: str) -> Disagreement:
    def nearest(source: Source, mean: float) -> Completion:
        own = (c for question, c in _by_question(reader, source) if question == gap.question)
        scored = [(abs(value - mean), c) for c in own if (value := c.scores.get(by)) is not None]
        return min(scored, key=lambda pair: (not reader.matches(pair[1]), pair[0]))[1]

    ours, theirs = map(nearest, gap.sources, gap.means)
    return Disagreement(gap.means, (ours, theirs))
