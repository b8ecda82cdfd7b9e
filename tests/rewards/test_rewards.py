import pytest

from ablate.rewards.order import data_order, difficulties
from ablate.rewards.weights import total_reward, weights_at
from ablate.spec.config import CurriculumConfig, RewardConfig
from ablate.spec.errors import UserError

WEIGHTS = {"a": 3.0, "b": 1.0}


@pytest.mark.parametrize(
    ("scores", "weights", "normalize", "total"),
    [
        ({"a": 1, "b": 0}, {"a": 0.7, "b": 0.3}, False, 0.7),
        ({"a": 1, "b": 1}, {"a": 3, "b": -1}, True, 0.5),
        ({"a": None, "b": 0.5}, WEIGHTS, True, 0.5),
        ({"a": None, "b": None}, WEIGHTS, False, None),
        ({"a": None, "b": 1}, {"a": 1, "b": 0}, True, None),
    ],
)
def test_total(scores, weights, normalize, total):
    assert total_reward(scores, weights, RewardConfig(normalize=normalize)) == total


@pytest.mark.parametrize(
    ("curriculum", "expected"),
    [
        ({}, {0: 3, 99: 3}),
        ({"components": ["a"]}, {0: 1, 29: 1, 30: 3}),
        ({"components": ["a"], "steps": 0}, {0: 3}),
        ({"components": ["a"], "interpolation": "linear"}, {0: 1, 15: 2, 30: 3, 31: 3}),
        (
            {"points": [{"step": 5, "factors": {"a": 0}}, {"step": 9, "factors": {"a": 2}}]},
            {4: 3, 5: 0, 8: 0, 9: 6},
        ),
    ],
)
def test_weights_by_finished_updates(curriculum, expected):
    for finished, weight in expected.items():
        assert weights_at(WEIGHTS, CurriculumConfig(**curriculum), finished) == pytest.approx(
            {"a": weight, "b": 1}
        )


def test_each_epoch_is_a_fresh_permutation_that_the_budget_does_not_move():
    order = data_order(8, 24, seed=42)
    epochs = [order[:8], order[8:16], order[16:]]
    assert all(sorted(epoch) == list(range(8)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert data_order(8, 11, seed=42) == order[:11] != data_order(8, 11, seed=43)


def test_easy_to_hard_reorders_the_rows_that_the_baseline_sees():
    rows = [{"id": n, "level": level} for n, level in enumerate(["Hard", "easy", "medium"] * 10)]
    ranks = difficulties(rows, CurriculumConfig(order_by="level"))
    ordered = data_order(30, 12, 42, difficulty=ranks)
    assert sorted(ordered) == sorted(data_order(30, 12, 42))
    assert [ranks[n] for n in ordered] == sorted(ranks[n] for n in ordered)
    assert ranks[:3] == [2, 0, 1]


def test_numbers_in_text_sort_as_numbers_and_other_words_are_refused():
    curriculum = CurriculumConfig(order_by="level")
    assert difficulties([{"level": "10"}, {"level": "9"}], curriculum) == [10, 9]
    with pytest.raises(UserError, match=r"row 7 has 'tricky'.*curriculum\.levels"):
        difficulties([{"id": 7, "level": "tricky"}], curriculum)
