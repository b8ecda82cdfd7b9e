"""Each preset's architecture, and each way of training it, on a real engine."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator

from ablate.report.results import series
from ablate.rollout.loop import play
from ablate.rollout.player import Player
from ablate.rollout.policy import Policy
from ablate.rollout.runtime import Machine
from ablate.spec.errors import UserError
from ablate.tasks.loading import build_task, with_task_schema
from tests.jobs import execute
from tests.project import weights
from tests.tiny_models import PRESETS, save_model, save_preset_model

pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.usefixtures("preflight_in_process")]
ROUNDING = {"fp32": 1e-3, "bf16": 0.03}  # of a sampled token's log-probability
TIES = {"fp32": 1e-4, "bf16": 0.15}  # between two logits


def model_of(project, preset="qwen2_5_3b"):
    words = [f"model={preset}", f"model.name={save_preset_model(project.path / 'model', preset)}"]
    return [*words, "train.precision=bf16"] if "qwen3_5" in preset else words  # its CPU kernel has no other


def gaps(folder):
    """How far the sampler's log-probabilities are from the trainer's: at most, or in bf16 on average."""
    statistic = "mean" if folder.provenance()["numerics"]["precision"] == "bf16" else "max"
    return [gap for _, gap in series(folder.read_metrics(), f"sampling/sampling_logp_difference/{statistic}")]


def train(study):
    """Train in this process. Afterwards another engine can start in it."""
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        with patch.object(Accelerator, "end_training"):  # it would end the process groups before vLLM can
            return execute(study, ["train"])
    finally:
        cleanup_dist_env_and_memory()


def assert_evaluated_greedily(project, study):
    """Each token that the engine picks is the best one under transformers, but for a tie in rounding."""
    execute(study, ["evaluate"])
    (run,) = study.plan.runs
    cells = [study.cell_folder(run, cell) for cell in (*run.start_cells, *run.cells)]
    assert [cell.summary().environment["backend"] for cell in cells] == ["vllm", "vllm"]

    config = with_task_schema(study.plan.config_of(run))
    task, start, machine = build_task(config.task), Policy.given(config), Machine.choose(config.train)
    rows, codec, said = task.rows(config.task.eval_data, "test"), start.load_codec(), []
    for policy in (start, start.at(study.run_folder(run).final)):
        with closing(Player(project.path)) as player:
            backend = player.backend(task, "test", policy, codec, {"temperature": 0}, 1)
            episodes = play(task, rows, 1, backend, codec)
        model = policy.load_for_generation(machine)
        for episode in episodes:
            ids = torch.tensor([episode.prompt_ids + episode.completion_ids])
            logits = model(input_ids=ids).logits[0, len(episode.prompt_ids) - 1 : -1].float()
            behind = logits.amax(-1) - logits[range(len(logits)), episode.completion_ids]
            assert (behind * torch.tensor(episode.model_mask)).max() < TIES[machine.precision]
        said.append([episode.completion_ids for episode in episodes])
    assert said[0] != said[1]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_gets_its_weights_resumes_and_is_evaluated(project, run, preset):
    words = [*run, *model_of(project, preset), "train.save_steps=1"]
    (whole,) = train(project.plan(*words, "root=unbroken"))
    records = whole.read_metrics()
    assert all(record["grad_norm"] > 0 for record in records)
    assert max(gaps(whole)) < ROUNDING[whole.provenance()["numerics"]["precision"]]
    assert whole.provenance()["numerics"]["backend"] == "vllm"

    train(project.plan(*words, "train.max_steps=2"))
    (resumed,) = train(project.plan(*words))
    assert weights(resumed) == weights(whole)

    assert_evaluated_greedily(project, project.plan(*words))


@pytest.mark.parametrize("preset", ["qwen2_5_3b", "qwen3_5_0_8b"])
def test_stale_weights_would_show(project, run, monkeypatch, preset):
    from ablate.rollout.vllm.engine import Engine

    load, loaded = Engine.load, []
    monkeypatch.setattr(Engine, "load", lambda *given: loaded or loaded.append(load(*given)))
    (folder,) = train(project.plan(*run, *model_of(project, preset)))
    first, *later = gaps(folder)
    assert first < ROUNDING["bf16"] < min(later) / 2


def test_qlora_trains_and_is_evaluated_on_its_4_bit_base(project, run):
    words = [*run, *model_of(project), "model.load_in_4bit=true"]
    (folder,) = train(project.plan(*words))
    assert max(gaps(folder)) < 0.02
    assert_evaluated_greedily(project, project.plan(*words))


def test_the_seed_and_the_temperature_reach_the_engine(project, run):
    words = [*run, *model_of(project), "train.trl.temperature=0.6", "train.max_steps=1", "seed=42,43"]
    first, other = train(project.plan(*words, "train.keep_trajectories=true"))
    assert max(gaps(first)) < 0.02
    sampled = [{str(trace["turns"]) for trace in folder.trajectories.read(1)} for folder in (first, other)]
    assert len(sampled[0] | sampled[1]) == 16


def test_a_lowered_context_ends_episodes_and_not_the_job(project, run):
    (folder,) = train(project.plan(*run, *model_of(project), "train.trl.vllm_max_model_length=18"))
    assert all(record["completions/clipped_ratio"] == 1 for record in folder.read_metrics())


def test_a_tensor_that_does_not_arrive_is_found_before_the_first_step(project, run, monkeypatch):
    from ablate.rollout.vllm import engine

    whole = engine.engine_weights
    monkeypatch.setattr(engine, "engine_weights", lambda m: (w for w in whole(m) if "o_proj" not in w[0]))
    with pytest.raises(UserError, match=r"vLLM cannot be used: it has a tensor \S+o_proj.weight"):
        train(project.plan(*run, *model_of(project)))


def test_an_architecture_without_adapters_trains_with_vllm_and_is_evaluated_without(project, run, capfd):
    save_model(project.path / "model", "gpt2", n_embd=128)
    study = project.plan(*run, "model=./model", "model.lora=true")
    assert max(gaps(*train(study))) < 0.02
    (planned,) = study.plan.runs
    planned.start_cells = []
    execute(study, ["evaluate"])
    assert study.cell_folder(planned, planned.cells[0]).summary().environment["backend"] == "transformers"
    assert "without vLLM: ValueError: GPT2LMHeadModel does not support LoRA" in capfd.readouterr().out
