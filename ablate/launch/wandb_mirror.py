"""Copies runs from their files to Weights & Biases. It is a process of its own, so it can fail no job.

Only steps that lie in a checkpoint are sent: W&B cannot take back the ones that a resume plays again.
"""

import os
import select
import sys
from pathlib import Path
from typing import Any

import wandb

from ablate.scheduling.scheduler import is_finished
from ablate.spec.config import TrackingConfig
from ablate.spec.ids import digest
from ablate.spec.plan import Run
from ablate.spec.reader import read_rows
from ablate.store.files import remove
from ablate.store.reports import ReportFolder
from ablate.store.study import Study

FOLLOW_SECONDS = 2
CONNECT_SECONDS = 30


class Mirror:
    def __init__(self, study: Study, run: Run, tracking: TrackingConfig, offline: bool) -> None:
        self._study, self._run, self._folder = study, run, study.run_folder(run)
        wandb_id = digest([study.plan.name, run.path, run.id])
        if offline:  # there is no resuming, so the record is written anew and stays the only one
            for earlier in study.path.glob(f"wandb/offline-run-*-{wandb_id}"):
                remove(earlier)
        settings = study.plan.settings_of(run)
        self._remote = wandb.init(
            id=wandb_id,
            project=tracking.project,
            entity=tracking.entity,
            group=run.label.rpartition("/")[0],
            name=run.label,
            job_type=study.plan.name,
            config={key: value for key, value in settings.items() if key != "launcher"} | {"run_id": run.id},
            dir=str(study.path),
            mode="offline" if offline else "online",
            resume=None if offline else "allow",
            settings=wandb.Settings(
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS)),
                console="off",
                disable_git=True,
                x_disable_stats=True,
                x_disable_meta=True,
            ),
        )
        self._remote.define_metric("eval/*", step_metric="eval/step")
        self._next_step: int = self._remote.step

    def send_steps(self) -> None:
        saved = (self._run.steps or 0) if self._folder.done else self._folder.last_saved_step()
        for record in self._folder.read_metrics():
            if self._next_step <= record["step"] <= saved:
                self._remote.log(record, step=record["step"], commit=True)
                self._next_step = record["step"] + 1

    def send_results(self) -> None:
        """Send the evaluations and the table. W&B's step only rises, so they have their own axis."""
        sent: list[str] = list(self._remote.summary.get("_cells") or [])
        by_step: dict[int, dict[str, Any]] = {}
        for cell in (*self._run.start_cells, *self._run.cells):
            if cell.id not in sent and (summary := self._study.cell_folder(self._run, cell).summary()):
                scores = {f"eval/{cell.dataset}/{name}": value for name, value in summary.metrics.items()}
                by_step.setdefault(cell.step, {}).update(scores)
                sent.append(cell.id)
        for step, scores in sorted(by_step.items()):
            self._remote.log({"eval/step": step, **scores})
        rows = [row for _, row in read_rows(ReportFolder(self._study.path).table("csv"))]
        data = [list(row.values()) for row in rows]
        self._remote.log({"ablation_table": wandb.Table(columns=list(rows[0]), data=data) if rows else None})
        self._remote.summary["_cells"] = sent

    def close(self) -> None:
        self._remote.finish(exit_code=int(self._folder.ended()))


def main(study_path: str, settings: str, mode: str, action: str, *run_paths: str) -> None:
    study, tracking = Study.open(Path(study_path)), TrackingConfig.model_validate_json(settings)
    for run in (run for run in study.plan.runs if run.path in run_paths):
        mirror = Mirror(study, run, tracking, offline=mode == "offline")
        # The supervisor closes standard input when its job is over, and so does its death.
        while action == "follow" and not select.select([sys.stdin], [], [], FOLLOW_SECONDS)[0]:
            mirror.send_steps()
        mirror.send_steps()
        if action == "results" and is_finished(study, run):
            mirror.send_results()
        mirror.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
