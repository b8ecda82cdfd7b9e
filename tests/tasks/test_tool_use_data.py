import json
import random

import pytest

from ablate.spec.errors import UserError
from ablate.tasks.tool_use import ToolUse
from ablate.tasks.tool_use.environment import (
    CACHE,
    DOWNLOAD,
    RECENT,
    SEARCH,
    TRANSLATE,
    Session,
    invented_papers,
)
from ablate.tasks.tool_use.protocol import Call


def make_task(**options):
    return ToolUse(ToolUse.Config(target="ablate.tasks.tool_use.ToolUse", **options))


@pytest.fixture(scope="module")
def training_rows():
    return make_task().rows(None, "train")


def test_evaluation_has_200_requests_that_training_never_sees(training_rows):
    train = {row["task"] for row in training_rows}
    test = {row["task"] for row in make_task().rows(None, "test")}
    dev = {row["task"] for row in make_task(held_out="dev").rows(None, "test")}
    assert len(test) >= 200
    assert not (train & test or train & dev or dev & test)


def test_generation_repeats(training_rows):
    assert make_task(train_size=50).rows(None, "train") == training_rows[:50]


@pytest.mark.parametrize("mistakes", [0, 0.35])
def test_demonstrations_are_as_imperfect_as_asked(training_rows, mistakes):
    task = make_task()
    shown = task.demonstrations(training_rows[:600], mistakes, random.Random(0))
    successes = [task.score(task.replay(row, turns))["strict_success_rate"] for row, turns in shown]
    assert 1 - sum(successes) / len(successes) == pytest.approx(mistakes, abs=0.1 if mistakes else 0)


def test_each_form_of_ref():
    papers, session = invented_papers(), Session(invented_papers())
    assert session.call(Call(DOWNLOAD, {"ref": None})).startswith("Error")
    assert session.call(Call(DOWNLOAD, {"ref": 1})).startswith("Error")
    session.call(Call(RECENT, {"aspect": "cs.CV", "days": 1, "max_results": 100}))
    assert [paper.aspects for paper in session.listing] == [{"CV"}] * 4
    second = session.listing[1]
    assert session.call(Call(DOWNLOAD, {"ref": "2"})) == f"Downloaded: {second.title}"
    assert session.call(Call(CACHE, {})) == f"Cached: {second.title}"
    assert session.call(Call(TRANSLATE, {"ref": papers[-1].id[:-2]})) == f"Translated: {papers[-1].title}"
    assert second.title[:-2] in session.call(Call(CACHE, {"ref": second.title[:-2].upper()}))
    assert session.call(Call(DOWNLOAD, {"ref": 0})).startswith("Error")


def test_the_users_catalogue(tmp_path):
    path = tmp_path / "papers.csv"
    path.write_text(
        "id,title,categories,published\n1.1,Old Owls,cs.AI,2020-01-01\n1.2,New Owls,cs.AI cs.CL,2020-01-20\n"
    )
    session = make_task(catalogue=str(path)).start({})
    assert session.call(Call(RECENT, {"aspect": "CL"})) == "Found 1 papers: New Owls"
    assert session.call(Call(SEARCH, {"query": "all:owls"})) == "Found 2 papers: New Owls; Old Owls"


def test_rows_whose_expected_calls_fail_are_named(shared_data):
    task = make_task()
    (warning,) = task.row_warnings(
        task.rows(str(shared_data / "arxiv_tools" / "tasks_expanded_62.json"), "train")
    )
    assert "ref_stress_learning_state" in warning
    assert not list(task.row_warnings(task.rows(None, "test")))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": "x"}, "tasks.jsonl:1: expected_tools is required"),
        ({"task": "x", "expected_tools": ["a"], "expected_tool_args": []}, "an entry for each"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=message):
        make_task().rows(str(tmp_path / "tasks.jsonl"), "train")
