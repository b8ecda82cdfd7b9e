"""Planning fetches what jobs need, and jobs then do without the hub."""

import json
import socket

import pytest

from ablate.spec.errors import UserError
from ablate.store.models import Hub
from ablate.store.root import Store
from tests.project import TOY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K_REWARDS = """
import re

def correct(completions, answer, **kwargs):
    truths = [solution.rpartition("#### ")[2] for solution in answer]
    return [float(re.findall(r"\\d+", text)[-1:] == [truth]) for text, truth in zip(completions, truths)]

def brevity(completions, **kwargs):
    return [-len(text) / 100 for text in completions]
"""


@pytest.fixture
def no_hub(tmp_path):
    """An address of ours at which nothing answers."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


def test_what_cannot_be_fetched_is_named(project, no_hub):
    env = no_hub | {"HF_HUB_OFFLINE": "1"}
    refusal = project.run("task=toy", "model=acme/absent", status=2, env=env).stderr
    assert "acme/absent is not a local folder, and neither the hub nor its cache has it" in refusal
    assert (
        "acme/sums is not a local file" in project.run(*TOY, "task.data=acme/sums", status=2, env=env).stderr
    )


def test_a_data_set_is_fetched_once_and_then_pinned(project, tmp_path, monkeypatch):
    """`datasets` takes a folder of the same name for the hub's repository, which stands in for it here."""
    repository = tmp_path / "acme" / "sums"
    repository.mkdir(parents=True)
    for split in ("train", "test"):
        (repository / f"{split}.jsonl").write_text((project.path / f"{split}.jsonl").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    settings = (*TOY, "task.data=acme/sums", "task.eval_data=acme/sums", "train.epochs=1")
    (run,) = project.plan(*settings).plan.runs
    assert run.steps == 8 / 2
    (repository / "train.jsonl").unlink()
    assert project.plan(*settings).plan.runs == [run]


@pytest.mark.slow
def test_a_real_model_trains_on_real_data_with_the_hub_out_of_reach(project, shared_data, require, no_hub):
    hub = Hub(Store(project.root))
    try:
        commit = hub.pin(MODEL)
        hub.model(MODEL, commit, weights=True)
    except UserError as error:
        require(False, str(error))
    project.write("rewards.py", GSM8K_REWARDS)
    data = (f"task.data={shared_data}/gsm8k/train.jsonl", f"task.eval_data={shared_data}/gsm8k/test.jsonl")
    sizes = ("train.max_steps=1", "train.prompts_per_step=1", "train.num_generations=2", "eval.limit=2")
    project.run(
        "task=toy",
        "model=smollm2_135m",
        "name=study",
        *data,
        *sizes,
        "train.threads=1",
        "launcher.slots=1",
        env=no_hub,
    )
    (folder,) = project.folders().values()
    adapter = json.loads((folder.final / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (MODEL, commit)
    assert project.summary()["arms"][0]["n"] == 1
