import random
import subprocess
import sys

import pytest

from ablate.report.health import IN_WORDS, run_entry, training_flags
from tests.report.studies import Builder, log, run_flags


def noisy(*stretches, noise=0.02):
    chance = random.Random(0)
    return [level + chance.gauss(0, noise) for level, steps in stretches for _ in range(steps)]


def found(flags):
    return [(flag.code, flag.step) for flag in flags]


@pytest.mark.parametrize(
    "records",
    [log([0.5, 0.5], frac_reward_zero_std=[1, 1]), log([0.5] * 3, reward_std=[0, 0, 0]), log([0.0] * 3)],
)
def test_equal_rewards_are_no_signal_even_in_a_short_run(records):
    assert found(training_flags(records)) == [("no_signal", 1)]


HEALTHY = {
    "empty": [],
    "all null": log([None] * 20, kl=[None] * 20, grad_norm=[None] * 20),
    "saturated": log([0.5, 0.7, 0.9] + [1] * 997, frac_reward_zero_std=[0.2, 0.5, 0.8] + [1] * 997),
    "late start": log([0] * 40 + noisy((0.3, 60)), grad_norm=[0.003] * 40 + [1.2] * 60),
    "same mean, but variance": log([0.5] * 3, frac_reward_zero_std=[0, 0, 0]),
    "spikes": log(
        noisy((0.5, 41)), kl=[0.01] * 20 + [9] + [0.01] * 20, grad_norm=[1] * 20 + [900] + [1] * 20
    ),
    "shorter answers": log(noisy((0.5, 40)), completions__mean_length=[900] * 20 + [40] * 20),
    "always short": log(noisy((0.5, 40)), completions__mean_length=[2] * 40),
    "a curriculum lowers the reward": log(
        noisy((1.0, 30), (0.1, 30)), weights__a=[1] * 30 + [0.1] * 30, rewards__a__mean=noisy((1.0, 60))
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_get_no_flag(name):
    assert training_flags(HEALTHY[name]) == []


@pytest.mark.parametrize(
    ("column", "before", "after", "code"),
    [
        ("completions__mean_length", 300, 1, "collapse"),
        ("kl", 0.01, 3.0, "kl_blowup"),
        ("grad_norm", 1.0, 80.0, "gradient_blowup"),
        ("grad_norm", 1.0, float("nan"), "gradient_blowup"),
        ("completions__clipped_ratio", 0.1, 0.9, "truncated"),
    ],
)
def test_a_lasting_symptom_is_flagged_where_it_began(column, before, after, code):
    records = log(noisy((0.5, 50)), **{column: [before] * 30 + [after] * 20})
    assert found(training_flags(records)) == [(code, 31)]
    assert code in IN_WORDS


def test_a_reward_that_is_lost_for_good_is_a_collapse():
    assert found(training_flags(log(noisy((0.8, 40), (0.05, 20))))) == [("collapse", 41)]


@pytest.mark.parametrize(
    ("scores", "flags"),
    [
        ([0.6, 0.2, 0.2, 0.6], [("collapse", 20)]),
        ([0.6, 0.6, 0.6, 0.1], [("collapse", 40)]),
        ([0.6, 0.2, 0.6, 0.6], []),
        ([0.03, 0.01, 0.01, 0.01], []),
    ],
)
def test_a_held_out_collapse_has_to_last_and_be_large(build, scores, flags):
    run = build.run("a", 42, dict(zip([10, 20, 30, 40], scores, strict=True)))
    assert found(run_flags(build.study, run)) == flags


def test_a_fall_within_the_noise_of_few_questions_is_no_collapse(build):
    run = build.run("a", 42, {10: [1, 0, 0, 0, 0]}, start=[1, 1, 1, 0, 0])
    assert run_flags(build.study, run) == []


def test_a_falling_error_is_no_collapse_but_a_rising_one_is(tmp_path):
    build = Builder(tmp_path, direction="lower")
    assert run_flags(build.study, build.run("a", 42, {10: 0.6, 20: 0.1})) == []
    assert found(run_flags(build.study, build.run("b", 42, {10: 0.1, 20: 0.9}))) == [("collapse", 20)]


def test_reward_that_rises_while_the_score_falls_is_hacking_unless_the_weights_raised_it(build):
    curve, rising = {20: 0.7, 60: 0.5}, noisy((0.5, 40), (0.9, 20))
    hacked = build.run("a", 42, curve, training=log(rising))
    reweighted = log(rising, weights__a=[0.5] * 40 + [0.9] * 20, rewards__a__mean=noisy((1.0, 60)))
    assert found(run_flags(build.study, hacked)) == [("reward_hacking", 20)]
    assert run_flags(build.study, build.run("b", 42, curve, training=reweighted)) == []


def test_an_entry_has_codes_details_and_the_cause(build):
    run = build.run("a", 42, {100: None}, state="failed", error="out of memory")
    build.study.run_folder(run).add_provenance(numerics_changed=[{"step": 25, "keys": ["threads"]}])
    entry = run_entry(build.study, run)
    assert (entry["state"], entry["error"], entry["flags"]) == (
        "failed",
        "out of memory",
        ["numerics_changed"],
    )
    assert entry["health"][0]["step"] == 25
    assert build.summary()["runs"] == [entry]


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("ablate", "pydantic pandas"),
        ("ablate.report.health", "numpy scipy pandas torch"),
        ("ablate.report.publish", "pandas matplotlib jinja2 scipy.stats torch ablate.tasks ablate.rollout"),
    ],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; print(*set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    ("weight", "gap", "flags"),
    [(1.0, 0.02, []), (0.6, 0.02, [("sampler_mismatch", 11)]), (1.0, 0.4, [("sampler_mismatch", 11)])],
)
def test_rollouts_that_are_discounted_or_off_the_policy_are_flagged(weight, gap, flags):
    columns = {
        "sampling__importance_sampling_ratio__mean": [1.0] * 10 + [weight] * 10,
        "sampling__sampling_logp_difference__mean": [0.01] * 10 + [gap] * 10,
    }
    assert found(training_flags(log(noisy((0.5, 20)), **columns))) == flags


def test_a_control_is_flagged_for_faults_and_a_collapse_and_not_for_learning_nothing(tmp_path):
    build = Builder(tmp_path)
    training = log(noisy((0.5, 40), (0.9, 20)), kl=[0.01] * 50 + [5.0] * 10)
    run = build.run("shuffled", 42, {20: 0.7, 60: 0.1}, training=training)
    assert {flag.code for flag in run_flags(build.study, run)} == {"reward_hacking", "collapse", "kl_blowup"}
    build.study.plan.arms[0].control = "shuffled"
    assert [flag.code for flag in run_flags(build.study, run)] == ["kl_blowup", "collapse"]
