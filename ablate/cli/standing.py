"""Where a study with `decide.margin` or `tune` stands, in words: its size, its choices and its looks."""

from typing import Any

from ablate.report.units import counted
from ablate.scheduling.needs import Standing, run_range
from ablate.spec.config import LOOKS
from ablate.spec.plan import Plan

_ENDINGS = {
    "too few questions": "inconclusive, for lack of questions,",
    "too few seeds": "inconclusive",
    "zero variance": "no verdict, since no score varies,",
    "lost runs": "no verdict, since too many runs were lost,",
}


def size(plan: Plan) -> str:
    """Return a study's arms and seeds, such as `3 arms × 3 to 16 seeds`."""
    rows = len({(arm.block, arm.row_name) for arm in plan.arms})
    least = f"{LOOKS[0]} to " if plan.margin and len(plan.seeds) > LOOKS[0] else ""
    return f"{counted(rows, 'arm')} × {least}{counted(len(plan.seeds), 'seed')}"


def outlook(plan: Plan, needed: int) -> list[str]:
    """Return what a launch says of the runs that its results will ask for."""
    lines = []
    if plan.tuning_seeds:
        runs = counted(sum(run.seed in plan.tuning_seeds for run in plan.runs), "run")
        lines.append(
            f"Tuning comes first, in {runs}. Each arm then goes on with its best value, at other seeds."
        )
    if plan.margin:
        fewest, most = run_range(plan)
        looks = ", ".join(str(seeds) for seeds in LOOKS if seeds <= len(plan.seeds))
        lines.append(
            f"Seeds are added until each comparison is decided, with looks at {looks} seeds: "
            f"{max(fewest, needed):,} runs at the fewest, and {most:,} at the most."
        )
    return lines


def progress_lines(standing: Standing) -> list[str]:
    """Return a line for each choice that is made, and for each comparison."""
    lines = []
    for key, choice in standing.choices.items():
        if choice.chosen:
            values = " ".join(f"{key}={value}" for key, value in choice.chosen.tuned.items())
            lines.append(f"{_label(key)}: tuned to {values}")
        else:
            lines.append(f"{_label(key)}: {'no tuning run has a score' if choice.is_made else 'tuning'}")
    for key, course in standing.courses.items():
        if course.ending:
            lines.append(
                f"{_label(key)}: {_ENDINGS.get(course.ending, course.ending)} at {course.seeds} seeds"
            )
        else:
            last = f"open at {course.look.seeds} seeds; next" if course.look else "first"
            lines.append(f"{_label(key)}: {last} look at {course.seeds} seeds")
    return lines


def comparison_entries(plan: Plan, standing: Standing) -> list[dict[str, Any]]:
    """Return the entries of `comparisons` in `status --json`."""
    return [
        {
            "study": plan.name,
            **({"block": block} if block else {}),
            "arm": arm,
            "look": course.look.seeds if course.look else None,
            "next_look": None if course.ending else course.seeds,
            "ending": course.ending,
        }
        for (block, arm), course in standing.courses.items()
    ]


def _label(key: tuple[str, str]) -> str:
    return "/".join(filter(None, key))
