"""What the reader of an export is told: the versions to install, the command, and what is in the folder."""

import ast
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import packages_distributions, version
from typing import Any

from ablate.report.render.grid import printable
from ablate.report.runnable.configs import SWEEP_FILE
from ablate.report.runnable.contents import Contents

INSTRUCTIONS = "HOW_TO_RUN.md"
REQUIREMENTS = "exported/requirements.txt"
COMMAND = f"ablate sweep={SWEEP_FILE}"
_PIN = re.compile(r"[A-Za-z0-9][\w.-]*==[\w.!]+", re.ASCII)


def requirements(versions: dict[str, list[str]], contents: Contents) -> str:
    """Return a file for `pip install -r`. Of a library's `versions`, the last is the one to install."""
    lines = ["# The versions that the study ran with."]
    for name, found in versions.items():
        pin = f"{name}=={found[-1].partition('+')[0]}"  # PyPI has no `+cpu`
        if name != "ablate" and _PIN.fullmatch(pin):
            is_exact = found == [pin.partition("==")[2]]
            lines.append(pin if is_exact else printable(f"{pin}  # it ran with {' and '.join(found)}"))
    known = {name.lower().replace("_", "-") for name in versions}
    others = [name for name in _imported_libraries(contents) if name.lower().replace("_", "-") not in known]
    if others:
        lines.append(
            "# The study's own code imports these. The versions are those at the time of the export."
        )
        lines += [f"{name}=={version(name).partition('+')[0]}" for name in others]
    return "\n".join([*lines, ""])


def instructions(
    name: str, release: str, contents: Contents, needs: Sequence[str], numerics: Iterable[dict[str, Any]]
) -> str:
    """Return the text of `INSTRUCTIONS`. `needs` are sentences on what the reader has to add or to know."""
    machines = dict.fromkeys(
        f"{each.get('hardware')}, {each.get('precision')}, threads: {each.get('threads')}, "
        f"processes: {each.get('processes')}"
        for each in numerics
    )
    files = [
        f"{item.fingerprint}  {item.kind:<5}  {item.name}{' (not included)' if item.missing else ''}"
        for item in contents.items.values()
    ]
    for key, fingerprint in contents.planned.items():
        kind, _, reference = key.partition(":")
        if kind in ("data", "model") and not reference.startswith("/"):
            files.append(f"{fingerprint.rpartition('@')[2]}  {kind:<5}  {reference} (from the hub)")
    parts = [
        "# Run this study again",
        _block([f"{name}, made with ablate {release}"]),
        "ablate is not on PyPI. Get a copy of its repository at that release, for example from the\n"
        "sender of this folder, and install it with `pip install PATH/TO/THE/COPY`.\n"
        "The command below runs the Python files in this folder, so read them first. Then, in this folder:",
        f"```sh\npip install -r {REQUIREMENTS}\n{COMMAND}\n```",
        "It trains every arm again, prints the table, and writes the results to `artifacts/`. You may add\n"
        "`--dry_run`, `launcher=slurm` or other overrides. Each arm's settings are in `exported/configs/`.",
    ]
    if needs:
        parts += ["## Before you start", _block(needs)]
    if machines:
        parts += [
            "## Where it was trained",
            _block(machines),
            "On the same kind of CPU, with the same versions and `train.threads`, the table is the same.\n"
            "On a GPU or on other hardware, sums are rounded differently, so scores differ as seeds do.",
        ]
    if files:
        parts += ["## What it used", "Each line has a fingerprint, a kind and a name.", _block(files)]
    return "\n\n".join(parts) + "\n"


def _block(lines: Iterable[str]) -> str:
    """Return an indented code block, in which Markdown and HTML are only text."""
    return "\n".join(f"    {printable(line)}" for line in lines)


def _imported_libraries(contents: Contents) -> list[str]:
    modules = set()
    for item in (item for item in contents.items.values() if item.kind == "code"):
        try:
            nodes = list(ast.walk(ast.parse(item.content[item.name])))
        except (SyntaxError, ValueError):
            continue
        modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        modules |= {
            node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
        }
    own = {part.removesuffix(".py") for item in contents.items.values() for part in item.name.split("/")}
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - own - {"ablate"}
    owners = packages_distributions() if tops else {}
    return sorted({name for top in tops for name in owners.get(top, ())})
