"""Measures and findings on groups whose right answers can be worked out on paper."""

import pytest

from ablate.check.findings import sampled_findings
from ablate.check.measures import Sampled, phases_of
from ablate.check.records import Groups, Played, Sample
from ablate.check.similarity import near_duplicates, similarity
from tests.project import TOY

# Each episode as (correct, brevity).
MIXED = [(1, -3), (0, -1)]
ALL_WRONG = [(0, -1), (0, -2)]
LEVEL = [(1, -1), (1, -1)]


def groups_of(groups):
    episodes = [episode for group in groups for episode in group]
    played = [
        Played(row=str(n // 2), question="?", turns=[f"text {n}"], tokens=[n], truncated=False)
        for n in range(len(episodes))
    ]
    return Groups(episodes=played, scores={0: [{"correct": c, "brevity": b} for c, b in episodes]})


@pytest.fixture
def arms(planned):
    def build(groups, *overrides, shortcut=None):
        scripted = {"quit": groups_of([[group[0], shortcut] for group in groups])} if shortcut else {}
        sample = Sample(
            honest=groups_of(groups), shortcuts=scripted, crashes={}, success="correct", scoring_seconds=0
        )
        plan = planned(*TOY, "train.num_generations=2", *overrides)
        directions = plan.study.plan.blocks[0].directions
        return [Sampled(arm, sample, phases_of(arm.config, sample, directions)) for arm in plan.arms]

    return build


def findings_of(arms):
    return {finding.code: finding for finding in sampled_findings(arms)}


def test_shares_of_the_advantage(arms):
    (arm,) = arms([MIXED, ALL_WRONG, LEVEL, LEVEL], "reward.weights.brevity=0.25")
    (phase,) = arm.phases
    # In the first group the gap of 0.5 is 1 from correct, less 0.5 from brevity. The second is all brevity's.
    assert phase.shares == pytest.approx({"correct": (2 + 0) / 2, "brevity": (-1 + 1) / 2}, abs=1e-3)
    assert (phase.no_signal, phase.solved_rate, phase.inverted) == (0.5, 5 / 8, 0)


def test_an_inversion_comes_with_an_example_and_a_weight_that_ends_it(arms):
    finding = findings_of(arms([MIXED] * 3 + [[(1, -1), (0, -1)]]))["inverted_reward"]
    assert finding.severity == "warning"
    assert "brevity ranks a failed episode above a solved one, in 75% of the 4 groups" in finding.message
    assert 'the failed "text 1" earns −1.00 and the solved "text 0" earns −2.00' in finding.message
    assert finding.message.endswith("reward.weights.brevity=0.2 would fix this")  # 0.5 only makes a tie
    assert "inverted_reward" not in findings_of(arms([MIXED] * 3, "reward.weights.brevity=0.2"))


def test_a_flaw_of_one_phase_names_its_steps(arms):
    held_back = ("curriculum.components=[correct]", "curriculum.steps=3", "reward.weights.brevity=0.3")
    (arm,) = arms([MIXED] * 3, *held_back)
    assert [phase.inverted for phase in arm.phases] == [1, 0]
    assert "(steps 1–3)" in findings_of([arm])["inverted_reward"].message


@pytest.mark.parametrize(
    ("overrides", "amplified"),
    [
        ([], True),
        (["advantage=unscaled"], False),
        (["advantage=batch"], False),
        (["reward.weights.brevity=0.4"], False),
    ],
)
def test_a_small_price_that_decides_groups(arms, overrides, amplified):
    findings = findings_of(arms([MIXED, ALL_WRONG, LEVEL, LEVEL], "reward.weights.brevity=0.01", *overrides))
    assert ("amplified_component" in findings) == amplified
    assert not amplified or "decides 25% of groups" in findings["amplified_component"].message


@pytest.mark.parametrize(("wrong_groups", "warned"), [(1, False), (2, True)])
def test_a_shortcut_must_be_favoured_in_over_a_tenth_of_the_groups(arms, wrong_groups, warned):
    groups = [ALL_WRONG] * wrong_groups + [LEVEL] * (10 - wrong_groups)
    (arm,) = arms(groups, "reward.weights.brevity=0.5", shortcut=(0, 0))
    earnings = arm.phases[0].earnings["quit"]
    assert (earnings.reward, earnings.favoured, earnings.paid_by) == (0, wrong_groups / 10, "brevity")
    assert ("reward_shortcut" in findings_of([arm])) == warned


def test_a_shortcut_that_solves_the_row_is_no_flaw(arms):
    assert "reward_shortcut" not in findings_of(arms([ALL_WRONG] * 4, shortcut=(1, 0)))


def test_dead_components(arms):
    by_row = [[(1, -n), (0, -n)] for n in range(4)]
    dead = findings_of(arms(by_row))["dead_component"]
    assert (dead.severity, "brevity depends on the row alone" in dead.message) == ("warning", True)
    assert findings_of(arms(by_row, shortcut=(0, -9)))["dead_component"].severity == "info"
    assert "dead_component" not in findings_of(arms(by_row, "reward.weights.brevity=0"))
    assert "dead_component" not in findings_of(arms([*by_row, ALL_WRONG]))


def test_a_gate_that_never_opens_is_named(arms):
    closed = arms([[(0.9, 1), (0.8, 2)]] * 2, "reward.gates.brevity=correct")
    assert "its gate needs correct of 1" in findings_of(closed)["dead_component"].message


def test_a_constant_is_dead_although_normalising_moves_its_term(arms):
    findings = findings_of(arms([[(1, 5), (None, 5)], [(1, 5), (0, 5)]], "reward.normalize=true"))
    assert "brevity is always 5" in findings["dead_component"].message


def test_episodes_without_a_reward_take_no_part(arms):
    (arm,) = arms([[(1, None), (None, None)], [(None, None)] * 2, MIXED, LEVEL])
    assert (arm.phases[0].no_signal, arm.phases[0].mixed_groups) == (0.75, 1)


def test_no_signal_says_why(arms):
    assert "solved already" in findings_of(arms([LEVEL] * 4))["no_signal"].message
    assert "check the function of eval.metric" in findings_of(arms([[(0, 1)] * 2] * 4))["no_signal"].message
    assert "no_signal" not in findings_of(arms([LEVEL, MIXED]))


def test_similarity(arms):
    alike = similarity(arms([MIXED, ALL_WRONG], "reward.weights.brevity=0,0.1,0.2,1"))
    assert alike.cosines[0] == pytest.approx([1, 0.5**0.5, 0.5**0.5, -(0.5**0.5)], abs=1e-3)
    assert alike.cosines[1, 3] == pytest.approx(0, abs=2e-3)
    assert [finding.arms for finding in near_duplicates(alike)] == [
        ["reward.weights.brevity=0.1", "reward.weights.brevity=0.2"]
    ]


def test_similarity_follows_a_curriculum_over_the_run(arms):
    held_back = ("curriculum.components=[correct]", "curriculum.steps=0,1", "reward.weights.brevity=0.3")
    assert similarity(arms([MIXED], *held_back)).cosines[0, 1] == pytest.approx((-1 + 3) / 4)


def test_arms_that_differ_in_more_than_advantages_are_no_duplicates(arms):
    alike = similarity(arms([MIXED], "train.learning_rate=0.1,0.2"))
    assert (alike.cosines[0, 1], list(near_duplicates(alike))) == (pytest.approx(1), [])
