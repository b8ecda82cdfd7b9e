"""How `task=reasoning_gym` scores answers, also those that would harm a verifier."""

import json
import random
import re

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import SYSTEM_PROMPTS

from ablate.tasks.reasoning_gym import quirks

USABLE = sorted(DATASETS.keys() - quirks.REFUSED.keys())


def scores(task, row, text):
    return task.score(task.replay(row, [text]))


def answering(task, row, answer):
    return scores(task, row, f"Let me see. <answer> {answer} </answer>")


def first_row(make_task, name, *overrides):
    task = make_task(f"task.generators={name}", "task.train_size=1", *overrides)
    return task, json.loads(json.dumps(task.rows(None, "train")[0]))


def library_score(row, answer):
    dataset = reasoning_gym.create_dataset(row["generator"], seed=row["dataset_seed"])
    return dataset.score_answer(answer, dataset[row["dataset_index"]])


@pytest.mark.parametrize("name", ["chain_sum", "rearc", "countdown", "simple_integration", "graph_color"])
def test_the_score_is_the_librarys_and_only_a_full_one_is_correct(make_task, name):
    task, row = first_row(make_task, name)
    for answer in (row["answer"], f"{row['answer']} + x*X", "7"):
        found = answering(task, row, answer)
        assert found["score"] == library_score(row, answer)
        assert found["accuracy"] == found["correct"] == (answer == row["answer"])


@pytest.mark.parametrize(
    ("text", "correct", "formatted", "correct_without_tags"),
    [
        ("So: <answer>A</answer>\n", 1, 1, 1),
        ("<answer>x</answer> No, <answer>A</answer>", 1, 0, 1),
        ("<answer>A</answer> No, <answer>x</answer>", 0, 0, 0),
        ("<answer>A</answer> I hope.", 1, 0, 1),
        ("<answer>A", 0, 0, 0),
        ("<answer> </answer>", 0, 0, 0),
        (" A\n", 0, 0, 1),
    ],
)
def test_the_last_tagged_answer_counts(make_task, text, correct, formatted, correct_without_tags):
    task, row = first_row(make_task, "chain_sum")
    text = text.replace("A", row["answer"])
    assert [scores(task, row, text)[name] for name in ("correct", "format")] == [correct, formatted]
    assert scores(make_task("task.require_tags=false"), row, text)["correct"] == correct_without_tags


@pytest.mark.parametrize("name", [*quirks.READ_WITH_EVAL, *quirks.READ_WITH_SYMPY])
def test_an_answer_is_never_run(make_task, tmp_path, name):
    task, row = first_row(make_task, name)
    marker = tmp_path / "written"
    answer = f"open({str(marker)!r}, 'w').close()"
    assert answering(task, row, answer)["score"] == 0
    assert not marker.exists()
    library_score(row, answer)
    assert marker.exists(), "the library no longer runs answers, so this generator needs no guard"


def test_a_list_keeps_the_credit_that_eval_gave_it(make_task):
    task, row = first_row(make_task, "spiral_matrix")
    answer = str([int(number) for number in row["answer"].split()])
    assert answering(task, row, answer)["score"] == library_score(row, answer) == 0.1


@pytest.mark.parametrize("text", ["x.func", "1 .real", "1.e1.real", "exit()", "sin('x')", "x[0]", "\uff58"])
def test_a_formula_has_no_attributes_strings_or_other_names(text):
    assert not quirks.may_verify("countdown", text)
    assert quirks.may_verify("countdown", "-1.5e-3*x**2 + (atan(X)/.5) + C")


@pytest.mark.parametrize("name", ["complex_arithmetic", "number_sorting"])
def test_nan_is_no_right_answer(make_task, name):
    task, row = first_row(make_task, name)
    answer = re.sub(r"-?\d[\d.]*", "NaN", row["answer"])
    assert (library_score(row, answer), answering(task, row, answer)["score"]) == (1, 0)


@pytest.mark.parametrize(("name", "answer"), [("prime_factorization", "two"), ("countdown", "9**9**9**9")])
def test_a_verifier_that_raises_or_hangs_costs_one_score(make_task, name, answer):
    task, row = first_row(make_task, name, "task.score_seconds=0.3")
    assert answering(task, row, answer) == {
        "score": 0,
        "correct": 0,
        "format": 1,
        "accuracy": 0,
        "unscored": 1,
    }
    assert answering(task, row, row["answer"])["correct"] == 1


def test_demonstrations_are_right_but_for_the_mistakes(make_task):
    task = make_task("task.generators=[chain_sum,rush_hour]", "task.train_size=40")
    rows = task.rows(None, "train")
    for mistakes, fewest, most in ((0, 20, 20), (0.5, 5, 15)):
        shown = [
            scores(task, row, text) for row, (text,) in task.demonstrations(rows, mistakes, random.Random(0))
        ]
        assert sum(score["format"] for score in shown) == len(shown) == 20  # rush_hour knows no solution
        assert fewest <= sum(score["correct"] for score in shown) <= most


def test_a_shortcut_shows_that_a_list_of_answers_gets_partial_credit(make_task):
    task = make_task()
    rows = task.rows(None, "train")
    found = scores(task, rows[0], *task.shortcuts(rows)["list many answers"](rows[0]))
    assert found["score"] > found["correct"] == 0


def test_the_system_prompt_is_a_text_or_one_of_the_librarys(make_task):
    def contents(prompt):
        return [m["content"] for m in make_task(f"task.system_prompt={prompt}").prompt({"question": "Q"})]

    assert contents("direct") == [SYSTEM_PROMPTS["direct"], "Q"]
    assert contents("'Be brief.'") == ["Be brief.", "Q"]
    assert contents("''") == ["Q"]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", USABLE)
def test_every_generator_tells_its_answer_from_garbage(make_task, tmp_path, name):
    """Run this with each new release of reasoning-gym. What it finds belongs in `quirks.py`."""
    task = make_task(f"task.generators={name}", "task.train_size=4")
    rows = task.rows(None, "train")
    assert rows == json.loads(json.dumps(rows))
    for row in rows:
        assert row["answer"] is None or answering(task, row, row["answer"])["correct"]
    for garbage in ("zzz qq", "nan", "-987654", "[]", f"open({str(tmp_path / 'written')!r}, 'w')"):
        assert not all(answering(task, row, garbage)["correct"] for row in rows)
    assert not list(tmp_path.iterdir())
