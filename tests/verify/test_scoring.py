import threading

import pytest

from ablate.rewards.weights import total_reward
from ablate.spec.errors import ServiceError
from ablate.store.root import Store
from ablate.tasks.loading import build_task
from ablate.tasks.verify.answers import same_answer
from tests.servers import scripted
from tests.verify.problems import LOOK, problem, submit


@pytest.fixture
def scored(configure):
    def score(row, turns, *overrides):
        config = configure(*overrides)
        task = build_task(config.task)
        scores = task.score(task.replay(task.check_row(row), turns))
        return scores | {"reward": total_reward(scores, config.reward.weights, config.reward)}

    return score


@pytest.mark.parametrize(
    ("turns", "reward"),
    [
        ([LOOK] * 3 + [submit(7)], 0.85),
        ([LOOK] * 3 + [submit(3)], -0.15),
        ([LOOK] * 5 + [submit(7)], 0.85),
        ([LOOK, "It is 7."], -0.05),
        ([submit(7)], 1),
        ([submit("")], 0),
    ],
)
def test_the_reward_is_the_outcome_less_the_explores(scored, turns, reward):
    scores = scored(problem("3", "4", "5"), turns, "reward.weights.per_explore=0.05")
    assert scores["reward"] == pytest.approx(reward)
    assert scores["accuracy"] - scores["cost"] == pytest.approx(reward)


@pytest.mark.parametrize(
    ("overrides", "cost"),
    [
        ((), 2 * 0.1 + 2 * 0.03),
        (("reward.weights.per_explore=0.01",), 2 * 0.01 + 2 * 0.03),
        (("reward.weights.per_explore=0",), 2 * 0.03),
        (("reward.weights.per_usd=10",), 2 * 0.1 + 10 * 0.03),
    ],
)
def test_each_price_of_the_config_replaces_the_rows_own(scored, overrides, cost):
    candidates = [
        {"answer": "3", "cost_usd": 0.01},
        {"timed_out": True, "cost_usd": 0.02},
        {"answer": 7, "cost_usd": 5},
    ]
    scores = scored(
        problem(*candidates, cost={"per_explore": 0.1, "per_usd": 2}), [LOOK, LOOK, submit(7)], *overrides
    )
    assert [scores[name] for name in ("reward", "cost", "cost_usd")] == pytest.approx([1 - cost, cost, 0.03])


@pytest.mark.parametrize(
    ("explores", "answer", "expected"),
    [
        (0, "7", (None, None, None)),
        (1, "3", (None, 1, 1)),
        (2, "3", (0, 1, 1)),
        (3, "$4$", (0, 0, 1)),
        (4, "7", (1, 0, 0)),
    ],
)
def test_what_the_policy_follows(scored, explores, answer, expected):
    scores = scored(problem("3", "4", "4", "7"), [LOOK] * explores + [submit(answer)])
    assert (scores["accuracy_disagree"], scores["follows_first"], scores["follows_vote"]) == expected


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("  New   York ", "new york"),
        (r"$\boxed{\frac{1}{2}}$", r"\frac{1}{2}"),
        ("0.5", r"\dfrac12"),
        ("5600", "5,600"),
        ("18.00", "18"),
        ("$18", "18"),
        (r"\$18", "18"),
        ("x = 18", "18"),
        ("1+x", "x+1"),
        (r"2\sqrt{2}", r"\sqrt{8}"),
        (r"3\frac{1}{2}", "3.5"),
        ("0.333333", r"\frac{1}{3}"),
        ("2xy", "2yx"),
        ("2 x", r"x \cdot 2"),
        ("3 + 2t", "2t+3"),
        ("90", r"90^\circ"),
        (r"30\text{ degrees}", "30°"),
        ("2AB", "2BA"),
        ("(1, 2)", "(1,2)"),
        ("1 or 2", "2, 1"),
        ("y = 2x + 1", "y=1+2x"),
        ("5cm", r"5.0\,\text{cm}"),
        ("5 Kilometres", "5 km"),
        (r"\frac{1}{2} m/s^2", r"0.5 \mathrm{m/s}^{2}"),
        (r"4\pi \text{ cm}^2", r"\pi \cdot 4 cm^2"),
        ("20°C", r"20^\circ \text{C}"),
        ("6.6e-34", r"6.60 \times 10^{-34}"),
        ("6.6e-34 J", r"66 \cdot 10^{-35} \text{ J}"),
        ("1e-7", r"\frac{1}{10^{7}}"),
        ("2^{-100}", r"\frac{1}{2^{100}}"),
        ("0.00002x", r"\frac{x}{50000}"),
        (r"\text{H}_2\text{O}", "H₂O"),
        ("h2o", "H2O"),
        ("2024/1/2", "2024-01-02"),
        ("March 2 , 2024", "march 2, 2024"),
        ("Zoe\u0308", "Zoë"),
    ],
)
def test_equal_answers(answer, truth):
    assert same_answer(answer, truth)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("17", "18"),
        ("", "18"),
        ("$$", "$"),
        ("17 or 18", "18"),
        ("17, 18", "18"),
        ("17$ $18", "18"),
        (r"17 \boxed{18}", "18"),
        (r"\boxed{17} \boxed{18}", "18"),
        ("3 4", "7"),
        ("silent", "listen"),
        ("0.0000001", "0.0000002"),
        ("9" * 5000, "18"),
        ("{(" * 40, "18"),
        ("2m", "2"),
        ("10 kg", "10"),
        ("2x+3m", "2x+3"),
        ("2ab", "2"),
        ("5 cm", "5 km"),
        ("5 cm", "6 cm"),
        ("x = 5 cm", "x = 5 km"),
        (r"5\text{ cm}", r"5\text{ cm}^2"),
        (r"5\text{ million}", "5"),
        ("5 mN", "5 Nm"),
        ("5ms", "5sm"),
        ("5 mW", "5 MW"),
        ("3 m/s", "3 s/m"),
        ("20°C", "20°F"),
        ("3 am", "3 pm"),
        ("2 hours 30 minutes", "30 hours 2 minutes"),
        ("6.6e-34", "1.6e-19"),
        ("6.6E-34", "0"),
        (r"\frac{1}{2^{100}}", r"\frac{1}{2^{101}}"),
        ("10^{-34}", "10^{-19}"),
        ("x = 0.0000001", "x = 0.0000002"),
        ("(1, 2e-9)", "(1, 3e-9)"),
        ("10^{-20} x", "10^{-30} x"),
        ("H2O", "O2H"),
        ("C_2H_6", "H_6C_2"),
        ("C2H6", "C3H4"),
        ("Ca(OH)2", "Ca(HO)2"),
        ("CoCl2", "COCl2"),
        ("2024-01-02", "2024-02-01"),
        ("2024-01-02", "2021"),
        ("1/2/2024", "2/4/2024"),
        ("2 March 2024", "4 March 1012"),
        ("10:30", "1:03"),
        ("10:30", "05:15"),
        ("3-5", "1-3"),
        ("1.2.3", "1.3.2"),
        ("Route 66", "Outer 66"),
        ("1 " + "a " * 240 + "!", "18"),
    ],
)
def test_unequal_answers(answer, truth):
    assert not same_answer(answer, truth)


def reply(content):
    return {"choices": [{"message": {"content": content}}]}


@pytest.fixture
def judged(make_task, tmp_path):
    def accuracies(url, answers, *overrides):
        task = make_task(f"task.judge.url={url}", "task.judge.model=m", "task.judge.retries=0", *overrides)
        task.prepare(Store(tmp_path), "test", print)
        episodes = [task.begin(task.check_row(problem("3"))) for _ in answers]
        task.advance(episodes, list(map(submit, answers)))
        return [task.score(episode)["accuracy"] for episode in episodes]

    return accuracies


def test_the_judge_hears_what_the_rules_reject_together_and_once(judged):
    asked, both = [], threading.Barrier(2, timeout=30)

    def judge(path, body, headers):
        asked.append((path, body["model"]))
        both.wait()
        return reply(
            "<think>No.</think> **Yes**" if body["messages"][1]["content"].endswith("seven") else "no"
        )

    answers = ["7.0", "seven", "six", "seven", ""]
    with scripted(judge) as url:
        assert judged(url, answers) == judged(url, answers) == [1, 1, 0, 1, 0]
        assert asked == [("/v1/chat/completions", "m")] * 2
        judged(f"{url}/v1", answers, "task.judge.model=other")
    assert asked[2:] == [("/v1/chat/completions", "other")] * 2


@pytest.mark.parametrize(
    "fault",
    [(500, b"down"), (401, b"who?"), b"<html>", {"choices": []}, reply(None), reply("Nothing to say")],
)
def test_a_judge_that_fails_is_an_error_and_leaves_no_verdict(judged, fault):
    with scripted(lambda *_: fault) as url, pytest.raises(ServiceError, match="the judge at"):
        judged(url, ["seven"])
    with scripted(lambda *_: reply("yes")) as url:
        assert judged(url, ["seven"]) == [1]


def test_the_shortcuts_earn_what_the_baselines_do(make_task):
    task = make_task()
    rows = task.rows(None, "test")
    earned = {
        name: sum(task.score(task.replay(row, turns(row)))["correct"] for row in rows[:100]) / 100
        for name, turns in task.shortcuts(rows).items()
    }
    references = task.references(rows[:100])
    assert earned["submit the first candidate"] == references["first candidate"]["accuracy"]
    assert earned["submit the vote"] == references["majority"]["accuracy"]
    assert (
        max(earned[name] for name in ("say nothing", "submit without looking", "submit every answer")) < 0.15
    )
