"""A component that counts only where another score passes, and GDPO's sum of standardized components."""

import numpy as np
import pytest

from ablate.planning.planner import save
from ablate.rewards.advantage import advantages
from ablate.scheduling.graph import graph_of
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from tests.jobs import execute
from tests.project import REWARDS, TOY

WEIGHTS = {"correct": 1, "short": 0.5}
GDPO = {"trl": {"multi_objective_aggregation": "normalize_then_sum"}}


def paid(correct, short, train=None, **reward):
    config = Config(task={"_target_": "x"}, model={"name": "x"}, train=train or {}, reward=reward)
    scores = [{"correct": c, "short": s} for c, s in zip(correct, short, strict=True)]
    return advantages(config, scores, WEIGHTS, [[0]] * len(scores), 0)


@pytest.mark.parametrize(
    ("gate", "rewards"),
    [
        (None, [2, 1.5, 1, 1]),
        ("correct", [2, 0.5, 0, 1]),
        ({"by": "correct", "at_least": 0.5}, [2, 1.5, 0, 1]),
    ],
)
def test_a_gated_component_is_0_below_the_level(gate, rewards):
    assert paid([1, 0.5, None, 1], [2, 2, 2, None], gates={"short": gate}).rewards == rewards


def test_a_control_deals_out_gated_rewards_and_its_noise_has_no_gate():
    batch, gates = ([1, 0, 0, 1], [2, 4, 6, 8]), {"short": "correct", "correct": "short"}
    assert sorted(paid(*batch, gates=gates, control="shuffled").rewards) == [0, 0, 2, 5]
    assert paid(*batch, gates=gates, control="random").rewards == paid(*batch, control="random").rewards


@pytest.mark.parametrize("is_gated", [False, True])
def test_gdpo_standardizes_each_component_in_its_group_and_their_sum_in_the_batch(is_gated):
    def standardized(values):
        return (values - values.mean(-1, keepdims=True)) / (values.std(-1, ddof=1, keepdims=True) + 1e-4)

    correct, short = np.array([[1, 0, 0, 1], [0, 1, 1, 1.0]]), np.array([[9, 30, 2, 4], [1, 1, 5, 7.0]])
    counted = np.where(correct >= 1, short, 0) if is_gated else short
    expected = standardized((standardized(correct) + 0.5 * standardized(counted)).ravel())
    found = paid(correct.ravel(), short.ravel(), GDPO, gates={"short": "correct" if is_gated else None})
    assert found.values == pytest.approx(expected)


def test_a_gatekeeper_of_weight_0_is_an_input_of_the_run(project, monkeypatch):
    monkeypatch.chdir(project.path)
    words = (*TOY, "train.max_steps=1", "reward.weights.correct=0", "reward.gates.brevity=null,correct")
    planned = project.planned(*words)
    assert not {"equivalent_arms", "inert_setting"} & {n.code for n in planned.study.plan.warnings}
    execute(save(planned), ("warm_start", "train"))
    project.write("rewards.py", REWARDS.replace("==", "!="))
    jobs = [job for job in graph_of(project.plan(*words)).values() if job.stage == "train"]
    assert [job.done() for job in jobs] == [True, False]


def test_score_pays_behind_the_gates(project):
    rows = [{"question": "1+1=", "answer": 2, "completion": text} for text in ("2", "333")]
    project.write_rows("said.jsonl", rows)
    found = project.json("score", "said.jsonl", "task=toy", "reward.gates.brevity=correct")["metrics"]
    assert found == pytest.approx({"correct": 0.5, "brevity": -0.2, "reward": 0.45})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reward.gates.brevty=correct", "did you mean brevity"),
        ("reward.gates.brevity=corect", "did you mean correct"),
        (
            "reward.gates.brevity=correct task.components.correct.eval_only=true",
            "training has no score correct",
        ),
    ],
)
def test_a_gate_that_cannot_work_is_refused(project, preflight_in_process, words, message):
    with pytest.raises(UserError, match=message):
        project.plan(*TOY, *words.split())


def test_a_gate_on_a_component_without_weight_is_named(project, preflight_in_process):
    plan = project.plan(*TOY, "reward.weights.brevity=0", "reward.gates.brevity=correct").plan
    assert "has no effect on a component of weight 0" in str(plan.warnings)
