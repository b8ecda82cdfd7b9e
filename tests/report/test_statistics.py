import math

import numpy as np
import pytest
from scipy import stats

from ablate.stats.effects import (
    Term,
    combined,
    contrast,
    gain,
    half_width,
    question_terms,
    variance,
)
from ablate.stats.significance import ALPHA, holm


def difference(arm, baseline, questions=()):
    return contrast([arm], [baseline], questions)


def test_at_equal_n_and_without_questions_it_is_welchs_test():
    arm, baseline = [0.61, 0.7, 0.66, 0.52], [0.5, 0.53, 0.49, 0.51]
    welch = stats.ttest_ind(arm, baseline, equal_var=False)
    estimate = difference(arm, baseline)
    assert estimate.p == pytest.approx(welch.pvalue)
    assert estimate.ci == pytest.approx(tuple(welch.confidence_interval()))


BASELINE = [0.900, 0.905, 0.895, 0.903, 0.897]
A, B = [0.960, 0.980, 0.970, 0.990, 0.950], [0.902, 0.896, 0.908, 0.899, 0.905]
QUESTIONS = Term(4e-6, 1999)


@pytest.mark.parametrize(
    ("arm", "n", "level", "degrees", "half"),
    [
        (A, 3, 0.0005 / 2, 2.9412, 0.1390),
        (B, 3, 0.0005 / 2, 3.8740, 0.0587),
        (A, 5, 0.002 / 2, 4.5415, 0.0553),
        (B, 5, 0.002 / 2, 7.8478, 0.0157),
    ],
)
def test_seeds_and_questions_each_have_their_own_quantile(arm, n, level, degrees, half):
    seeds = combined([Term(variance(sample[:n]) / n, n - 1) for sample in (arm, BASELINE)])
    assert (seeds.degrees, half_width([seeds, QUESTIONS], level)) == pytest.approx((degrees, half), abs=5e-5)
    estimate = difference(arm[:n], BASELINE[:n], [QUESTIONS])
    assert estimate.ci[1] - estimate.delta == pytest.approx(half_width([seeds, QUESTIONS], ALPHA))
    assert half_width([seeds, QUESTIONS], estimate.p) == pytest.approx(estimate.delta)


def test_unequal_arms_have_the_degrees_of_freedom_of_the_smaller():
    estimate = difference(A[:2], BASELINE, [QUESTIONS])
    assert (estimate.ci[1] - estimate.delta, estimate.p) == pytest.approx((0.1293, 0.0919), abs=5e-5)


@pytest.mark.parametrize(("gap", "low", "high"), [(0, 1, 1), (1e6, 0, 1e-20)])
def test_p_is_found_at_both_extremes(gap, low, high):
    assert low <= difference([gap + value for value in B], B, [QUESTIONS]).p <= high


def test_a_gain_is_a_one_sample_test_over_seeds_or_with_one_seed_over_questions():
    changes, gaps = [0.1, 0.14, 0.09], [1, 0, 0, 1, -1, 1, 0, 1]
    assert gain(changes).ci == pytest.approx(tuple(stats.ttest_1samp(changes, 0).confidence_interval()))
    by_question = tuple(stats.ttest_1samp(gaps, 0).confidence_interval())
    assert gain([0.375], question_terms([gaps])).ci == pytest.approx(by_question)
    assert gain([0.375]).ci is None


def test_without_seed_noise_it_is_the_paired_test_over_questions():
    gaps = [1, 0, 0, 1, -1, 1, 0, 1]
    estimate = difference([0.75] * 3, [0.375] * 3, question_terms([gaps]))
    assert estimate.p == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue)


def test_the_question_terms_of_several_benchmarks_are_divided_by_their_count_squared():
    assert question_terms([[0, 1], [0, 0, 3]]) == [Term(0.5 / 2 / 4, 1), Term(3 / 3 / 4, 2)]


@pytest.mark.parametrize(
    ("arm", "baseline"), [([0.7], [0.4, 0.6]), ([0.7] * 3, [0.5] * 3), ([0.7, 0.1 * 7, 0.7], [0.5] * 3)]
)
def test_one_seed_or_no_variance_gives_no_interval(arm, baseline):
    estimate = difference(arm, baseline)
    assert (estimate.delta, estimate.ci, estimate.p) == (pytest.approx(0.2), None, None)


def test_a_main_effect_pools_the_variance_of_its_arms():
    estimate = contrast([[3, 4, 5], [5, 6, 7]], [[1, 2, 3], [2, 3, 4]])
    assert estimate.delta == 2.5
    assert estimate.ci[1] - 2.5 == pytest.approx(stats.t.ppf(0.975, 8) * math.sqrt(4 * (1 / 3) / 4))


def test_holm_steps_down_and_passes_over_what_was_not_tested():
    assert holm([0.04, None, 0.01, 0.03]) == [0.06, None, 0.03, 0.06]


@pytest.mark.parametrize("seed_noise", [0.0, 0.01, 0.03, 0.08])
def test_intervals_cover_the_true_difference_at_three_seeds(seed_noise):
    """Each arm finds its own questions easy, and each seed shifts all of its answers."""
    chance = np.random.default_rng(1)
    trials, questions, truth, covered = 2000, 500, 0.04, 0
    for _ in range(trials):
        ease = chance.uniform(0.35, 0.6, questions) + chance.uniform(-0.1, 0.1, (2, 1, questions))
        rates = ease + np.array([truth, 0])[:, None, None] + chance.normal(0, seed_noise, (2, 3, 1))
        arm, baseline = (chance.random(rates.shape) < rates).astype(float)
        terms = question_terms([(arm.mean(0) - baseline.mean(0)).tolist()])
        low, high = difference(arm.mean(1).tolist(), baseline.mean(1).tolist(), terms).ci
        covered += low <= truth <= high
    print(f"coverage at seed noise {seed_noise}: {covered / trials:.2%}")
    assert covered / trials >= 0.94


@pytest.mark.parametrize(
    ("arms", "seeds", "baseline_seeds", "sd", "q", "expected"),
    [
        (8, 3, 3, 0.02, 3e-5, 0.016),
        (8, 3, 3, 0.04, 3e-5, 0.030),
        (8, 3, 3, 0.08, 3e-5, 0.063),
        (8, 3, 3, 0.08, 0, 0.067),
        (1, 2, 10, 0.04, 0, 0.001),
    ],
)
def test_arms_that_do_not_differ_seldom_get_any_verdict(arms, seeds, baseline_seeds, sd, q, expected):
    chance, studies, wrong = np.random.default_rng(2), 1500, 0
    for _ in range(studies):
        baseline = chance.normal(0, 0.02, baseline_seeds).tolist()
        samples = chance.normal(0, sd, (arms, seeds)).tolist()
        wrong += min(holm([difference(arm, baseline, [Term(q, 499)]).p for arm in samples])) < ALPHA
    print(f"studies with a false verdict: {wrong / studies:.1%}")
    assert wrong / studies == pytest.approx(expected, abs=3 * math.sqrt(expected / studies))
