import re
from pathlib import Path
from statistics import stdev

import pytest

from ablate.rewards.advantage import advantages, sibling_advantages, standardized
from ablate.spec.config import Config
from ablate.spec.errors import ComponentError, UserError
from tests.project import TOY

BEAMS = [[1, 1, 1], [1, 1, 2], [1, 2, 1], [2, 1, 1]]
RANKING = [-0.39038, 1, -0.19519, -0.16813]


def of(rewards, tokens=None, size=4, **advantage):
    config = Config(
        task={"_target_": "any"}, model={"name": "any"}, train={"num_generations": size}, advantage=advantage
    )
    return advantages(config, [{"r": r} for r in rewards], {"r": 1}, tokens or [[0]] * len(rewards), 0)


def close(values):
    return pytest.approx(values, abs=1e-4)


def test_the_worked_example_of_sibling():
    assert standardized(RANKING) == close([-0.7134, 1.4813, -0.4053, -0.3626])
    assert sibling_advantages(RANKING, BEAMS) == (close([0.2356, 0.7069, 0, -0.2356]), 6)
    found = of(RANKING, BEAMS, kind="sibling")
    assert found.values == close([-0.2389, 1.0941, -0.2027, -0.2991])
    spread = stdev([0.2356, 0.7069, 0, -0.2356])
    assert found.logs == close({"sibling_advantage_std": spread, "sibling_group_count": 6})


def test_the_group_count_is_a_mean_over_prompts():
    assert of(RANKING + [0] * 4, BEAMS + [[7]] * 4, kind="sibling").logs["sibling_group_count"] == 3


def test_a_path_that_ends_is_a_sibling_of_one_that_goes_on():
    assert sibling_advantages([1, 0], [[5], [5, 6]]) == (close([0.3535, -0.3535]), 2)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("group", [0.707, -0.707, 0.7071, -0.7071]),
        ("none", [0.5, -0.5, 2, -2]),
        ("batch", [0.2641, -0.2641, 1.0565, -1.0565]),
    ],
)
def test_scales(scale, expected):
    assert of([1, 0, 4, 0], size=2, scale=scale).values == close(expected)


@pytest.mark.parametrize("kind", ["group", "sibling"])
def test_episodes_without_a_reward_or_a_difference_get_exactly_nothing(kind):
    values = of([0.1, None, 0.1, 0.1, None, None, None, None, 1, None, 0, None], BEAMS * 3, kind=kind).values
    assert [place for place, value in enumerate(values) if value] == [8, 10]


def test_the_documented_function_of_ones_own(tmp_path):
    docs = (Path(__file__).parents[2] / "docs/config.md").read_text()
    (tmp_path / "own.py").write_text(re.search(r"```python\n(def leave_one_out.*?)```", docs, re.S)[1])
    assert of([3, 0, None, 0], function=f"{tmp_path}/own.py:leave_one_out").values == [3, -1.5, 0, -1.5]


@pytest.mark.parametrize("body", ["[1]", "[float('nan')] * 4", "None", "list('abcd')", "1 / 0"])
def test_a_broken_function_fails_the_run_by_name(tmp_path, body):
    (tmp_path / "own.py").write_text(f"def broken(rewards, tokens): return {body}")
    with pytest.raises(ComponentError, match=r"own\.py:broken"):
        of([1, 0, 0, 0], function=f"{tmp_path}/own.py:broken")


def test_a_function_is_checked_while_planning_and_enters_the_id(project):
    def planned(*more):
        return project.plan(*TOY, "advantage.function=own.py:scaled", *more).plan.runs[0].id

    project.write("own.py", "def scaled(rewards, by): return [by * r for r in rewards]")
    with pytest.raises(UserError, match="missing a required argument: 'by'"):
        planned()
    before = planned("advantage.args.by=2")
    project.write("own.py", "def scaled(rewards, by): return [r / by for r in rewards]")
    assert planned("advantage.args.by=2") != before


def test_the_spellings_of_unscaled_are_one_run(project):
    spellings = [
        "advantage=unscaled",
        "train.trl.scale_rewards=false",
        "advantage.scale=none",
        "advantage=group",
    ]
    ids = [project.plan(*TOY, spelling).plan.runs[0].id for spelling in spellings]
    assert ids[0] == ids[1] == ids[2] != ids[3]
