"""The traces that the page shows: questions on which the arms disagree, and groups from training."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, groupby, islice, zip_longest
from typing import Any

import numpy as np

from ablate.report.results import TRACE_FAULTS, RunResults
from ablate.report.table import START_POLICY, Table
from ablate.report.units import as_text
from ablate.scores.checkpoints import Evaluation
from ablate.scores.questions import Answers

MOST_TRACES = 4000
MOST_FILES = 600
LONGEST_TEXT = 6000  # characters
_OF_THE_GROUP = ("step", "group", "reward", "advantage")
_SHOWN_APART = {"id", "sample", "prompt", "turns", "ending", "components", "metrics"}


@dataclass
class _Panel:
    """The policies that answered one benchmark's questions at one seed. The first is the reference."""

    dataset: str
    seed: int
    policies: dict[str, tuple[Evaluation, Answers]]


@dataclass
class Disagreements:
    """What the page's trace browser shows, as plain data."""

    policies: list[str] = field(default_factory=list)
    questions: list[dict[str, Any]] = field(default_factory=list)  # each with a score and a trace by policy
    totals: list[tuple[str, str, int]] = field(default_factory=list)  # for each pair, sampled or not
    unreadable: list[str] = field(default_factory=list)


@dataclass
class Rollouts:
    groups: list[dict[str, Any]] = field(default_factory=list)  # by run and step
    sampled: bool = False  # whether some were left out
    unreadable: list[str] = field(default_factory=list)


def disagreements(table: Table, budget: int) -> Disagreements:
    """Return a fixed sample of at most `budget` bytes of JSON, in which every arm takes its turn."""
    panels = _panels(table)
    found = Disagreements(policies=list(dict.fromkeys(name for panel in panels for name in panel.policies)))
    totals: dict[tuple[str, str], int] = defaultdict(int)
    queues: dict[str, list[list[tuple[int, int]]]] = defaultdict(list)
    most = MOST_TRACES // max(1, len(found.policies))
    shuffle = np.random.default_rng(0)
    for number, panel in enumerate(panels):
        for first, second in combinations(panel.policies, 2):
            gaps = panel.policies[first][1].values - panel.policies[second][1].values
            differing = np.flatnonzero(abs(gaps) > 1e-9)
            totals[first, second] += len(differing)
            if first == next(iter(panel.policies)):
                queues[second].append([(number, int(i)) for i in shuffle.permutation(differing)[:most]])
    found.totals = [(*pair, total) for pair, total in totals.items()]
    picks = list(islice(dict.fromkeys(_in_turn([_in_turn(lists) for lists in queues.values()])), most))

    questions = {pick: _question(panels[pick[0]], pick[1]) for pick in picks}
    for number, panel in enumerate(panels):
        wanted = {question["id"]: question for (owner, _), question in questions.items() if owner == number}
        for name, (evaluation, _) in panel.policies.items():
            if wanted and not _fill(wanted, name, evaluation, table.metric.base):
                found.unreadable.append(f"{name}, seed {panel.seed}, {panel.dataset}")
    for question in questions.values():
        size = _size_in_page(question)
        if size <= budget:
            budget -= size
            found.questions.append(question)
    return found


def sample_rollouts(runs: Sequence[RunResults], budget: int) -> Rollouts:
    """Return at most `budget` bytes of training groups, spread evenly over the runs and their steps."""
    kept = {results: steps for results in runs if (steps := results.folder.trajectories.steps())}
    found = Rollouts()
    for done, (results, steps) in enumerate(kept.items()):
        room = budget // (len(kept) - done)
        size = max(map(_size_in_page, _groups(results, steps[0], found)[:1]), default=1)
        count = max(1, min(len(steps), MOST_FILES // len(kept), room // size))
        picked = [steps[index] for index in np.linspace(len(steps) - 1, 0, count).round().astype(int)[::-1]]
        found.sampled |= count < len(steps)
        for number, step in enumerate(picked):
            share = room // (count - number)
            for place, group in enumerate(_groups(results, step, found)):
                size = _size_in_page(group)
                if size > (share if place else room):
                    found.sampled = True
                    break
                found.groups.append(group)
                share, room, budget = share - size, room - size, budget - size
    return found


def _groups(results: RunResults, step: int, found: Rollouts) -> list[dict[str, Any]]:
    """Return the groups of one step. Those with an advantage come first."""
    label = results.run.label
    try:
        groups = [
            list(g) for _, g in groupby(results.folder.trajectories.read(step), key=lambda t: t["group"])
        ]
        groups.sort(key=lambda group: not any(trace["advantage"] for trace in group))
        return [
            {
                "run": label,
                "step": step,
                "id": str(group[0]["id"]),
                "prompt": _shown_prompt(group[0]["prompt"]),
                "episodes": list(map(_episode, group)),
            }
            for group in groups
        ]
    except (*TRACE_FAULTS, KeyError, AttributeError):
        name = f"{label}, step {step}"
        if name not in found.unreadable:
            found.unreadable.append(name)
        return []


def _episode(trace: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in trace.items() if key not in _OF_THE_GROUP}
    return _shown_trace(rest) | {"reward": trace["reward"], "advantage": trace["advantage"]}


def _size_in_page(question: dict[str, Any]) -> int:
    text = json.dumps(question)
    return len(text) + 5 * sum(map(text.count, "<>&'"))  # a script element holds these as six bytes each


def _in_turn(lists: list[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]


def _panels(table: Table) -> list[_Panel]:
    rows = sorted(table.scored_rows, key=lambda row: row is not table.baseline)
    panels = []
    for dataset in table.metric.datasets:
        for seed in sorted({seed for row in rows for seed in row.steps}):
            runs = [(row.name, r, c) for row in rows for r, c in row.counted.items() if r.run.seed == seed]
            policies: dict[str, tuple[Evaluation, Answers]] = {}
            for name, checkpoint in [*((name, c) for name, _, c in runs), (START_POLICY, runs[0][1].start)]:
                for evaluation in checkpoint.evaluations.get(dataset, [])[:1] if checkpoint else []:
                    has_traces = evaluation.folder.traces_file.exists()
                    answers = table.questions.of(evaluation) if has_traces else None
                    if answers and all(answers.ids is other.ids for _, other in policies.values()):
                        policies.setdefault(name, (evaluation, answers))
            if len(policies) > 1:
                panels.append(_Panel(dataset, seed, policies))
    return panels


def _question(panel: _Panel, index: int) -> dict[str, Any]:
    answers = {name: answers for name, (_, answers) in panel.policies.items()}
    scores = {name: float(a.values[index]) for name, a in answers.items() if np.isfinite(a.values[index])}
    question_id = next(iter(answers.values())).ids[index]
    return {"id": question_id, "dataset": panel.dataset, "seed": panel.seed, "scores": scores, "traces": {}}


def _fill(wanted: dict[str, dict[str, Any]], name: str, evaluation: Evaluation, metric: str) -> bool:
    """Stream one cell. Of a question's samples, keep the one nearest to their mean."""
    nearest: dict[str, float] = {}
    try:
        for trace in evaluation.folder.traces():
            question = wanted.get(str(trace["id"]))
            if question is None or name not in question["scores"]:
                continue
            distance = abs(((trace.get("metrics") or {}).get(metric) or 0) - question["scores"][name])
            if distance < nearest.get(question["id"], np.inf):
                nearest[question["id"]] = distance
                prompt = _shown_prompt(trace.get("prompt"))
                shared = question.setdefault("prompt", prompt) == prompt
                question["traces"][name] = _shown_trace(trace) | ({} if shared else {"prompt": prompt})
    except (*TRACE_FAULTS, KeyError, AttributeError):
        return False
    return True


def _shown_prompt(prompt: Any) -> list[tuple[str, str]]:
    if isinstance(prompt, list):
        return [(str(message.get("role", "")), _clipped(message.get("content"))) for message in prompt]
    return [("prompt", _clipped(prompt))]


def _shown_trace(trace: dict[str, Any]) -> dict[str, Any]:
    turns = [
        (role, _clipped(turn[key]))
        for turn in trace.get("turns") or []
        for role, key in (("model", "text"), ("environment", "observation"))
        if turn.get(key)
    ]
    numbers = {**(trace.get("metrics") or {}), **(trace.get("components") or {})}
    facts = {"ending": trace.get("ending")} | {k: v for k, v in trace.items() if k not in _SHOWN_APART}
    if isinstance(facts.get("columns"), dict):  # a task may use the key for something else
        columns: Any = facts.pop("columns")
        facts |= {name: value for name, value in columns.items() if name not in facts}
    return {
        "turns": turns,
        "numbers": " · ".join(f"{k} {v:.3g}" for k, v in numbers.items() if isinstance(v, int | float)),
        "facts": [(key, _clipped(value, 400)) for key, value in facts.items() if value is not None],
    }


def _clipped(value: Any, longest: int = LONGEST_TEXT) -> str:
    text = as_text(value)
    if len(text) <= longest:
        return text
    gap = f"[… {len(text) - longest:,} characters left out …]"
    return f"{text[: longest // 2]}\n{gap}\n{text[-longest // 2 :]}"
