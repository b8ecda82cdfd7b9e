"""A study ranks on a held-out score whose direction is known, or asks before it trains."""

import pytest

from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request
from ablate.spec.errors import UserError
from tests.project import REWARDS, TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")

COST_FIRST = """
def avg_tries(completions, **kwargs):
    return [1.0 for _ in completions]


def success(completions, slack=0, **kwargs):
    return [float(len(text) <= 1 + slack) for text in completions]
"""
TASK = """
from ablate.tasks.prompts import Prompts


class Mine(Prompts):
    metrics = {}
"""


def ranking(project, *words):
    block = project.plan(*TOY, "train.max_steps=1,2", *words).plan.blocks[0]
    return block.metric, block.directions[block.columns[0]]


def test_a_component_that_may_be_a_cost_needs_a_direction_or_another_metric(project):
    assert ranking(project) == ("correct", "higher")
    project.write("costs.py", COST_FIRST)
    for words in ([], ["eval.metric=avg_tries"]):
        with pytest.raises(UserError, match=r"eval.lower_is_better=\[avg_tries\].*eval.metric=success"):
            ranking(project, "task.rewards=costs.py", *words)
    assert ranking(project, "task.rewards=costs.py", "eval.metric=success") == ("success", "higher")
    for way in ("lower", "higher"):
        assert ranking(project, "task.rewards=costs.py", f"eval.{way}_is_better=[avg_tries]")[1] == way


def test_a_probe_and_a_single_arm_need_no_direction(project):
    project.write("costs.py", COST_FIRST)
    words = (*TOY, "task.rewards=costs.py")
    assert project.plan(*words, "eval.metric=avg_tries").plan.blocks[0].metric == "avg_tries"
    assert (
        project.plan(*words, "task.max_completion_length=1,2", probe=True).plan.blocks[0].metric
        == "avg_tries"
    )


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"avg_tries": None, "solved": "higher"}, "not known which way is better"),
        ({"avg_tries": "lower", "solved": "higher"}, "which is a cost; set eval.metric=solved"),
        ({"guesses": "lower"}, None),
        ({"wer": "lower", "solved": "higher"}, None),
    ],
)
def test_a_tasks_first_metric_ranks_unless_it_is_a_cost_beside_a_score(project, metrics, message):
    project.write("mine.py", TASK.format(metrics))
    if message is None:
        assert ranking(project, "task._target_=mine.py:Mine") == next(iter(metrics.items()))
        return
    with pytest.raises(UserError, match=message):
        ranking(project, "task._target_=mine.py:Mine")


def test_a_benchmark_for_choosing_is_not_ranked_on(project):
    for name in ("dev", "hard"):
        project.write_rows(f"{name}.jsonl", [{"question": f"{name}?", "answer": 1}])
    both = ["+eval.benchmarks.dev=dev.jsonl", "+eval.benchmarks.hard=hard.jsonl"]
    assert ranking(project, both[0])[0] == "test_correct"
    assert ranking(project, both[0], "eval.used_for_choosing=[]")[0] == "avg_correct"
    assert ranking(project, *both, "eval.used_for_choosing=[dev,test]")[0] == "hard_correct"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval.metric=completion_tokens"], "not known which way is better"),
        (["eval.metric=brevity", "reward.weights.brevity=-1"], "not known which way is better"),
        (["eval.higher_is_better=[corect]"], "did you mean correct?"),
        (["eval.used_for_choosing=[tset]"], "did you mean test?"),
        (["eval.used_for_choosing=[test]"], "leaves no benchmark for the verdict"),
        (["task.eval_data=null", "+eval.benchmarks.train=test.jsonl"], "named like training data"),
    ],
)
def test_what_cannot_be_ranked_on_is_refused(project, words, message):
    with pytest.raises(UserError, match=message):
        ranking(project, *words)


def test_a_sweep_of_the_metrics_own_argument_is_pointed_out_before_training(project):
    project.write("costs.py", COST_FIRST)
    sweep = [
        *TOY,
        "task.rewards=costs.py",
        "+task.components.success.args.slack=0,5",
        "eval.lower_is_better=[avg_tries]",
    ]
    for metric, count in (("success", 1), ("avg_tries", 0)):
        planned = plan_study(Request([*sweep, f"eval.metric={metric}"], project=project.path, multirun=True))
        messages = [finding.message for finding in planned.findings if finding.code == "different_scoring"]
        assert ["task.components.success.args.slack" in message for message in messages] == [True] * count


@pytest.mark.parametrize(
    ("source", "differs"),
    [
        (REWARDS.replace("/ 10", "/ 99"), False),
        ("# Another design.\nimport math\nSCALE = 3\n" + REWARDS.replace("/ 10", "/ math.exp(SCALE)"), False),
        (REWARDS.replace("==", "in"), True),
    ],
)
def test_two_rewards_files_are_compared_if_their_metric_is_the_same_function(project, source, differs):
    project.write("other.py", source)
    request = Request([*TOY, "task.rewards=rewards.py,other.py"], project=project.path, multirun=True)
    assert any(finding.code == "different_scoring" for finding in plan_study(request).findings) == differs
