"""Hands one script to sbatch, so that no job is queued without a record, and tries requests beforehand."""

import math
import re
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ablate.launch.backends.base import QueueUnreachable
from ablate.launch.backends.slurm import queue
from ablate.launch.backends.slurm.commands import PATIENCE_SECONDS, Refusal, attempts, call_once, says_full
from ablate.launch.backends.slurm.reasons import explain, is_for_ever
from ablate.launch.backends.slurm.scripts import COLLECT, minutes, script
from ablate.launch.backends.slurm.site import OVERRULED, VARIABLES, Site
from ablate.launch.environment import outside_slurm_job
from ablate.spec.errors import UserError
from ablate.spec.launcher import require_one_line
from ablate.store.files import write_text
from ablate.store.launches import Array, Launch, Submission

_ACCEPTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE)
REASON_SECONDS = 4  # how long SLURM may take to say why a new job waits
TRIAL_MINUTES = 10  # how long a trial job may wait
_STAGE_NAMES = {"warm_start": "the warm start", "train": "training", "evaluate": "evaluation"}


@dataclass
class Sbatch:
    launch: Launch
    site: Site
    patience: float = PATIENCE_SECONDS

    def submit(self, stage: str, allocations: list[list[str]], after: list[str]) -> list[Submission]:
        """Queue an array with these jobs in each allocation, or raise `Refusal` or `QueueUnreachable`."""
        launch, site = self.launch, self.site
        name = f"{stage}-{uuid.uuid4().hex[:12]}"
        path = launch.log_folder() / f"{name}.sh"
        write_text(path, self._script(stage, after, name, len(allocations)))
        clusters = (site.cluster or site.clusters(launch.order.launcher) or "").split(",")
        places = [None if cluster in ("", "all") else cluster for cluster in clusters]
        launch.add_array(name, Array(stage=stage, allocations=allocations, after=after, clusters=places))
        for is_last in attempts(self.patience):
            try:
                job, cluster = _accepted(self._call(path))
                site.cluster = site.cluster or cluster
                return launch.add_submissions(name, job, site.cluster)
            except Refusal:
                launch.forget_array(name)
                path.unlink()
                raise
            except QueueUnreachable:  # the controller may have queued it, and lost its answer
                adopted = self._adopted(name)
                if adopted:
                    site.cluster = adopted[0].cluster
                    return adopted
                if is_last:
                    raise
        raise AssertionError("the last attempt raises")

    def _adopted(self, name: str) -> list[Submission]:
        try:
            return queue.Queue(self.patience).adopt(self.launch, name)
        except Refusal as error:  # squeue's, which does not say that the job was refused
            raise QueueUnreachable(str(error)) from None

    def require_grantable(self, stages: list[str]) -> None:
        """Raise `UserError` for a request that the site can never grant. Drop defaults that it refuses."""
        site, launcher = self.site, self.launch.order.launcher
        if site.most_minutes and minutes(launcher) > site.most_minutes[0]:
            most, whose = site.most_minutes
            key = "launcher.sbatch.time" if launcher.sbatch.get("time") else "launcher.timeout_min"
            raise UserError(
                f"{whose} allows a job {most:g} minutes, and {key} asks for {minutes(launcher):g}; "
                f"set {key}={int(most)}, and longer runs save and go on in the next allocation"
            )
        for stage in stages:
            refusal = self._refusal(stage)
            if refusal and site.share:
                site.share = None  # then the site decides
                refusal = self._refusal(stage)
            if refusal:
                raise UserError(refused(stage, refusal))
        refusal = self._refusal(COLLECT)
        site.collector_needs_gpu = bool(refusal) and not launcher.cpu_sbatch and launcher.gpus_per_run != 0
        if refusal and (not site.collector_needs_gpu or self._refusal(COLLECT)):
            raise UserError(refused(COLLECT, refusal))

    def _refusal(self, stage: str) -> Refusal | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trial.sh")
            options = self._script(stage, [], "trial", 1).partition("\nexport ")[0]
            path.write_text(f"{options}\ntrue\n")
            try:
                self._try(path)
            except Refusal as refusal:
                return None if says_full(refusal) else refusal
            except QueueUnreachable:  # the submission itself will tell
                return None
        return None

    def _try(self, idle_script: Path) -> None:
        try:
            self._call(idle_script, "--test-only")
            return
        except Refusal as refusal:
            if "configuration is not available" not in str(refusal):
                raise
        # It says so too while all nodes are drained. A real job is accepted then, and is given a reason.
        # It has no record, so SLURM must remove it by itself should this command not get to.
        deadline = math.ceil(minutes(self.launch.order.launcher)) + TRIAL_MINUTES
        quiet = ("--output=/dev/null", "--error=/dev/null", "--mail-type=NONE")
        try:
            job, cluster = _accepted(self._call(idle_script, *quiet, f"--deadline=now+{deadline}minutes"))
        except Refusal:  # the deadline may be the cause, as with `--begin`
            job, cluster = _accepted(self._call(idle_script, *quiet))
        try:
            reason = self._reason(job, cluster)
        finally:
            with suppress(QueueUnreachable):
                queue.cancel([Submission(slurm_job=job, stage="trial", jobs=[], cluster=cluster)])
        if reason and is_for_ever(reason):
            raise Refusal(f"it would be pending for ever ({reason})")

    def _reason(self, job: str, cluster: str | None) -> str | None:
        """Return why a new job waits, or None if SLURM does not say."""
        with suppress(QueueUnreachable):  # an error of squeue's is no refusal of the job
            for _ in attempts(REASON_SECONDS):
                listed = queue.Queue(self.patience).jobs(cluster).get(job)
                if not listed:
                    return None
                if is_for_ever(listed.reason) or explain(listed.reason):
                    return listed.reason
        return None

    def _script(self, stage: str, after: list[str], name: str, size: int) -> str:
        launch, study = self.launch, self.launch.study
        require_one_line("root", str(study.store.root))
        words = [str(study.path), launch.path.name, name]
        return script(
            launch.order.launcher, self.site, study.path.name, stage, after, words, launch.log_folder(), size
        )

    def _call(self, path: Path, *options: str) -> str:
        environment = {n: v for n, v in outside_slurm_job().items() if n not in (*VARIABLES, *OVERRULED)}
        return call_once("sbatch", *options, str(path), environment=environment)


def refused(stage: str, refusal: Exception) -> str:
    words = str(refusal).removeprefix("sbatch failed: ")
    if stage == COLLECT:
        return (
            f"SLURM refuses the job that makes the table: {words}; set options for that job in "
            "launcher.cpu_sbatch"
        )
    return f"SLURM refuses the job for {_STAGE_NAMES[stage]}: {words}; check the launcher's settings"


def _accepted(output: str) -> tuple[str, str | None]:
    """Return the job and any cluster that sbatch has named. A site may print a notice around them."""
    found = _ACCEPTED.findall(output)
    if not found:
        raise QueueUnreachable(f"sbatch printed no job id: {' '.join(output.split())[:200]}")
    return found[-1][0], found[-1][1] or None
