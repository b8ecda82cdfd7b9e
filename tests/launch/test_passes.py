"""Passes that are sized by tokens, in real jobs: on several processes, and after running out of memory."""

import importlib.util
import re
import shutil

import pytest
import torch
from safetensors.torch import load

from tests.project import TOY, metrics, weights

pytestmark = pytest.mark.slow

# The rollouts have room for four rows, and the loss for a pass of two.
CROWDED = """
import torch

def _require_room(module, inputs):
    if isinstance(module, torch.nn.Embedding) and os.path.exists("site-packages/crowded"):
        if len(inputs[0]) > (2 if torch.is_grad_enabled() else 4):
            raise torch.OutOfMemoryError("CUDA out of memory")

torch.nn.modules.module.register_module_forward_pre_hook(_require_room)
"""


def test_the_rollouts_and_the_loss_each_find_a_size_that_fits(project):
    project.run(*TOY, "train.max_steps=1")  # the start policy
    project.add_rewards("\nimport os" + CROWDED)
    project.write("site-packages/crowded", "")
    run = (*TOY, "name=crowded", "train.fast=false", "eval.batch_size=4", "train.micro_batch_tokens=1000")
    assert re.findall("continues after this problem: out of memory; (.*)", project.run(*run).stdout) == [
        "generating 4 rows at a time",
        "checkpointing the activations",
        "trying 4 rows at a time, in passes of 500 tokens",
        "trying 2 rows at a time, in passes of 250 tokens",
    ]
    numerics = next(iter(project.folders("crowded").values())).provenance()["numerics"]
    assert (numerics["activation_checkpointing"], numerics["micro_batch"]) == (True, 2)


@pytest.mark.parametrize("layout", ["ddp", pytest.param("zero2", marks=pytest.mark.soak), "zero3"])
def test_processes_that_need_different_numbers_of_passes_agree(project, require, layout):
    """In each step, one process has a long prompt and the other a short one."""
    require(layout == "ddp" or importlib.util.find_spec("deepspeed"), "DeepSpeed is not installed")
    project.write(
        "uneven.jsonl", f'{{"question": "1+1", "answer": 2}}\n{{"question": "{"1+" * 40}1", "answer": 41}}'
    )
    project.add_rewards(
        "\ndef noise(completion_ids, completions, **_): return [sum(i) % 7 for i in completion_ids]"
    )
    run = (*TOY, "task.data=uneven.jsonl", "launcher=accelerate", "launcher.processes=2", "train.max_steps=2")
    run += ("train.trl={beta:0.1,optim:adamw_torch,adam_epsilon:1}", "train.learning_rate=0.1")
    run += () if layout == "ddp" else (f"launcher.accelerate={layout}",)

    def trained(*settings):
        project.run(*run, "launcher.slots=1", *settings)
        (folder,) = project.folders().values()
        found = metrics(folder), weights(folder)
        shutil.rmtree(folder.path)  # or its id would be trained once
        return found

    (whole_log, whole), (log, parts) = trained(), trained("train.micro_batch_tokens=80")
    assert all(record["grad_norm"] > 0.01 for record in whole_log)
    assert log == [pytest.approx(record, abs=1e-5, rel=1e-3) for record in whole_log]
    torch.testing.assert_close(load(parts), load(whole), atol=1e-6, rtol=1e-4)
    assert parts != whole  # by rounding, so there were other passes


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=pytest.mark.soak) for n in ("ddp", "zero2", "zero3")]
)
def test_processes_without_a_row_to_compute_stay_in_step(project, require, layout):
    """One process has a flat group in each step, and in the second step both do."""
    require(layout == "ddp" or importlib.util.find_spec("deepspeed"), "DeepSpeed is not installed")
    project.write("two.jsonl", '{"question": "1+1", "answer": 2}\n{"question": "1+1+1", "answer": 3}')
    project.write(
        "rewards.py",
        """
        def correct(completions, answer, trainer_state, **_):
            varies = trainer_state is None or trainer_state.global_step not in (2, 3)
            return [float(varies and truth == 2 and n % 4 == 0) for n, truth in enumerate(answer)]
        """,
    )
    run = (*TOY, "task.data=two.jsonl", "launcher=accelerate", "launcher.processes=2", "train.max_steps=4")
    run += ("train.trl={num_iterations:2,optim:adamw_torch,adam_epsilon:1}", "train.learning_rate=0.1")
    run += ("train.micro_batch=2", "train.micro_batch_tokens=8", "launcher.slots=1")
    run += () if layout == "ddp" else (f"launcher.accelerate={layout}",)

    def trained(skips):
        project.run(*run, f"train.fast.skip_zero_rows={skips}")
        (folder,) = project.folders().values()
        found = metrics(folder), load(weights(folder))
        shutil.rmtree(folder.path)  # or its id would be trained once
        return found

    (plain_log, plain), (log, fast) = trained(False), trained(True)
    assert [record["frac_rows_in_loss"] for record in log] == [0.5, 0.5, 0, 0]
    assert [record["entropy"] is None for record in log] == [False, False, True, True]
    assert plain_log[0]["grad_norm"] > 0.01
    assert [r["grad_norm"] for r in log] == pytest.approx([r["grad_norm"] for r in plain_log], rel=1e-3)
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-4)
