"""The memory decides on activation checkpointing, unless the user does, and no result depends on it."""

import pytest

from ablate.planning.memory.estimate import Device, Workload, estimate
from ablate.store.jobs import JobRecord
from ablate.trainers import recomputation
from ablate.trainers.batches import smaller_sizes
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import weights
from tests.tiny_models import save_model
from tests.trainers.short_runs import noisy_rewards

pytestmark = pytest.mark.usefixtures("preflight_in_process")
KEY, AMPLE, SCARCE = recomputation.KEY, 2**40, 2**10


@pytest.fixture
def plan(project):
    noisy_rewards(project)
    words = ("task=toy", f"model={save_model(project.path / 'model')}", "model.lora=true", "train.threads=1")
    return lambda *more: project.planned(
        *words, "train.prompts_per_step=2", "train.learning_rate=0.01", *more
    )


@pytest.fixture
def train(plan, monkeypatch):
    """Returns the folder of a run on a machine with this memory, and whether its model recomputed."""
    play_batch, seen = EpisodeTrainer.play_batch, []

    def playing(trainer):
        seen.append(trainer.model.is_activation_checkpointing)
        return play_batch(trainer)

    monkeypatch.setattr(EpisodeTrainer, "play_batch", playing)

    def run(memory, steps, *more):
        monkeypatch.setattr(recomputation, "share_of_main_memory", lambda threads: memory)
        (folder,) = execute(plan(f"train.max_steps={steps}", *more).study)
        assert folder.provenance()["numerics"][KEY] == seen[-1]
        return folder, seen[-1]

    return run


def test_it_follows_the_memory_stays_on_and_changes_no_bit(train):
    unbroken, recomputed = train(AMPLE, 3, "root=unbroken")
    assert not recomputed and all(record["grad_norm"] for record in unbroken.read_metrics())
    stages = [train(memory, steps) for memory, steps in ((AMPLE, 1), (SCARCE, 2), (AMPLE, 3))]
    assert [recomputed for _, recomputed in stages] == [False, True, True]
    resumed = stages[-1][0]
    assert (resumed.path.name, weights(resumed)) == (unbroken.path.name, weights(unbroken))
    assert resumed.provenance()["numerics_changed"] == []


@pytest.mark.parametrize(
    ("setting", "memory", "expected"),
    [(f"{KEY}=true", AMPLE, True), ("gradient_checkpointing=false", SCARCE, False)],
)
def test_the_user_decides_first(train, setting, memory, expected):
    assert train(memory, 1, f"train.trl.{setting}")[1] == expected


def test_the_plan_holds_the_estimate_without_checkpointing(plan):
    (arm,), (without,) = plan().arms, plan(f"train.trl.{KEY}=false").arms
    work = Workload(without.config, arm.frozen.facts.architecture, arm.frozen.facts.longest_prompt)
    devices = {"cpu": Device(AMPLE, False, False), "gpu": Device(AMPLE, False), "gpu_bf16": Device(AMPLE)}
    phases = {kind: estimate(work, device).phases["loss"] for kind, device in devices.items()}
    expected = {kind: sum(parts.values()) - parts.get("vLLM", 0) for kind, parts in phases.items()}
    assert (arm.frozen.setup.loss_bytes, without.frozen.setup.loss_bytes) == (expected, {})


def test_running_out_of_memory_turns_it_on_before_anything_shrinks(plan):
    config, used = plan().arms[0].config, {KEY: False, "micro_batch": 8, "rollout_rows": 8}
    for dependence in (None, "bnpo"):
        changes = smaller_sizes(config, "train", JobRecord(), used, dependence)
        assert changes.keys() == {"state", "error", KEY} and changes["state"] == "pending"
    retried = JobRecord(**changes)
    attempts = JobRecord(), retried, JobRecord(crashes=1)
    assert [recomputation.recomputes(config, job, {}, 1, AMPLE) for job in attempts] == [False, True, True]
    assert smaller_sizes(config, "train", retried, used | {KEY: True}, None)["micro_batch"] == 4
    assert KEY not in smaller_sizes(config, "train", JobRecord(failed_in_rollouts=True), used, None)
    refusing = plan(f"train.trl.{KEY}=false").arms[0].config
    assert smaller_sizes(refusing, "train", JobRecord(), used, None)["micro_batch"] == 4


def test_the_limits_of_an_allocation_are_read(project):
    groups = project.write("cgroup", "0::/job/step\n4:memory:/old\n3:cpu:/job\n")
    for name, limit in {
        "job/step/memory.max": "max",
        "job/memory.max": "700",
        "cpu/job/memory.max": "1",
    }.items():
        project.write(f"sys/{name}", limit)
    project.write("sys/memory/old/memory.limit_in_bytes", "900\n")
    assert list(recomputation._cgroup_limits(groups, project.path / "sys")) == [700, 900]
