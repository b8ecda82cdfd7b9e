"""The sweep file and the configs of an export: each arm's settings as it trained, without this machine."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ablate.report.results import grouped
from ablate.report.runnable.contents import Contents
from ablate.spec.exported import ExportedArm, ExportedStudy
from ablate.spec.ids import seals_as_interpolations
from ablate.spec.plan import Arm, Plan, Run, escape
from ablate.spec.secrets import HIDDEN, hidden, is_key, values_to_hide
from ablate.spec.usercode import split_file

SWEEP_FILE = "exported/study.yaml"
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class Configs:
    """`shown` is the plan of the export, whose names have no paths in them."""

    def __init__(self, plan: Plan, shown: Plan, runs: Sequence[Run], contents: Contents) -> None:
        self._plan, self._shown, self._contents, self._keys = plan, shown, contents, values_to_hide()
        self.files: dict[str, dict[str, Any]] = {}  # each config, by its name in the export
        self.variables: dict[str, None] = {}  # of the environment, from which settings take their text
        by_arm = grouped(((run.block, run.arm), run) for run in runs)
        self.arms = [
            self._arm(arm, renamed, by_arm[arm.block, arm.name])
            for arm, renamed in zip(plan.arms, shown.arms, strict=True)
            if (arm.block, arm.name) in by_arm
        ]
        self._trains = any(run.steps for run in runs)

    def sweep(self) -> dict[str, Any]:
        """Return the content of the sweep file."""
        to_add = (item for item in self._contents.items.values() if item.missing and item.is_named)
        study = ExportedStudy(
            arms=self.arms, fingerprints={f"{i.kind}:{i.name}": i.fingerprint for i in to_add}
        )
        sweep: dict[str, Any] = {"exported": study.model_dump(exclude_defaults=True)}
        if not self._trains:
            sweep["probe"] = True
        if self._shown.display_names:
            sweep["display_names"] = self._shown.display_names.model_dump(mode="json", exclude_defaults=True)
        return sweep

    def _arm(self, arm: Arm, renamed: Arm, runs: list[Run]) -> ExportedArm:
        configs = {run.seed: self._config(run) for run in runs}
        first = configs[runs[0].seed]
        stem = "/".join(
            ["exported/configs", *(escape(part) for part in (renamed.block, renamed.name) if part)]
        )
        names: str | dict[int, str]
        if all(config == first for config in configs.values()):
            names = f"{stem}.json"
            self.files[names] = first
        else:
            names = {seed: f"{stem}/seed{seed}.json" for seed in configs}
            self.files |= {names[seed]: config for seed, config in configs.items()}
        return ExportedArm(
            name=renamed.row_name,
            config=names,
            block=renamed.block,
            swept=renamed.swept,
            tuned=renamed.tuned,
            is_baseline=any(
                (block.label, block.baseline) == (arm.block, arm.name) for block in self._plan.blocks
            ),
            left_out=self._left_out(arm, first) if first["design"]["kind"] and not arm.control else {},
        )

    def _left_out(self, arm: Arm, config: dict[str, Any]) -> dict[str, float]:
        """Return the weights that other arms of its design have, and it has not."""
        others = (other.setup for other in self._plan.arms if other.block == arm.block and other.setup)
        paid = {n: w for setup in others for n, w in setup.config["reward"]["weights"].items() if w}
        return {name: weight for name, weight in paid.items() if config["reward"]["weights"].get(name) == 0}

    def _config(self, run: Run) -> dict[str, Any]:
        plan = self._plan
        stored = {key: value for key, value in plan.setup_of(run).config.items() if key != "seed"}
        # Where and how it runs is the reader's choice. A stored config may lack what a later release added.
        defaults = {"design": {"kind": None}, "decide": {}}
        own = {"root": "artifacts", "sweep": None, "launcher": {}, "tracking": {"backend": "none"}}
        config: dict[str, Any] = self._portable(defaults | stored | own, "")
        config |= {"name": self._shown.name, "seeds": plan.seeds}
        if config["baseline"]:
            config["baseline"] = self._shown.blocks[0].baseline
        train, model = config["train"], config["model"]
        if not (train.get("command") or train.get("trainer")):
            config["variables"] = {}  # their values are filled in
        if plan.quick_test:  # its budget is in `max_steps`
            train["epochs"] = None
            config["decide"] |= {"max_seeds": len(plan.seeds)} if plan.margin else {}
        pinned = self._contents.planned.get(f"model:{model['name']}", "")
        if "@" in pinned:
            model["revision"] = plan.setup_of(run).inputs[f"model:{model['name']}"].rpartition("@")[2]
        return config

    def _portable(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: self._portable(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._portable(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if is_key(key, value) and not value.startswith("<env:"):
            return HIDDEN
        text = _INTERPOLATION.sub(r"\1\1\\${", self._without_this_machine(value))
        text = seals_as_interpolations(text)
        self.variables |= dict.fromkeys(re.findall(r"(?<!\\)\$\{oc\.env:([^}]+)\}", text))
        return hidden(text, self._keys)

    def _without_this_machine(self, text: str) -> str:
        contents = self._contents
        file, name = split_file(text)
        whole = str(file or text)
        if whole.startswith("/") and "\0" not in whole:
            path = contents.path(whole)
            if path in contents.items or (path.is_relative_to(contents.project) and contents.project.name):
                # With the dot, a missing folder is not taken for a name on the hub.
                return f"./{contents.place(path)}" + (f":{name}" if file and name else "")
        for path, item in contents.items.items():  # within a command, say
            if not (path.is_relative_to(contents.project) or item.missing):
                text = text.replace(str(path), f"./{item.name}")
        for folder, short in ((contents.project, "."), (Path.home(), "~")):
            if len(folder.parts) > 1:
                text = re.sub(rf"(?<![\w./]){re.escape(str(folder))}(?![\w.-])", short, text)
        return text
