"""The two places where ablate cancels a job that the user has not asked it to, on a real SLURM."""

import pytest

from ablate.launch.backends.slurm import queue
from ablate.launch.backends.slurm.sbatch import Sbatch
from ablate.launch.backends.slurm.site import Site
from ablate.planning.planner import save
from ablate.store.launches import Launch, Submission
from tests.launch.cluster import ON_SLURM, start_cluster, wrap  # noqa: F401
from tests.project import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.soak]


@pytest.fixture
def cluster(start_cluster, monkeypatch):
    started = start_cluster()
    monkeypatch.setenv("SLURM_CONF", started.env["SLURM_CONF"])
    return started


def test_only_a_pending_element_gives_way(cluster, project, monkeypatch):
    (array,) = cluster("sbatch", "--parsable", "--array=0-2", "-c4", "-o/dev/null", "--wrap", "sleep 600")
    running, middle, last = (Submission(slurm_job=f"{array}_{n}", stage="train", jobs=[]) for n in range(3))
    wait_until(lambda: cluster.jobs("--states=running") == [running.slurm_job])
    log = wrap(project, "scancel", 'SLURM_TIME_FORMAT=%s squeue -hr -o "%i %S" >>"$0.seen"')
    monkeypatch.setenv("PATH", project.env["PATH"])
    assert not queue.cancel_pending(running)
    assert queue.cancel_pending(last)
    starts = dict(line.split() for line in log.with_suffix(".seen").read_text().splitlines())
    assert int(starts[last.slurm_job]) >= int(starts[running.slurm_job]) + queue.PUT_OFF_SECONDS
    assert sorted(cluster.jobs("--states=pending,running")) == [running.slurm_job, middle.slurm_job]
    cluster("scancel", array)


def test_a_trial_job_that_cannot_be_seen_or_cancelled_is_no_refusal_and_has_an_end(
    cluster, project, monkeypatch, preflight_in_process
):
    planned = project.planned(*ON_SLURM)
    launch = Launch.create(save(planned), planned.launcher, None)
    cluster("scontrol", "update", "nodename=localhost", "state=drain", "reason=repair")
    for command in ("squeue", "scancel"):
        monkeypatch.setenv("PATH", "/usr/bin:/bin")
        wrap(project, command, "echo 'Access denied' >&2; exit 1")
    monkeypatch.setenv("PATH", project.env["PATH"])
    assert Sbatch(launch, Site.unasked())._refusal("train") is None
    (deadline,) = (word for word in cluster("scontrol", "show", "job") if word.startswith("Deadline="))
    assert deadline != "Deadline=N/A"
