"""A control acts on every path to an advantage."""

import random
from collections import Counter

import pytest

from ablate.rewards.advantage import advantages
from ablate.spec.config import Config

WEIGHTS = {"a": 1, "b": -1}
PATHS = {
    "group": {},
    "unscaled": {"advantage": {"scale": "none"}},
    "sibling": {"advantage": {"kind": "sibling"}},
    "each component": {"train": {"trl": {"multi_objective_aggregation": "normalize_then_sum"}}},
    "own function": {"advantage": {"function": f"{__name__}:by_component"}},
    "caps": {"reward": {"caps": True, "normalize": True}},
}


def by_component(rewards, components):
    return [scores["a"] for scores in components]


def found(control, scores, step=0, path="group", seed=1):
    settings = PATHS[path] | {"reward": PATHS[path].get("reward", {}) | {"control": control}}
    config = Config.model_validate(
        {"task": {"_target_": "T"}, "model": {"name": "m"}, "seed": seed} | settings
    )
    return advantages(config, scores, WEIGHTS, [[place % 2, place] for place in range(len(scores))], step)


def batch(seed, size=8):
    chance = random.Random(seed)
    scores = [{"a": chance.random(), "b": chance.random(), "cap": chance.random()} for _ in range(size)]
    scores[seed] = dict.fromkeys(scores[seed])  # an episode without a reward
    return scores


@pytest.mark.parametrize("path", PATHS)
def test_noise_is_the_same_whatever_the_episodes_scored(path):
    first, second = (found("random", batch(seed), path=path) for seed in (0, 1))
    assert first == second
    assert all(first.values)
    assert first.rewards == found("random", batch(2)).rewards


@pytest.mark.parametrize("path", PATHS)
def test_shuffling_is_as_if_other_episodes_of_the_group_had_the_scores(path):
    scores = batch(0)
    real, dealt = found(None, scores, path=path), found("shuffled", scores, path=path)
    places = [real.rewards.index(reward) for reward in dealt.rewards]
    assert places != sorted(places)
    assert (sorted(places[:4]), sorted(places[4:])) == ([0, 1, 2, 3], [4, 5, 6, 7])
    assert dealt == found(None, [scores[place] for place in places], path=path)


def test_every_order_of_a_group_is_as_likely():
    scores = [{"a": float(value), "b": 0.0} for value in range(4)]
    orders = Counter(tuple(found("shuffled", scores, step).rewards) for step in range(2400))
    assert len(orders) == 24
    assert sum((count - 100) ** 2 / 100 for count in orders.values()) < 49.7  # chi-squared at 0.001


def test_the_noise_is_pinned_and_leaves_pythons_own_chance_alone():
    state = random.getstate()
    rewards = found("random", batch(0), step=3).rewards
    assert random.getstate() == state
    assert rewards[:2] == pytest.approx([0.08839857, 0.34586063])  # stored runs rest on these
    assert rewards == found("random", batch(0, size=16), step=3).rewards[:8]
    assert rewards != found("random", batch(0), step=3, seed=2).rewards
