import pytest


@pytest.mark.slow
def test_grpo_teaches_the_tiny_policy_tool_use_and_a_format_reward_does_not(project):
    """The measurement in docs/tasks/tool-use.md. Another processor moves one seed by too much."""
    project.run("-m", "reward=baseline,format_only", "seed=42,43,44", "launcher.slots=1")
    summary = project.summary("tool_use-reward")
    start = summary["start"]["strict_success_rate"]
    baseline, format_only = (arm["metrics"]["strict_success_rate"]["mean"] - start for arm in summary["arms"])
    assert baseline >= 0.15
    assert format_only < baseline / 3
