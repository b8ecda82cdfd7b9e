"""Whole commands on a real engine: the built-in task of several turns, on the model that it warm-starts."""

import ipaddress
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from ablate.report.results import series
from tests.tiny_models import save_model, save_preset_model

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

# vLLM's kernels take no smaller heads.
MODEL = ("model.scratch.heads=2", "warm_start.steps=300", "eval.limit=64")
STUDY = (*MODEL, "train.max_steps=4", "eval.every=2", "train.learning_rate=1e-3", "name=study")
VLLM = "train.trl.use_vllm=true"


def watched(project, *words):
    """Run a command. Return the most engines that trained at once, and every address that was listened on."""
    command, most, addresses = project.start(*words), 0, set()
    while command.poll() is None:
        for process in project.processes():
            with suppress(psutil.Error):
                addresses |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN"}
        runs = project.root.glob(".store/runs/*/training.log")
        training = [
            log for log in runs if "with vLLM" in log.read_text() and not (log.parent / "final").exists()
        ]
        most = max(most, len(training))
        time.sleep(0.3)
    assert command.returncode == 0, command.communicate()
    return most, addresses


def traces(project, backend="vllm"):
    study, found = project.study(), {}
    for run in study.plan.runs:
        for cell in (*run.start_cells, *run.cells):
            assert study.cell_folder(run, cell).summary().environment["backend"] == backend
            found[run.label, cell.step] = list(study.cell_folder(run, cell).traces())
    return found


def traces_without_vllm(project):
    """Evaluate the same checkpoints again."""
    shutil.rmtree(project.root / ".store" / "evals")
    project.run("eval", "study", "train.fast.vllm=false")
    return traces(project, "transformers")


def logged(folder, name):
    """A figure of the sampler, in each step that has a gradient."""
    return [value for _, value in series(folder.read_metrics(), f"sampling/{name}")]


def engine_starts(project):
    return sum(log.count("engine took") for log in project.logs())


def test_two_slots_train_in_full_and_with_lora_and_evaluate_as_the_plain_path_does(project):
    most, addresses = watched(project, "-m", *STUDY, VLLM, "model.lora=false,true", "launcher.slots=2")
    assert most == 2 and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert not project.processes()
    for folder in project.folders().values():
        records = folder.read_metrics()
        assert folder.record().attempts == 1 and folder.provenance()["numerics"]["backend"] == "vllm"
        assert sum(record["grad_norm"] > 0 for record in records) > 1
        assert max(logged(folder, "sampling_logp_difference/max")) < 0.02
        assert min(logged(folder, "importance_sampling_ratio/mean")) > 0.99

    by_vllm = traces(project)
    assert max(len(trace["turns"]) for cell in by_vllm.values() for trace in cell) > 2
    assert all(by_vllm[label, 4] != by_vllm[label, 0] for label in project.folders())
    assert traces_without_vllm(project) == by_vllm


def test_one_engine_evaluates_all_checkpoints_of_a_lora_study(project, run):
    model = ("model=qwen2_5_3b", f"model.name={save_preset_model(project.path / 'model', 'qwen2_5_3b')}")
    project.run("-m", *run, *model, "seed=1,2", "eval.every=1", "launcher.slots=1", "name=study")
    found = traces(project)
    assert len({str([trace["turns"] for trace in cell]) for cell in found.values()}) == 1 + 2 * 3
    assert engine_starts(project) == 1
    assert not list(project.root.glob(".store/evals/**/*.safetensors"))

    checked = project.json("check", *run, *model, "--groups", "8")
    assert checked["arms"][0]["groups"] == 8 and checked["estimate"]["seconds"] > 0
    assert list(project.root.glob(".store/**/check*/**/vllm.log")) and not project.processes()


def test_each_of_two_ranks_has_an_engine_and_sharded_weights_reach_it(project, run):
    model = ("model=qwen2_5_3b", f"model.name={save_preset_model(project.path / 'model', 'qwen2_5_3b')}")
    project.run(*run, *model, "launcher.processes=2", "launcher.accelerate=zero3", "name=study")
    (folder,) = project.folders().values()
    assert max(logged(folder, "sampling_logp_difference/max")) < 0.02
    assert folder.record().attempts == 1


def test_a_model_that_vllm_runs_by_the_code_of_transformers(project, run):
    """Later releases of vLLM do so for Llama and Qwen2 as well."""
    save_model(project.path / "model", "olmo2", hidden_size=128)
    project.run(*run, "model=./model", "launcher.slots=1", "name=study")
    (folder,) = project.folders().values()
    assert max(logged(folder, "sampling_logp_difference/max")) < 0.02
    assert traces(project) == traces_without_vllm(project)
