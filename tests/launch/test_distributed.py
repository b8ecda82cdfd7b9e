import importlib.util
import socket

import pytest

import ablate
from tests.launch import faults
from tests.project import TOY, metrics, weights

pytestmark = pytest.mark.slow

WITNESS = """
def witness(prompts, completions, trainer_state, log_metric):
    if hasattr(log_metric, "__self__"):  # in training
        with open(f"prompts-{os.environ.get('WORLD_SIZE', 1)}.txt", "a") as seen:
            seen.write("".join(f"{trainer_state.global_step}:{prompt} " for prompt in prompts))
        import psutil

        with open("listening.txt", "a") as listening:
            agent = [psutil.Process().parent()] * ("WORLD_SIZE" in os.environ)
            sockets = [s for process in (psutil.Process(), *agent) for s in process.net_connections()]
            listening.write("".join(f"{s.laddr.ip} " for s in sockets if s.status == "LISTEN"))
    return [None] * len(completions)
"""


def test_two_processes_train_resume_and_evaluate(project):
    project.add_rewards(faults.SOURCE + WITNESS)
    run = (*TOY, "launcher=accelerate", "launcher.processes=2")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MASTER_PORT": str(taken.getsockname()[1]), "MASTER_ADDR": "127.0.0.1"}
        unbroken = project.start(*run, "root=unbroken", env=env)
        single = project.start(*TOY, "root=single", "launcher.slots=1")
        assert [(process.communicate(), process.returncode)[1] for process in (unbroken, single)] == [0, 0]
        prompts = [sorted((project.path / f"prompts-{n}.txt").read_text().split()) for n in (1, 2)]
        assert prompts[0] == prompts[1]
        assert set((project.path / "listening.txt").read_text().split()) == {"127.0.0.1"}

        faults.arm(project, "die", step=4)
        project.run(*run, env=env)
    (resumed,), (whole,) = project.folders().values(), project.folders("../unbroken/study").values()
    assert (resumed.record().attempts, resumed.provenance()["numerics"]["processes"]) == (2, 2)
    assert "Going on from step 2" in resumed.log.read_text()
    assert (metrics(resumed), weights(resumed)) == (metrics(whole), weights(whole))
    assert project.summary()["arms"][0]["n"] == 1
    assert not project.processes()


PLANTED = """
from trl import GRPOTrainer

def planted(completions, answer, episodes):
    return [(truth + 1) * episode.sample**2 for truth, episode in zip(answer, episodes)]

def _recording(trainer, model, inputs, loss=GRPOTrainer._compute_loss):
    with open(f"advantages-{os.environ.get('WORLD_SIZE', 1)}.txt", "a") as seen:
        for ids, mask, value in zip(inputs["prompt_ids"], inputs["prompt_mask"], inputs["advantages"]):
            seen.write(f"{trainer.state.global_step} {ids[mask.bool()].tolist()} {value.item()}\\n")
    return loss(trainer, model, inputs)

GRPOTrainer._compute_loss = _recording
"""


def test_two_processes_give_the_advantages_that_one_does(project):
    """The rewards follow from the row alone, and the batch's SD needs the groups of both processes."""
    project.write("rewards.py", "import os\n" + PLANTED)
    run = (*TOY, "advantage=batch", "train.keep_trajectories=true")
    project.run(*run, "root=one")
    project.run(*run, "root=two", "launcher=accelerate", "launcher.processes=2")
    one, two = (sorted((project.path / f"advantages-{n}.txt").read_text().splitlines()) for n in (1, 2))
    assert one == two
    assert len({line.rpartition(" ")[2] for line in one}) > 8
    columns = ["step", "group", "id", "sample", "components.planted", "advantage"]
    kept = [ablate.load("study", project.path / root).trajectories()[columns] for root in ("one", "two")]
    assert kept[0].equals(kept[1]) and len(kept[0]) == 32


@pytest.mark.soak
def test_two_processes_refill_their_groups_as_one_does(project):
    project.write("rewards.py", "import os\n" + PLANTED.replace("(truth + 1)", "truth % 2"))
    run = (*TOY, "train.refill_groups=true")
    project.run(*run, "root=one")
    project.run(*run, "root=two", "launcher=accelerate", "launcher.processes=2")
    one, two = (sorted((project.path / f"advantages-{n}.txt").read_text().splitlines()) for n in (1, 2))
    assert one == two and len(one) == 32 and not any(line.endswith(" 0.0") for line in one)


@pytest.mark.parametrize(
    "layout", [(), ("launcher.accelerate=zero3", "launcher.processes=2")], ids=["zero2", "zero3"]
)
def test_deepspeed_trains_resumes_and_evaluates(project, require, layout):
    require(importlib.util.find_spec("deepspeed"), "DeepSpeed is not installed")
    run = (*TOY, "launcher=deepspeed", "launcher.slots=1", *layout)
    run += ("train.trl={beta:0.1,sync_ref_model:true,ref_model_sync_steps:1}",)
    project.run(*run, "root=unbroken")
    faults.arm(project, "die", step=4)
    project.run(*run)
    (resumed,), (whole,) = project.folders().values(), project.folders("../unbroken/study").values()
    assert list(resumed.checkpoint(2).path.glob("global_step2/*optim_states.pt"))
    assert "Going on from step 2" in resumed.log.read_text()
    assert (metrics(resumed), weights(resumed)) == (metrics(whole), weights(whole))
    assert project.summary()["arms"][0]["n"] == 1
