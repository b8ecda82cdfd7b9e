import math

import numpy as np
import pytest
from scipy import stats

from ablate.report.statistics import (
    ALPHA,
    Term,
    contrast,
    difference,
    holm,
    question_terms,
    questions_too_few,
    seeds_needed,
)


def test_without_questions_it_is_welchs_test():
    arm, baseline = [0.61, 0.7, 0.66, 0.52], [0.5, 0.53, 0.49]
    welch = stats.ttest_ind(arm, baseline, equal_var=False)
    estimate = difference(arm, baseline)
    assert estimate.p == pytest.approx(welch.pvalue)
    assert estimate.ci == pytest.approx(tuple(welch.confidence_interval()))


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


def test_seeds_needed_agrees_with_cohens_table():
    assert seeds_needed([0, 1, 2], [-1, 0, 1], [], tests=1) == 17  # d = 1
    assert seeds_needed([-0.5, 0.5, 1.5], [-1, 0, 1], [], tests=1) == 64  # d = 0.5
    assert seeds_needed([0, 1, 2], [-1, 0, 1], [], tests=8) > 17


def test_no_number_of_seeds_makes_up_for_too_few_questions():
    questions = [Term(0.02**2, 99)]
    assert seeds_needed([0.51, 0.52, 0.53], [0.49, 0.5, 0.51], questions, tests=1) is None
    assert questions_too_few(0.02, questions, tests=1)
    assert not questions_too_few(0.1, questions, tests=1)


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


@pytest.mark.slow
def test_nine_identical_arms_seldom_get_any_verdict():
    studies = np.random.default_rng(2).normal(0.5, 0.03, (20_000, 9, 3)).tolist()
    p_values = [[difference(arm, baseline).p for arm in arms] for baseline, *arms in studies]
    corrected = np.mean([min(holm(study)) < ALPHA for study in p_values])
    uncorrected = np.mean([min(study) < ALPHA for study in p_values])
    print(f"studies with a false verdict: {corrected:.2%}, and {uncorrected:.2%} without Holm")
    assert corrected <= 0.065 < uncorrected
