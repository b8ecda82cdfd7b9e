"""A sample of the kept training trajectories, as whole groups, for the page's browser."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from ablate.report.results import TRACE_FAULTS, RunResults
from ablate.report.traces import shown_prompt, shown_trace, size_in_page

MOST_FILES = 600
_OF_THE_GROUP = ("step", "group", "reward", "advantage")


@dataclass
class Rollouts:
    groups: list[dict[str, Any]] = field(default_factory=list)  # by run and step
    sampled: bool = False  # whether some were left out
    unreadable: list[str] = field(default_factory=list)


def sample_rollouts(runs: Sequence[RunResults], budget: int) -> Rollouts:
    """At most `budget` bytes of JSON, spread evenly over the runs and their steps."""
    kept = {results: steps for results in runs if (steps := results.trajectories.steps())}
    found = Rollouts()
    for done, (results, steps) in enumerate(kept.items()):
        room = budget // (len(kept) - done)
        size = max(map(size_in_page, _groups(results, steps[0], found)[:1]), default=1)
        count = max(1, min(len(steps), MOST_FILES // len(kept), room // size))
        picked = [steps[index] for index in np.linspace(len(steps) - 1, 0, count).round().astype(int)[::-1]]
        found.sampled |= count < len(steps)
        for number, step in enumerate(picked):
            share = room // (count - number)
            for place, group in enumerate(_groups(results, step, found)):
                if (size := size_in_page(group)) > (share if place else room):
                    found.sampled = True
                    break
                found.groups.append(group)
                share, room, budget = share - size, room - size, budget - size
    return found


def _groups(results: RunResults, step: int, found: Rollouts) -> list[dict[str, Any]]:
    """Those that taught something come first."""
    label = results.run.label
    try:
        groups = [list(g) for _, g in groupby(results.trajectories.read(step), key=lambda t: t["group"])]
        groups.sort(key=lambda group: not any(trace["advantage"] for trace in group))
        return [
            {
                "run": label,
                "step": step,
                "id": str(group[0]["id"]),
                "prompt": shown_prompt(group[0]["prompt"]),
                "episodes": list(map(_episode, group)),
            }
            for group in groups
        ]
    except (*TRACE_FAULTS, KeyError, AttributeError):
        if (name := f"{label}, step {step}") not in found.unreadable:
            found.unreadable.append(name)
        return []


def _episode(trace: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in trace.items() if key not in _OF_THE_GROUP}
    return shown_trace(rest) | {"reward": trace["reward"], "advantage": trace["advantage"]}
