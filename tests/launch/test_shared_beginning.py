"""Runs that share a beginning, with the real command: on slots, in two processes, and on SLURM."""

import pytest

from ablate.dependencies.records import Records
from tests.launch import faults
from tests.launch.cluster import ON_SLURM, start_cluster, submissions  # noqa: F401
from tests.project import TOY, metrics, wait_until, weights

pytestmark = [pytest.mark.slow, pytest.mark.soak]

# The weight of `fault`, which is noise, rises after step 3, 4 or 5.
PARTING = ("-m", "train.max_steps=6", "curriculum.components=[fault]")
FIRST, SECOND, THIRD = (f"curriculum.steps={step}/seed42" for step in (5, 3, 4))
READS_EARLY = """
def early(completions, trainer_state):
    value = float(Path("ear" + "ly.txt").read_text()) if trainer_state.global_step == 1 else 0
    return [value] * len(completions)
"""


def alone(project, *words):
    """Return the run whose weight rises after step 3, trained by itself."""
    project.run(*PARTING, *words, "curriculum.steps=3", "root=alone")
    (folder,) = project.folders("../alone/study").values()
    return folder


def test_followers_outlive_the_failure_of_their_leader(project):
    project.add_rewards(faults.SOURCE + READS_EARLY)
    project.write("early.txt", "0")
    sweep = (*PARTING, *TOY, "curriculum.steps=5,3,4", "launcher.slots=2", "eval.every=2")
    assert "11 steps in place of 18" in " ".join(project.run(*sweep, "--dry_run").stdout.split())

    hold = faults.arm(project, "hold", step=3, once=False)
    command = project.start(*sweep)
    wait_until(lambda: (project.path / "steps.jsonl").exists() and 3 in faults.step_numbers(project))
    assert f"waits for step 4 of {FIRST}" in project.run("status", "study", env={"COLUMNS": "200"}).stdout
    folders = project.folders()
    faults.arm(project, "raise", step=4)  # the leader gets there first, since the follower must load
    hold.unlink()
    command.communicate(timeout=600)

    assert [folders[label].state() for label in (FIRST, SECOND, THIRD)] == ["failed", "done", "done"]
    assert folders[THIRD].provenance()["shared"] == {"run": folders[SECOND].path.name, "step": 3}
    assert f"steps 1 to 3 from {FIRST}" in project.run("status", "study", env={"COLUMNS": "200"}).stdout
    whole = alone(project, *TOY)
    assert (weights(folders[SECOND]), metrics(folders[SECOND])) == (weights(whole), metrics(whole))
    assert [checkpoint.step for checkpoint in folders[SECOND].checkpoints()] == [2, 4, 6]
    study = project.study()
    journals = (Records(study.store).entries(run.id) for run in study.plan.runs)
    assert all("early.txt" in [name for _, name, _ in journal] for journal in journals)
    assert all(study.is_evaluated(run, cell) for run in study.plan.runs[1:] for cell in run.cells)


def test_two_processes_share_a_beginning(project):
    project.add_rewards(faults.SOURCE)
    words = (*TOY, "launcher=accelerate", "launcher.processes=2")
    project.run(*PARTING, *words, "curriculum.steps=5,3")
    follower, whole = project.folders()[SECOND], alone(project, *words)
    assert follower.provenance()["shared"]["step"] == 3
    assert (weights(follower), metrics(follower)) == (weights(whole), metrics(whole))


def test_on_slurm_a_follower_is_submitted_once_its_checkpoint_exists(project, start_cluster):  # noqa: F811
    start_cluster()
    project.add_rewards(faults.SOURCE)
    hold = faults.arm(project, "hold", step=4, once=False)
    project.run(*PARTING, *ON_SLURM, "curriculum.steps=5,3", "train.save_steps=6", "--detach")
    assert [entry.stage for entry in submissions(project)] == ["warm_start", "train", "collect"]
    leader, follower = project.folders().values()
    wait_until(lambda: faults.step_numbers(project).count(4) == 2, seconds=400)
    assert leader.claims.holder().slurm_job != follower.claims.holder().slurm_job
    hold.unlink()
    wait_until(lambda: (project.root / "study" / "ablation_summary.json").exists(), seconds=400)
    assert sorted(faults.step_numbers(project)) == [1, 2, 3, 4, 4, 5, 5, 6, 6]
    assert [[c.step for c in folder.checkpoints()] for folder in (leader, follower)] == [[6], [6]]
