"""Copies runs from their files to Weights & Biases. It is a process of its own, so it can fail no job.

Only steps that lie in a checkpoint are sent: W&B cannot take back the ones that a resume plays again.
"""

import os
import select
import sys
from pathlib import Path
from typing import Any

import wandb

from ablate.dependencies.records import Records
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
# Only W&B's server checks these, so an offline run that exceeds one could never be uploaded.
JOB_TYPE_BYTES, NAME_BYTES = 64, 128
_DELETED = "previously created and deleted"


class Mirror:
    def __init__(self, study: Study, run: Run, tracking: TrackingConfig, offline: bool) -> None:
        self._study, self._run, self._folder = study, run, study.run_folder(run)
        self._tracking, self._offline = tracking, offline
        self._key = digest([study.plan.name, run.path, run.id])
        wandb_id = self._wandb_id()
        try:
            self._remote = self._open(wandb_id)
        except wandb.errors.CommError as error:
            if _DELETED not in str(error):
                raise
            # W&B keeps a deleted run's id taken, so the run starts over under another.
            wandb_id = digest([wandb_id, "deleted"])
            study.store.remember("wandb_ids", self._key, wandb_id)
            self._remote = self._open(wandb_id)
        self._remote.define_metric("eval/*", step_metric="eval/step")
        self._next_step: int = self._remote.step

    def _wandb_id(self) -> str:
        """Return the run's id at W&B. Another root trains its own run of this name, and so has another."""
        remembered = self._study.store.recall("wandb_ids", self._key)
        if remembered:
            return str(remembered)
        if any(self._study.path.glob(f"wandb/*run-*-{self._key}")):  # release 0.1 has sent it under this id
            return self._key
        return digest([self._key, Records(self._study.store).salt])

    def _open(self, wandb_id: str) -> Any:
        study, run = self._study, self._run
        if self._offline:  # there is no resuming, so the record is written anew and stays the only one
            for earlier in study.path.glob(f"wandb/offline-run-*-{wandb_id}"):
                remove(earlier)
        settings = {key: value for key, value in study.plan.settings_of(run).items() if key != "launcher"}
        return wandb.init(
            id=wandb_id,
            project=self._tracking.project,
            entity=self._tracking.entity,
            group=shortened(run.label.rpartition("/")[0], NAME_BYTES),
            name=shortened(run.label, NAME_BYTES),
            job_type=shortened(study.plan.name, JOB_TYPE_BYTES),
            config=settings | {"run_id": run.id, "run_label": run.label},
            dir=str(study.path),
            mode="offline" if self._offline else "online",
            resume=None if self._offline else "allow",
            settings=wandb.Settings(
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS)),
                console="off",
                disable_git=True,
                x_disable_stats=True,
                x_disable_meta=True,
            ),
        )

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


def shortened(name: str, most_bytes: int) -> str:
    """Return `name` with a hash for its middle if it is too long. Distinct names stay distinct."""
    whole, middle = name.encode(), f"~{digest(name)[:8]}~"
    if len(whole) <= most_bytes:
        return name
    kept = (most_bytes - len(middle)) // 2
    return whole[:kept].decode(errors="ignore") + middle + whole[-kept:].decode(errors="ignore")


def main(study_path: str, settings: str, mode: str, action: str, *run_paths: str) -> int:
    """Send the runs, and return 1 if W&B has refused any. That holds up none of the others."""
    study, tracking = Study.open(Path(study_path)), TrackingConfig.model_validate_json(settings)
    status = 0
    for run in (run for run in study.plan.runs if run.path in run_paths):
        try:
            mirror = Mirror(study, run, tracking, offline=mode == "offline")
        except wandb.errors.CommError as error:
            if "timed out" in str(error).lower():  # an outage, which every run would wait for
                raise
            print(f"{run.label}: {error}", file=sys.stderr)
            status = 1
            continue
        # The supervisor closes standard input when its job is over, and so does its death.
        while action == "follow" and not select.select([sys.stdin], [], [], FOLLOW_SECONDS)[0]:
            mirror.send_steps()
        mirror.send_steps()
        if action == "results" and is_finished(study, run):
            mirror.send_results()
        mirror.close()
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
