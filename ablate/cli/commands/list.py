"""`ablate list`"""

import json
import shlex
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

from ablate.arguments import Arguments, Parser
from ablate.cli.console import escaped, listing, make_console, print_within
from ablate.report.units import listed
from ablate.scheduling.scheduler import needed_runs, run_state
from ablate.spec.arm_names import short_names
from ablate.spec.errors import UserError
from ablate.spec.plan import Plan
from ablate.store.study import Study, study_paths

MOST_ARMS = 3


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--commands", action="store_true", help="print each study's command instead of a table"
    )
    parser.add_root()
    parser.add_json()


def main(arguments: Arguments) -> int:
    entries = [_entry(path, arguments.root) for path in study_paths(arguments.root)]
    entries.sort(key=lambda entry: entry.get("created", ""), reverse=True)
    if arguments.json:
        print(json.dumps({"studies": entries}, indent=2))
        return 0
    console = make_console()
    readable = [entry for entry in entries if "error" not in entry]
    if not entries:
        console.print(escaped(f"No studies under {arguments.root}. Name another root with --root."))
    elif arguments.commands:
        for entry in readable:
            console.print(escaped(f"# {entry['study']}", "dim"), soft_wrap=True)
            console.print(escaped(shlex.join(entry["command"])), soft_wrap=True)
    elif readable:
        table = listing("study", "planned", "runs", "seeds", "metric", "arms")
        for column in table.columns:
            column.overflow = "fold"  # a name that is cut could not be typed
        for entry in readable:
            table.add_row(*map(escaped, _cells(entry)))
        print_within(console, [table])
    for entry in (entry for entry in entries if "error" in entry):
        console.print(escaped(f"{entry['study']} cannot be read: {entry['error']}", "red"), soft_wrap=True)
    return 0


def _entry(path: Path, root: Path) -> dict[str, Any]:
    """Return the facts about a study, or its `error`. One that is damaged must not hide the others."""
    name = str(path.relative_to(root))
    try:
        study = Study.open(path)
        plan, runs = study.plan, needed_runs(study)
        states = Counter(run_state(study, run)[0] for run in runs)
    except UserError as error:
        return {"study": name, "error": str(error)}
    return {
        "study": name,
        "kind": _kind(plan),
        "created": plan.created,
        "runs": dict(states),
        "seeds": list(dict.fromkeys(run.seed for run in runs if run.seed not in plan.tuning_seeds)),
        "metrics": list(dict.fromkeys(block.metric for block in plan.blocks)),
        "arms": list(dict.fromkeys(arm.row_name for arm in plan.arms)),
        "command": plan.command,
    }


def _kind(plan: Plan) -> str:
    if plan.standalone:
        return "export" if any(arm.setup for arm in plan.arms) else "import"
    return "dry run" if plan.dry_run else "study"


def _cells(entry: dict[str, Any]) -> list[str]:
    states = ", ".join(f"{count} {state}" for state, count in entry["runs"].items())
    runs = {"study": states, "dry run": "dry run"}.get(entry["kind"], f"{states} ({entry['kind']})")
    names = [listed(entry["metrics"], 1), listed(short_names(entry["arms"]).values(), MOST_ARMS)]
    return [entry["study"], _local_time(entry["created"]), runs, str(len(entry["seeds"])), *names]


def _local_time(created: str) -> str:
    try:
        return f"{datetime.fromisoformat(created).astimezone():%Y-%m-%d %H:%M}"
    except ValueError:
        return created
