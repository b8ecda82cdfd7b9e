import random
from collections import defaultdict
from itertools import combinations

import pyarrow
import pyarrow.parquet
import pytest

from ablate.retrieval.corpus import CIRCLES, NAMES
from ablate.spec.errors import UserError
from ablate.tasks.search_qa import data
from ablate.tasks.search_qa.data import checked_row


@pytest.mark.parametrize(
    ("given", "answers"),
    [
        ({"golden_answers": ["a", 1999, 7.0]}, ["a", "1999", "7"]),
        ({"Golden Answers": "007"}, ["007"]),
        ({"answer": "NA"}, ["NA"]),
        ({"golden_answers": "null"}, ["null"]),
        ({"golden_answers": '["a, b", "c"]'}, ["a, b", "c"]),
        ({"golden_answers": "['a', \"b's\"]"}, ["a", "b's"]),
        ({"golden_answers": "['a b' 'c']"}, ["a b", "c"]),
        ({"golden_answers": "[REC]"}, ["[REC]"]),
        ({"reward_model": {"ground_truth": {"target": ["a"]}}}, ["a"]),
        ({"golden_answers": None}, []),
        ({}, []),
    ],
)
def test_answers_as_people_save_them(given, answers):
    assert checked_row({"question": "?"} | given)["golden_answers"] == answers


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "?"}, "needs text under `question`; this one has query"),
        ({"question": "?", "golden_answers": [{"text": "a"}]}, "write it as text"),
        ({"question": "?", "golden_answers": [True]}, "write it as text"),
        ({"question": "?", "prompt": "Answer"}, "list of messages"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(UserError, match=message):
        checked_row(row)


def test_a_parquet_rows_own_prompt_is_used_as_it_is(make_task, tmp_path):
    prompt = [{"role": "user", "content": "Mine"}]
    rows = [{"question": "Who?", "golden_answers": ["a"], "prompt": given} for given in (prompt, None)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    task = make_task()
    own, plain = map(task.prompt, task.rows(str(tmp_path / "rows.parquet"), "test"))
    assert own == prompt and plain[0]["content"].endswith("\nQuestion: Who?")


def test_no_name_is_shared_between_splits():
    names = defaultdict(set)
    for split in CIRCLES:
        for row in data.generate_questions(split):
            names[split] |= {name for name in NAMES if name in row["question"] + row["golden_answers"][0]}
    assert [len(found) for found in names.values()] == [40, 40, 40]
    assert all(first.isdisjoint(second) for first, second in combinations(names.values(), 2))


def test_following_the_first_passage_answers_every_held_out_question(make_task):
    task = make_task()
    rows = task.rows(None, "test")
    for row in rows:
        value = row["id"].partition("-")[0]
        for relation in row["path"]:
            observation = task.replay(row, [f"<search>{value} {relation}</search>"]).turns[0].observation
            value = observation.partition(" is ")[2].partition(".")[0]
        assert [value] == row["golden_answers"]
    assert len({row["id"] for row in rows}) == 400


@pytest.mark.parametrize("protocol", ["tags", "tool_calls"])
def test_demonstrations_are_right_unless_meant_to_be_wrong_and_teach_no_fact(make_task, protocol):
    task = make_task(protocol=protocol)
    rows = task.rows(None, "train")[::20]

    def played(mistakes):
        return [task.replay(*shown) for shown in task.demonstrations(rows, mistakes, random.Random(0))]

    clean = played(0)
    assert {task.score(episode)["shaped"] > 0.9 for episode in clean} == {True}
    true = {row["id"]: row["golden_answers"] for split in CIRCLES for row in data.generate_questions(split)}
    assert sum(true.get(e.row["id"]) == e.row["golden_answers"] for e in clean) < 0.03 * len(clean)
    flawed = [task.score(episode) for episode in played(0.35)]
    assert len({(s["em"], s["token_f1"] > 0, s["format"]) for s in flawed}) == 6  # each shape has its say
