import os
import random
import re
import shutil
import subprocess
import time
from collections import Counter

import psutil
import pytest

from tests.launch import faults
from tests.project import TOY, metrics, wait_until, weights

pytestmark = pytest.mark.slow

RUN = (*TOY, "launcher.slots=1", "train.max_steps=8")
VICTIMS = ("worker", "launcher", "worker", "slot", "worker", "everything", *["worker"] * 6)


def only(project):
    (folder,) = project.folders().values()
    return folder


def test_a_kill_a_stall_and_running_out_of_memory_are_all_survived(project):
    for kind, step in (("die", 2), ("hang", 4), ("memory", 7)):
        faults.arm(project, kind, step)
    output = project.run(*RUN, "launcher.stall_minutes=0.25").stdout
    assert faults.step_numbers(project) == [1, 2, 1, 2, 3, 4, 3, 4, 5, 6, 7, 7, 8]
    killed, stalled, out_of_memory = re.findall("continues after this problem: (.*)", output)
    assert ("SIGKILL" in killed, "out of memory" in out_of_memory) == (True, True)
    assert stalled == "no progress for 0.25 minutes; the component fault was running"
    assert re.findall(r"Attempt (.) ended: (.*)", only(project).log.read_text()) == [
        ("1", killed),
        ("2", stalled),
    ]
    assert only(project).provenance()["numerics"]["activation_checkpointing"]
    assert "numerics_changed" not in project.summary()["runs"][0]["flags"]
    assert {len(folder.read_metrics()) for folder in project.folders().values()} == {8}


def test_running_out_of_memory_is_not_retried_with_another_objective(project):
    faults.arm(project, "memory", step=1)
    objective = "train.trl={loss_type:bnpo,activation_checkpointing:true}"
    assert "set train.micro_batch=" in project.run(*RUN, objective, status=1).stdout
    assert only(project).record().attempts == 1


def test_kills_are_retried_a_bounded_number_of_times_and_exceptions_never(project):
    always = faults.arm(project, "die", step=3, once=False)
    assert "killed by SIGKILL" in project.run(*RUN, "launcher.retries=2", status=1).stdout
    assert faults.step_numbers(project) == [1, 2, 3, 3, 3]
    always.unlink()
    faults.arm(project, "raise", step=6)
    assert "the judge is down" in project.run(*RUN, status=1).stdout
    project.run(*RUN)
    assert faults.step_numbers(project)[5:] == [3, 4, 5, 6, 5, 6, 7, 8]


def test_attempts_are_spawned_as_they_are_on_a_gpu(project):
    faults.arm(project, "die", step=4)
    project.run(*RUN, "launcher.worker=spare")
    assert faults.step_numbers(project) == [1, 2, 3, 4, 3, 4, 5, 6, 7, 8]
    wait_until(lambda: not project.processes(), seconds=10)


def test_a_diverged_run_is_not_tried_again(project):
    for _ in range(2):
        project.run(*RUN, "train.learning_rate=1e30", status=1)
        assert project.summary()["runs"][0]["state"] == "diverged"
    assert only(project).record().attempts == 1


@pytest.fixture
def small_disk(project, require):
    project.root.mkdir()
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", project.root], capture_output=True
    )
    require(mounted.returncode == 0, "mounting a small file system needs root")
    yield project.root
    project.kill_leftovers()
    subprocess.run(["umount", "--lazy", project.root], check=True)


def test_a_full_disk_stops_the_run_and_damages_nothing(project, small_disk):
    hold = faults.arm(project, "hold", step=4, once=False)
    command = project.start(*RUN)
    wait_until(lambda: 4 in faults.step_numbers(project))
    with pytest.raises(OSError, match="No space"), (small_disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    hold.unlink()
    output, errors = command.communicate()
    assert (command.returncode, "Traceback" in errors) == (1, False)
    assert "the disk is full" in output + errors
    assert [(c.step, c.damage()) for c in only(project).checkpoints()] == [(2, None)]

    (small_disk / "filler").unlink()
    project.run("-m", *RUN, "root=unbroken")
    project.run(*RUN)
    assert weights(only(project)) == weights(*project.folders("../unbroken/study").values())


def test_chaos(project):
    """SIGKILL for a random process at a random moment. Set CHAOS_KILLS for a longer version."""
    kills, rng = int(os.environ.get("CHAOS_KILLS", 6)), random.Random(0)
    # 8 prompts, 2 a step: an epoch ends every fourth step, and the weights change after the tenth.
    sweep = ("-m", *TOY, "reward.weights.brevity=0,1", "seed=1,2", "launcher.slots=2", "launcher.retries=99")
    sweep += (
        f"train.max_steps={12 + kills}",
        "curriculum.components=[fault]",
        "curriculum.steps=10",
        "eval.every=6",
    )
    project.run(*sweep, "root=unbroken")

    unbroken, victims = project.folders("../unbroken/study"), []
    faults.arm(project, "drag", once=False)
    while len(victims) < kills:  # from the start again, should the sweep end too soon
        shutil.rmtree(project.root, ignore_errors=True)
        harass(project, sweep, victims, kills, rng)
        project.run(*sweep)
        for label, folder in project.folders().items():
            assert metrics(folder) == metrics(unbroken[label])
            assert weights(folder) == weights(unbroken[label])
        assert project.summary() == project.summary("../unbroken/study")
    assert len({seen["pid"] for seen in faults.steps(project)}) > 2 * len(unbroken) + kills / 3
    print(f"{len(victims)} kills:", Counter(victims))


def harass(project, sweep, victims, kills, rng):
    command = project.start(*sweep)
    while len(victims) < kills and command.poll() is None:
        played = len(faults.steps(project))
        wait_until(lambda: len(faults.steps(project)) > played or command.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.3))
        kind = VICTIMS[len(victims) % len(VICTIMS)]
        if kill(kind, command, project, rng):
            victims.append(kind)
            if kind in ("launcher", "everything"):
                command.communicate()
                command = project.start(*sweep)
    command.communicate()


def kill(kind, command, project, rng):
    """Whether there was such a process to kill."""
    holders = [holder for folder in project.folders().values() if (holder := folder.claims.holder())]
    busy = [holder.processes for holder in holders if [p.alive() for p in holder.processes] == [True] * 2]
    if not busy:
        return False
    slot, worker = rng.choice(busy)
    chosen = {"worker": [worker.pid], "slot": [slot.pid], "launcher": [command.pid]}.get(kind)
    try:
        for process in map(psutil.Process, chosen) if chosen else ():
            process.kill()
    except psutil.NoSuchProcess:
        return False
    if kind == "everything":
        project.kill_leftovers()
    return True
