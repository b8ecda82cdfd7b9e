import json
import random
from statistics import fmean

import pytest

from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows
from ablate.tasks.data_checks import traits_of
from ablate.tasks.verify.answers import same_answer
from ablate.tasks.verify.data import MODULUS, generate_problems
from ablate.tasks.verify.scoring import baselines
from tests.verify.problems import LOOK, as_verl, problem, submit, write_parquet


@pytest.mark.parametrize("layout", ["flat", "verl"])
def test_the_baselines_on_the_real_candidates(make_task, real_file, tmp_path, layout):
    if layout == "verl":
        real_file = write_parquet(
            tmp_path / "rows.parquet", [as_verl(row) for _, row in read_rows(real_file)]
        )
    task = make_task()
    rows = task.rows(str(real_file), "test")
    counts = {name: [round(line[name] * 1319) for line in baselines(rows)] for name in ("majority", "oracle")}
    assert (len(rows), rows[5]["id"]) == (1319, "gsm8k-test-5")
    assert counts == {"majority": [286, 286, 417, 583], "oracle": [286, 579, 698, 887]}
    assert task.references(rows) == {
        "first candidate": {"accuracy": 286 / 1319, "explores": 1},
        "majority": {"accuracy": 583 / 1319, "explores": 4},
        "oracle": {"accuracy": 887 / 1319, "explores": 4},
    }
    (warning,) = task.row_warnings(rows)
    assert "candidate 4 is right in 56% of rows and candidate 1 in 22%" in warning


def test_answer_equality_agrees_with_every_real_grade(real_file):
    rows = [row for _, row in read_rows(real_file)]
    graded = [
        (c["answer"], row["ground_truth"], c["is_correct"]) for row in rows for c in row["cached_candidates"]
    ]
    assert [case for case in graded if same_answer(*case[:2]) != case[2]] == []


def test_a_shuffle_follows_the_question_and_comes_after_the_split(make_task, real_file, tmp_path):
    rows = [row for _, row in read_rows(real_file)][:400]
    copies = [row | {"question_id": f"copy {n}"} for n, row in enumerate(rows)]
    (path := tmp_path / "twice.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows + copies))
    settings = (f"task.data={path}", "task.hold_out=0.25")
    task = make_task(*settings, "task.shuffle=true")
    train, test = task.rows(str(path), "train"), task.rows(None, "test")
    assert len(train) + len(test) == 800 and 160 < len(test) < 240
    assert not {row["question"] for row in train} & {row["question"] for row in test}
    assert [row["id"] for row in make_task(*settings).rows(None, "test")] == [row["id"] for row in test]

    def solvers(rows):
        return [tuple(candidate["reasoning"] for candidate in row["candidates"]) for row in rows]

    assert solvers(test[: len(test) // 2]) == solvers(test[len(test) // 2 :])
    assert solvers(test) != solvers(
        make_task(*settings, "task.shuffle=true", "task.shuffle_seed=1").rows(None, "test")
    )
    rates = [fmean(row["candidates"][place]["is_correct"] for row in train) for place in range(4)]
    assert max(rates) - min(rates) < 0.15


def test_odd_rows_are_valid_also_where_parquet_fills_in_nulls(make_task, tmp_path):
    timed_out = {"answer": None, "timed_out": True, "is_correct": True, "cost_usd": 0.5}
    rows = [
        problem("7"),
        problem("1", "2"),
        problem(timed_out, timed_out),
        problem(timed_out, {"answer": "7.0"}),
    ]
    task = make_task()
    read = task.rows(write_parquet(tmp_path / "odd.parquet", list(map(as_verl, rows))), "test")
    assert baselines(read)[-1] == {"explores": 1.75, "first candidate": 0.25, "majority": 0.5, "oracle": 0.5}
    scores = [task.score(task.replay(row, [LOOK, LOOK, submit(7)])) for row in read]
    assert [(s["explores"], s["accuracy"]) for s in scores] == [(1, 1), (2, 1), (2, 1), (2, 1)]
    assert read[0]["data_source"] == "gsm8k"


def test_nested_columns_may_be_json_text_and_a_truth_may_be_zero(make_task):
    row = as_verl(problem("0", truth=0))
    texts = {name: json.dumps(row[name]) for name in ("prompt", "extra_info", "reward_model")}
    task = make_task()
    episode = task.replay(task.check_row(row | texts | {"id": 0}), [LOOK, submit(0)])
    assert (episode.prompt, task.score(episode)["accuracy"]) == (row["prompt"], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cached_candidates": []}, "row b has no candidates"),
        ({"cached_candidates": None}, "row b has no candidates"),
        ({"ground_truth": " "}, "row b has no correct answer"),
        ({"ground_truth": None}, "row b has no correct answer"),
        ({"question": ""}, "row b has no question"),
        (
            {"cached_candidates": [{"text": "7"}]},
            "cached_candidates.0: a candidate needs `answer`; this one has text",
        ),
        ({"cached_candidates": [{"answer": "7", "cost_usd": -1}]}, "cached_candidates.0.cost_usd=-1"),
        ({"cost": {"per_explore": "cheap"}}, "cost.per_explore=cheap"),
        ({"max_explores": 0}, "max_explores=0"),
    ],
)
def test_a_bad_row_is_named(make_task, tmp_path, change, message):
    rows = [problem("7"), problem("7", question_id="b") | change]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match=f"rows.jsonl:2: {message}"):
        make_task().rows(str(path), "train")


def test_the_built_in_problems_can_be_checked_and_mislead_a_vote(make_task):
    splits = {name: generate_problems(name) for name in ("train", "dev", "test")}
    questions = [row["question"] for rows in splits.values() for row in rows]
    assert len(set(questions)) == len(questions)
    for row in splits["test"]:
        a, b, target = row["equation"]
        assert (a * int(row["ground_truth"]) + b) % MODULUS == target
        for candidate in row["cached_candidates"]:
            assert candidate["reasoning"].endswith(f" {target}") == candidate["is_correct"]
    whole = baselines(make_task().rows(None, "test"))[-1]
    assert whole["majority"] < 0.4 < 0.6 < whole["oracle"]


@pytest.mark.parametrize("own_data", [False, True])
def test_demonstrations_without_mistakes_reach_the_oracle(make_task, real_file, own_data):
    task = make_task(f"task.data={real_file}") if own_data else make_task()
    rows = task.rows(task.config.data, "train")[:60]

    def accuracies(mistakes):
        shown = list(task.demonstrations(rows, mistakes, random.Random(0)))
        accuracy = fmean(task.score(task.replay(row, turns))["accuracy"] for row, turns in shown)
        return accuracy, task.references([row for row, _ in shown])["oracle"]["accuracy"]

    clean, flawed = accuracies(0), accuracies(0.5)
    assert clean[0] == clean[1] and flawed[0] < flawed[1] - 0.1


@pytest.mark.parametrize(
    ("trained", "evaluated", "stages"),
    [
        (("7", "3"), ("New York", r"\frac{1}{2}"), []),
        (("7", "3 cm"), ("1+x+2", "3"), []),
        (("7", "7 cm"), ("7", "3"), [["train"]]),
        (("7", "3"), ("6.6e-34", "3"), [["evaluate"]]),
        (("H2O", "3"), ("2024-01-02", "3"), [["train"], ["evaluate"]]),
    ],
)
def test_only_data_with_units_dates_or_tiny_numbers_has_a_trait(
    make_task, tmp_path, trained, evaluated, stages
):
    files = {"train": tmp_path / "train.jsonl", "test": tmp_path / "test.jsonl"}
    for path, (truth, candidate) in zip(files.values(), (trained, evaluated), strict=True):
        path.write_text(json.dumps(problem(candidate) | {"ground_truth": truth}))
    task = make_task(f"task.data={files['train']}", f"task.eval_data={files['test']}")
    sources = {str(path): task.rows(str(path), split) for split, path in files.items()}
    assert [trait.stages for trait in traits_of(task, sources)] == stages


def test_the_built_in_problems_and_the_real_candidates_have_no_trait(make_task, real_file):
    task = make_task()
    sources = {"the held-out data": task.rows(None, "test"), "real": task.rows(str(real_file), "test")}
    assert traits_of(task, sources) == []


@pytest.mark.parametrize(
    ("systems", "overrides", "warning"),
    [
        (
            1,
            ["task.system_prompt=checking"],
            "task.system_prompt replaces the system message in 1 of the rows",
        ),
        (2, [], "only the first of several system messages"),
    ],
)
def test_a_system_message_is_not_lost_in_silence(make_task, systems, overrides, warning):
    def warnings(count):
        task = make_task(*overrides)
        prompt = [*[{"role": "system", "content": "Be brief."}] * count, {"role": "user", "content": "x?"}]
        return list(task.row_warnings([task.check_row(problem("3") | {"prompt": prompt})]))

    assert warnings(systems - 1) == []
    assert warnings(systems)[0].startswith(warning)
