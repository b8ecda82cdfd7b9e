"""The built-in tasks on their tiny policies, from the warm start to the table."""

import pytest

from tests.gpu.studies import DEVICE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("task", ["tool_use", "search_qa", "verify", "recommend"])
def test_a_quick_test_runs(project, task):
    project.run(f"task={task}", "name=study", "warm_start.steps=100", "--quick_test")
    (folder,) = project.folders("study-quick").values()
    assert len(folder.read_metrics()) == 10
    assert folder.record().restarts == []
    assert sum(f"Computing on {DEVICE}" in log for log in project.logs()) >= 3  # each of the stages
    assert not any("plain path" in log for log in project.logs())


def test_check_samples_and_times_a_design(project):
    words = ("-m", "reward=baseline,outcome_only", "warm_start.steps=100", "--groups", "16")
    found = project.json("check", *words)
    assert len(found["arms"]) == 2
    assert found["estimate"]["seconds"] > 0
