"""`ablate export --runnable`: a project folder in which one command trains the study again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ablate.report.runnable.configs import SWEEP_FILE, Configs
from ablate.report.runnable.contents import EARLIER, OUTSIDE, Contents
from ablate.report.runnable.instructions import INSTRUCTIONS, REQUIREMENTS, instructions, requirements
from ablate.report.units import listed
from ablate.spec.errors import UserError
from ablate.spec.plan import Plan
from ablate.spec.secrets import HIDDEN
from ablate.store.files import json_text
from ablate.store.study import Study


class Runnable:
    """Gathers what a study really used, and writes it. It reads the store, and runs no one's code."""

    def __init__(self, study: Study, with_data: bool) -> None:
        if study.plan.standalone or study.is_copy:
            raise UserError(
                f"--runnable needs the code in the study's store, and {study.path.name} is an import or a "
                "copy without one; export the original study, or leave out --runnable"
            )
        self._study = study
        self._runs = [run for run in study.plan.runs if not run.fork]
        self._contents = Contents(study, self._runs, with_data)
        self.warnings: list[str] = []  # what keeps the folder from giving the same table as it is

    def write(self, folder: Path, shown: Plan) -> None:
        """Write the folder. `shown` is the export's own plan, which gives the arms their names."""
        plan, contents = self._study.plan, self._contents
        configs = Configs(plan, shown, self._runs, contents)
        self.warnings = [*self._of_files(), *self._of_variables(configs), *self._of_runs(shown)]
        provenance = (self._study.run_folder(run).provenance().get("numerics") for run in self._runs)
        numerics = [found for found in provenance if isinstance(found, dict)]
        versions = self._versions(numerics)
        release = " and ".join(versions.get("ablate", ["(unknown)"]))
        own = {name: json_text(config) for name, config in configs.files.items()}
        own[SWEEP_FILE] = yaml.safe_dump(configs.sweep(), sort_keys=False)
        own[REQUIREMENTS] = requirements(versions, contents)
        own[INSTRUCTIONS] = instructions(shown.name, release, contents, self.warnings, numerics)
        for name, text in own.items():
            _write(folder / name, text.encode(errors="backslashreplace"))
        for item in contents.items.values():
            for name, content in item.content.items():
                if name in own:
                    raise UserError(f"the study reads {name}, and --runnable writes a file of that name")
                _write(folder / name, content, item.is_executable)

    def _versions(self, numerics: list[dict[str, Any]]) -> dict[str, list[str]]:
        """Return each library's versions in training. The plan's are only those of the latest command."""
        plan = self._study.plan
        recorded = [each.get("versions") or {} for each in numerics] or [plan.versions]
        for setup in map(plan.setup_of, self._runs):
            recorded += [{"lm_eval": facts.version} for facts in setup.harness.values()]
        versions: dict[str, list[str]] = {}
        for name, found in (pair for each in recorded for pair in each.items()):
            if str(found) not in versions.setdefault(name, []):
                versions[name].append(str(found))
        return versions

    def _of_files(self) -> Iterator[str]:
        items = list(self._contents.items.values())
        for item in items:
            if item.missing:
                yield f"{item.name} is not included: {item.missing}. Add it before you run the study."
            if item.hidden_lines:
                yield (
                    f"{item.name} had a key or password in line {listed(item.hidden_lines)}. It now says "
                    f"{HIDDEN}; put your own there."
                )
            if item.kind == "code" and len(item.content) > 1:
                yield (
                    f"{item.name} was edited between two launches. This is its latest text that ran, and the "
                    f"others are in {EARLIER}/."
                )
        if any(item.kind == "code" and item.name.startswith(f"{OUTSIDE}/") for item in items):
            yield f"{OUTSIDE}/ has code from other folders. If an import fails, add it to PYTHONPATH."
        unread = self._contents.only_looked_for()
        if unread:
            yield f"The code looked for {listed(unread)} without reading it. Such files are not included."

    def _of_variables(self, configs: Configs) -> Iterator[str]:
        read = [name for name, value in self._contents.used.variables.items() if value is not None]
        names = list(dict.fromkeys([*configs.variables, *read]))
        if names:
            yield f"Set these environment variables, whose values are not included: {', '.join(names)}."
        plan = self._study.plan
        services = {
            n for run in self._runs for n in plan.setup_of(run).config["launcher"].get("services", {})
        }
        if services:
            yield f"The launcher started {listed(sorted(services))}. Add your own under launcher.services."

    def _of_runs(self, shown: Plan) -> Iterator[str]:
        forks = dict.fromkeys(
            f"{run.arm} (from {run.fork.arm} at step {run.fork.step})" for run in shown.runs if run.fork
        )
        if forks:
            yield f"The command makes no forks. Afterwards, use `ablate fork` for {listed(forks)}."
        reused = dict.fromkeys(run.arm for run in shown.runs if run.reused)
        if reused:
            yield (
                f"--reuse kept runs of {listed(reused)} that were trained with other code or settings. They "
                "will be trained with those in this folder, so their scores may differ."
            )


def _write(path: Path, content: bytes, is_executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if is_executable:
        path.chmod(path.stat().st_mode | 0o111)
