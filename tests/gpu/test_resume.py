import pytest
import torch
from safetensors.torch import load_file

from tests.gpu.studies import (
    AS_ON_A_GPU,
    HAS_VLLM,
    ROUNDING,
    SHORT,
    assert_trained_and_evaluated,
    preset,
    sampler_gaps,
)
from tests.launch import faults

pytestmark = pytest.mark.gpu

TWIN = """
def twin(completions, number=0, **kwargs):
    return [0.0] * len(completions)
"""


def flat_weights(path):
    (file,) = path.glob("*.safetensors")
    return torch.cat([tensor.float().flatten() for _, tensor in sorted(load_file(file).items())])


def test_a_killed_run_agrees_with_an_unbroken_one(project):
    """The two arms differ in an argument that nothing reads, and the first to reach step 4 is killed."""
    project.add_rewards(faults.SOURCE + TWIN)
    faults.arm(project, "die", step=4)
    twins = "task.components.twin.args.number=1,2"
    project.run("-m", *SHORT, *preset(project, "qwen2_5_3b"), *AS_ON_A_GPU, twins, "launcher.slots=1")
    unbroken, resumed = sorted(assert_trained_and_evaluated(project), key=lambda f: f.record().attempts)
    assert (unbroken.record().attempts, resumed.record().attempts) == (1, 2)
    assert "Going on from step 2" in resumed.log.read_text()
    assert not resumed.provenance().get("numerics_changed")
    assert not HAS_VLLM or max(sampler_gaps(resumed)) < ROUNDING

    # A GPU's sums are not bit for bit. A lost optimizer would differ about as much as the two steps move.
    last = flat_weights(unbroken.final)
    moved = (last - flat_weights(unbroken.checkpoint(2).path)).norm()
    assert (last - flat_weights(resumed.final)).norm() < 0.25 * moved


def test_the_same_command_again_does_no_work(project):
    """A GPU's kernels are compiled during the job, and the files of that are no inputs of the run."""
    words = (*SHORT, *preset(project, "qwen2_5_3b"), *AS_ON_A_GPU)
    project.run(*words)
    logs = sorted(project.logs())
    project.run(*words)
    assert sorted(project.logs()) == logs
