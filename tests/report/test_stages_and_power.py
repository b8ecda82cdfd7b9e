"""The rule of the looks and the advice, on numbers. `-rP` prints the simulated rates."""

import math

import numpy as np
import pytest

from ablate.stats.effects import Term, combined, difference, question_gaps, question_terms
from ablate.stats.power import Pilot, Size, fixed_levels, size_to_decide
from ablate.stats.sequential import LEVELS, Rule
from ablate.stats.significance import ALPHA, holm
from tests.report.test_statistics import BASELINE, A, B

MARGIN, SD, QUESTIONS = 0.03, 0.02, 2000
DECIDED = ("better", "worse", "equivalent")
# The manual's figures are those of the larger size.
SOAK = [pytest.mark.slow, pytest.mark.soak]
SIZES = [pytest.param(1000, marks=pytest.mark.slow), pytest.param(20_000, marks=SOAK)]


def measured(arm, baseline, q, single=None):
    """By default all of q is lasting, as if every seed of an arm found the same questions easy."""
    return difference(
        [list(arm)], [list(baseline)], [Term(q, QUESTIONS - 1)], q if single is None else single
    )


def replay(arm, baseline, q=4e-6, comparisons=2, max_seeds=16, sign=1, single=None):
    def measure(kept):
        return measured(kept[0].values(), kept[1].values(), q, single)

    sides = [dict(enumerate(arm)), dict(enumerate(baseline))]
    return Rule(MARGIN, range(max_seeds), comparisons, sign).replay(sides, measure)


def test_the_levels_of_all_looks_add_up_to_five_percent():
    assert math.fsum(LEVELS.values()) == pytest.approx(ALPHA)


@pytest.mark.parametrize(
    ("arm", "seeds", "delta", "degrees", "half", "ending"),
    [
        (A, 3, 0.07, 2.9412, 0.1390, None),
        (B, 3, 0.002, 3.8740, 0.0587, None),
        (A, 5, 0.07, 4.5415, 0.0553, "better"),
        (B, 5, 0.002, 7.8478, 0.0157, "equivalent"),
    ],
)
def test_the_worked_example(arm, seeds, delta, degrees, half, ending):
    course = replay(arm[:seeds], BASELINE[:seeds])
    found = course.look.difference
    numbers = (found.delta, found.seeds.degrees, found.half_width(course.look.level))
    assert numbers == pytest.approx((delta, degrees, half), abs=5e-5)
    assert (course.look.seeds, course.seeds, course.ending) == (seeds, 5, ending)


def test_later_seeds_leave_a_closed_comparison_as_it_is():
    assert replay(A + [0.1] * 11, BASELINE + [0.9] * 11) == replay(A, BASELINE)


def test_where_lower_is_better_the_higher_arm_is_worse():
    assert replay(A, BASELINE, sign=-1).ending == "worse"


def test_a_look_waits_for_each_of_its_seeds():
    rule = Rule(MARGIN, range(16), 2)
    arm = {seed: score for seed, score in enumerate(A) if seed != 1}
    course = rule.replay([arm, dict(enumerate(BASELINE))], lambda _: pytest.fail("no look is complete"))
    assert (course.seeds, course.look, course.ending) == (3, None, None)


def test_scores_that_do_not_vary_give_no_verdict_at_any_look():
    assert replay([1.0] * 5, [0.5] * 5).ending is None
    assert replay([1.0] * 5, [0.5] * 5, max_seeds=5).ending == "zero variance"


def test_too_few_questions_end_it_at_the_first_look_unless_seeds_remove_their_noise():
    lasting, passing = replay(B, BASELINE, q=4e-4), replay(B[:3], BASELINE[:3], q=4e-4, single=12e-4)
    assert (lasting.seeds, lasting.ending) == (3, "too few questions")
    assert (passing.seeds, passing.ending) == (5, None)
    # A gap that stands out from the questions goes on.
    assert replay([score + 0.03 for score in A[:3]], BASELINE[:3], q=4e-4).ending is None


def test_a_lost_run_leaves_a_hole_that_no_later_seed_fills():
    course = replay([A[0], None, *A[2:], 0.1], [*BASELINE, 0.9], max_seeds=5)
    assert course.look.difference.delta == pytest.approx(np.mean([A[0], *A[2:]]) - 0.9)
    assert course.look.difference.seeds.degrees == 3
    stopped = replay([A[0], None, None, *A[3:]], BASELINE)
    assert (stopped.seeds, stopped.ending, stopped.look) == (3, "lost runs", None)


def test_the_lasting_noise_of_the_questions_is_told_from_that_of_the_seeds():
    chance, estimates = np.random.default_rng(0), []
    for _ in range(100):
        arm, baseline = chance.normal(0, 0.1, (2, 1, QUESTIONS)) + chance.normal(0, 0.3, (2, 3, QUESTIONS))
        pairs = (question_terms([question_gaps([[a]], [[b]])]) for a, b in zip(arm, baseline, strict=True))
        single = np.mean([combined(terms).variance for terms in pairs])
        terms = question_terms([question_gaps([arm], [baseline])])
        estimates.append(difference([list(arm.mean(1))], [list(baseline.mean(1))], terms, single).lasting)
    assert np.mean(estimates) == pytest.approx(2 * 0.1**2 / QUESTIONS, rel=0.05)


def simulated(studies, gaps, q, sd=SD, max_seeds=32):
    """Yield each study's courses. The questions shift an arm by the same amount at every seed."""
    chance = np.random.default_rng(16)
    for _ in range(studies):
        shifts = chance.normal([0, *gaps], math.sqrt(q / 2))
        baseline = chance.normal(shifts[0], SD, max_seeds).tolist()
        arms = (chance.normal(shift, sd, max_seeds).tolist() for shift in shifts[1:])
        yield [replay(arm, baseline, q, len(gaps), max_seeds) for arm in arms]


@pytest.mark.parametrize("studies", SIZES)
@pytest.mark.parametrize("comparisons", [2, 8])
@pytest.mark.parametrize(
    ("gap", "sd", "wrong", "most"),
    [
        (0, SD, ("better", "worse"), 0.055),
        (0, 0.08, ("better", "worse"), 0.055),
        (MARGIN, SD, ("equivalent",), 0.025),
    ],
    ids=["null", "null_and_noisy", "at_the_margin"],
)
def test_false_verdicts_are_rare(studies, comparisons, gap, sd, wrong, most):
    found = simulated(studies, [gap] * comparisons, 3e-5, sd)
    share = np.mean([any(course.ending in wrong for course in courses) for courses in found])
    print(f"studies with a false verdict: {share:.1%}")
    assert 0 < share <= most


@pytest.mark.parametrize("studies", SIZES)
@pytest.mark.parametrize(
    ("gaps", "least_decided", "most_runs"),
    [
        ([0, 0, 0.01, -0.02, 0.04, -0.05, -0.1, -0.2], 0.69, 112),
        ([0, 0.05, -0.08, -0.1, -0.1, -0.15, -0.2, -0.3], 0.92, 75),
    ],
    ids=["close", "far"],
)
def test_stages_decide_most_arms_in_few_runs(studies, gaps, least_decided, most_runs):
    found = list(simulated(studies, gaps, 1e-5, max_seeds=16))
    decided = np.mean([course.ending in DECIDED for courses in found for course in courses])
    runs = np.mean([sum(c.seeds for c in courses) + max(c.seeds for c in courses) for courses in found])
    print(f"decided: {decided:.1%}, in {runs:.1f} runs")
    assert decided >= least_decided
    assert runs <= most_runs


def advice(gap, arm, baseline, q=0.0, single=None, tests=1):
    return size_to_decide(gap, Pilot(arm, baseline, measured(arm, baseline, q, single)), fixed_levels(tests))


def test_the_seeds_are_close_to_cohens_table():
    """His 17 and 64 are for a new study. Seeds that are there, and show the gap, save a little."""
    assert advice(1, [0, 1, 2], [-1, 0, 1]) == Size(16)
    assert advice(0.5, [-0.5, 0.5, 1.5], [-1, 0, 1]) == Size(63)
    assert advice(1, [0, 1, 2], [-1, 0, 1], tests=8).seeds > 20


def test_it_asks_for_questions_only_where_seeds_cannot_remove_their_noise():
    arm, baseline, q = [0.51, 0.52, 0.53], [0.49, 0.5, 0.51], 0.01**2
    assert advice(0.02, arm, baseline, q, single=q).growth > 1
    by_seeds = advice(0.02, arm, baseline, q, single=3 * q)
    assert (by_seeds.growth, by_seeds.seeds < 16) == (1, True)
    assert advice(1e-4, arm, baseline) is None


def with_more_questions(chance, shift, q, growth):
    """The shift of the old questions and the new ones together."""
    return (shift + chance.normal(0, math.sqrt(q * (growth - 1)))) / growth


@pytest.mark.parametrize(
    "studies", [pytest.param(600, marks=pytest.mark.slow), pytest.param(5000, marks=SOAK)]
)
@pytest.mark.parametrize("q", [1e-5, 3e-5])
@pytest.mark.parametrize("comparisons", [2, 8])
def test_following_the_advice_decides_the_gap(studies, q, comparisons):
    """One arm is ahead by the margin, and the others are equal. The first three seeds stay."""
    chance, decided = np.random.default_rng(17), []

    def is_better(seeds, shift, noise):
        shifted = [scores[:seeds] + own for scores, own in zip(arms, [shift, *others], strict=True)]
        found = [measured(arm, baseline[:seeds], noise) for arm in shifted]
        return found[0].delta > 0 and holm([each.estimate().p for each in found])[0] < ALPHA

    for _ in range(studies):
        baseline, *arms = chance.normal(0, SD, (comparisons + 1, 1000))
        shift, *others = chance.normal(0, math.sqrt(q), comparisons)
        if not is_better(3, MARGIN + shift, q):
            size = advice(
                MARGIN, list(arms[0][:3] + MARGIN + shift), list(baseline[:3]), q, tests=comparisons
            )
            shift, *others = (with_more_questions(chance, old, q, size.growth) for old in (shift, *others))
            decided.append(is_better(size.seeds, MARGIN + shift, q / size.growth))
    print(f"decided by the advice: {np.mean(decided):.1%} of {len(decided)}")
    assert 0.7 <= np.mean(decided) <= 0.9


@pytest.mark.parametrize(
    "studies", [pytest.param(600, marks=pytest.mark.slow), pytest.param(5000, marks=SOAK)]
)
@pytest.mark.parametrize("max_seeds", [3, 8, 16])
def test_following_the_advice_of_a_staged_study_decides_the_gap(studies, max_seeds):
    chance, decided, q, comparisons = np.random.default_rng(18), [], 3e-5, 2
    levels = {seeds: level / comparisons for seeds, level in LEVELS.items()}
    for _ in range(studies):
        (baseline, arm), shift = chance.normal([[0], [MARGIN]], SD, (2, 32)), chance.normal(0, math.sqrt(q))
        course = replay(arm + shift, baseline, q, comparisons, max_seeds)
        pilot = Pilot(list(arm[: course.seeds]), list(baseline[: course.seeds]), course.look.difference)
        size = course.ending not in DECIDED and size_to_decide(MARGIN, pilot, levels)
        if size:
            shift = with_more_questions(chance, shift, q, size.growth)
            decided.append(
                replay(arm + shift, baseline, q / size.growth, comparisons, size.seeds).ending == "better"
            )
    print(f"decided by the advice: {np.mean(decided):.1%} of {len(decided)}")
    assert np.mean(decided) >= 0.7
