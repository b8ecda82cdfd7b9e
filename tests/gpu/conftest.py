"""These tests need a GPU. Most run the real command, so that pytest itself holds none of its memory."""

import pytest

from ablate.launch.devices import visible_gpus
from tests.gpu.studies import REHEARSAL, TASK, TWO_TURNS
from tests.launch import faults


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    chosen = request.config.option.markexpr
    if chosen and "gpu" not in chosen:
        pytest.skip("`make test-gpu` runs it")
    if not (REHEARSAL or visible_gpus()):
        pytest.skip("there is no GPU; `make test-gpu REHEARSE=1` tries the test itself on the CPU")


@pytest.fixture
def project(_needs_a_gpu, project, monkeypatch):
    """A project on the first GPU alone, with a task of two turns whose rewards are random."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if REHEARSAL else visible_gpus()[0].id)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.add_rewards(faults.SOURCE)
    project.write("twice.py", TWO_TURNS)
    project.write("conf/task/twice.yaml", TASK)
    return project
