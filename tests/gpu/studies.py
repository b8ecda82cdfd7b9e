"""Short studies on a GPU, or with REHEARSE=1 on the CPU."""

import os

import pytest

from ablate.launch.devices import visible_gpus
from ablate.report.results import series
from ablate.spec.version import why_not_extra
from tests.tiny_models import save_preset_model

REHEARSAL = bool(os.environ.get("REHEARSE"))
GPUS = [] if REHEARSAL else visible_gpus()
DEVICE = "cpu" if REHEARSAL else "cuda"
HAS_VLLM = why_not_extra("vllm") is None
# What a user's study generates with, and the override that a CPU needs for the same.
GENERATOR = "vllm" if HAS_VLLM else "transformers"
AS_ON_A_GPU = ["train.trl.use_vllm=true"] if REHEARSAL and HAS_VLLM else []
ROUNDING = 0.03  # of a sampled token's log-probability in bf16, on average
needs_vllm = pytest.mark.skipif(not HAS_VLLM, reason="vLLM is not installed")

TWO_TURNS = """
from ablate.tasks import Reply, Task

class Twice(Task):
    ends_when_cut = False

    def prompt(self, row):
        return row["question"]

    def step(self, episode):
        return Reply("again")
"""
TASK = """
_target_: twice.py:Twice
data: train.jsonl
eval_data: test.jsonl
rewards: rewards.py
max_turns: 2
max_turn_length: 8
max_completion_length: 48
"""
# At this rate, a sampler with the weights of the step before is far from the trainer.
SHORT = (
    *("task=twice", "name=study", "eval.metric=correct", "train.prompts_per_step=2"),
    *("train.max_steps=4", "train.save_steps=2", "train.learning_rate=3e-3"),
)


def preset(project, name):
    """The overrides of a preset, with a tiny random model of its architecture."""
    words = [f"model={name}", f"model.name={save_preset_model(project.path / 'model', name)}"]
    # On a CPU, vLLM has Qwen3.5's kernels only in the precision that a GPU would choose.
    return [*words, "train.precision=bf16"] if REHEARSAL and "qwen3_5" in name else words


def assert_trained_and_evaluated(project, generator=GENERATOR):
    """Every job of the study has used the GPU and `generator`. Returns the runs' folders."""
    study = project.study()
    for run in study.plan.runs:
        folder = study.run_folder(run)
        assert [step["grad_norm"] > 0 for step in folder.read_metrics()] == [True] * run.steps
        cells = [study.cell_folder(run, cell).summary() for cell in (*run.start_cells, *run.cells)]
        for used in (folder.provenance()["numerics"], *(cell.environment for cell in cells)):
            assert used["backend"] == generator
            if not REHEARSAL:
                assert (GPUS[0].name or used["hardware"]).startswith(used["hardware"])
                assert used["precision"] == "bf16" or not GPUS[0].has_bf16
        assert REHEARSAL or "Computing on cuda" in folder.log.read_text()
    assert not project.processes()
    return list(project.folders().values())


def sampler_gaps(folder):
    """How far vLLM's log-probabilities are from the trainer's, in each step that has a gradient."""
    return [gap for _, gap in series(folder.read_metrics(), "sampling/sampling_logp_difference/mean")]


def assert_vllm_follows_the_trainer(project, name):
    project.run(*SHORT, *preset(project, name), *AS_ON_A_GPU)
    (folder,) = assert_trained_and_evaluated(project, "vllm")
    assert max(sampler_gaps(folder)) < ROUNDING
    assert folder.record().restarts == []
