"""Real studies that end in a decision. The toy policy is paid for beginning with a 1."""

import subprocess

import pytest

from ablate.report.build import Report
from ablate.report.selection import View
from ablate.scheduling.scheduler import needs_of
from ablate.store.study import META
from tests.jobs import execute_needed
from tests.launch.cluster import start_cluster
from tests.project import TOY, wait_until, weights

__all__ = ["start_cluster"]
pytestmark = pytest.mark.slow

REWARDS = """
def ones(completions, **kwargs):
    return [float(text.startswith("1")) for text in completions]

def idle(completions, **kwargs):
    return [1.0] * len(completions)
"""
STUDY = (
    *TOY,
    "eval.metric=ones",
    "eval.temperature=1",
    "eval.samples=4",
    "eval.batch_size=128",
    "task.max_completion_length=1",
)
STUDY += ("train.max_steps=12", "train.save_steps=12", "train.prompts_per_step=4", "train.num_generations=8")


@pytest.fixture
def project(project):
    project.write("rewards.py", REWARDS)
    for name, first in (("test", 3), ("dev", 40)):
        rows = [{"question": f"{a}+3=", "answer": a + 3} for a in range(first, first + 32)]
        project.write_rows(f"{name}.jsonl", rows)
    return project


def verdicts(summary):
    return {arm["name"]: arm["vs_baseline"]["verdict"] for arm in summary["arms"] if arm["vs_baseline"]}


LEAVE_ONE_OUT = (*STUDY, "train.learning_rate=1e-2", "design=leave_one_out", "decide.margin=0.15")


@pytest.fixture
def unbroken(project, preflight_in_process):
    """The staged study, one job after the other under a root of its own."""
    study = project.plan(*LEAVE_ONE_OUT, "root=unbroken")
    execute_needed(study)
    return outcome(study)


def outcome(study):
    """Each comparison, and the weights of every run that was begun."""
    begun = [run for run in study.plan.runs if study.run_folder(run).path.exists()]
    arms = Report.of(study, View()).summary["arms"]
    return {arm["name"]: arm["vs_baseline"] for arm in arms}, {
        r.label: weights(study.run_folder(r)) for r in begun
    }


def test_an_idle_component_can_go_and_a_needed_one_cannot_also_when_killed_at_each_look(project, unbroken):
    comparisons, runs = unbroken
    assert (comparisons["no_idle"]["verdict"], comparisons["no_ones"]["verdict"]) == ("equivalent", "worse")
    assert 9 < len(runs) < 48

    def looks():
        return [
            course.look and course.look.seeds
            for course in needs_of(project.study()).standing().courses.values()
        ]

    seen, kills = [None, None], 0
    while (command := project.start(*LEAVE_ONE_OUT, stdout=subprocess.DEVNULL)).poll() is None:
        wait_until(lambda: (project.root / "study" / META).exists() or command.poll() is not None)
        wait_until(lambda before=seen: looks() != before or command.poll() is not None)
        if looks() == seen:
            break
        seen, kills = looks(), kills + 1
        while project.processes():
            project.kill_leftovers()
        command.communicate()
    assert command.wait() == 0, command.communicate()
    assert kills >= 2
    assert outcome(project.study()) == unbroken


def test_slurm_takes_the_looks_with_nobody_watching(project, unbroken, start_cluster):
    cluster = start_cluster()
    on_slurm = (
        "launcher=slurm",
        "train.device=cpu",
        "launcher.jobs_per_allocation=5",
        "launcher.cpus_per_task=1",
    )
    project.run(*LEAVE_ONE_OUT, *on_slurm, "--detach")
    wait_until((project.root / "study" / "report.html").exists, seconds=600, what="the table")
    wait_until(lambda: not cluster.jobs())
    assert verdicts(project.summary()) == {"no_ones": "worse", "no_idle": "equivalent"}
    assert outcome(project.study()) == unbroken


def test_an_arm_that_wins_by_its_rewards_scale_alone_does_not_win_with_tune(project, preflight_in_process):
    # Without Adam, clipping or a division by the SD, a reward's scale is a learning rate.
    scaled = (*STUDY, "reward.weights.ones=1,10", "advantage=unscaled", "train.trl.optim=sgd")
    scaled += ("train.trl.max_grad_norm=0", "seed=1,2,3", "eval.benchmarks.dev=dev.jsonl")
    one_rate = execute_needed(project.plan(*scaled, "train.learning_rate=0.01"))
    assert verdicts(one_rate) == {"reward.weights.ones=10": "better"}

    tuning = ("train.learning_rate=0.01,0.1,1", "tune=[train.learning_rate]")
    small, large = execute_needed(project.plan(*scaled, *tuning))["arms"]
    rates = [float(arm["tuning"]["chosen"]["train.learning_rate"]) for arm in (small, large)]
    assert rates[0] == pytest.approx(10 * rates[1])
    outcome = large["vs_baseline"]["verdict"] or large["vs_baseline"]["no_verdict"]
    assert outcome in ("inconclusive", "zero variance") and large["n"] == 3  # all six runs may score 1
    assert large["vs_baseline"]["delta"] == pytest.approx(0, abs=0.02)
