"""What a trace keeps of its row."""

import json
from datetime import date
from decimal import Decimal

import numpy as np
import pytest

from ablate.evaluate.columns import CUT, LONGEST_IN_WIDE_ROW, LONGEST_VALUE, kept_columns
from ablate.evaluate.traces import make_trace
from ablate.tasks.prompts import Prompts, PromptsConfig
from ablate.tasks.scorer import Scorer

KEY = "correct-horse-battery"


def stored(row):
    return json.loads(json.dumps(kept_columns(row, ["id"], [KEY]), allow_nan=False))


def test_a_trace_has_the_other_columns_once_as_the_file_spells_them(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    data = tmp_path / "rows.csv"
    data.write_text(f"ID,Question,Source Name,answer,note\nq1,1+1=,book,2,call with {KEY}\n")
    task = Prompts(PromptsConfig(_target_="ablate.tasks.prompts.Prompts", prompt_field="question"))
    (row,) = task.rows(str(data), "test")
    trace = make_trace(Scorer(task), task.replay(row, ["2"]), {})
    assert (trace["id"], trace["prompt"]) == ("q1", "1+1=")
    assert trace["columns"] == {"Source Name": "book", "answer": "2", "note": "call with (hidden)"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (float("nan"), None),
        (float("-inf"), "-inf"),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.array([[0.5, np.nan]], dtype="float32"), [[0.5, None]]),
        (date(2024, 2, 29), "2024-02-29"),
        (Decimal("1.10"), "1.10"),
        (b"\x89PNG", "<4 bytes>"),
        ({(1, 2): {"b", "a"}}, {"(1, 2)": ["a", "b"]}),
        (object(), "<object>"),
        pytest.param(10**5000, "<int>", id="huge"),
        ({"api_key": "abc123", "level": 2}, {"api_key": "(hidden)", "level": 2}),
        ("postgres://me:hunter2@db/x", "postgres://(hidden)@db/x"),
    ],
)
def test_any_value_becomes_json(value, expected):
    assert stored({"value": value}) == {"value": expected}


def test_long_values_are_cut_and_short_ones_stay():
    endless = []
    endless += [endless] * 50
    row = {"text": "x" * 10**6, "numbers": list(range(10**5)), "endless": endless, "level": "hard"}
    kept = stored(row)
    assert kept.pop("level") == "hard"
    assert all(value.endswith(CUT) and len(value) == LONGEST_VALUE + len(CUT) for value in kept.values())
    wide = stored({f"passage {n}": "y" * 900 for n in range(20)} | {"level": "hard"})
    assert (wide["level"], wide["passage 7"]) == ("hard", "y" * LONGEST_IN_WIDE_ROW + CUT)


def test_a_cut_leaves_no_part_of_a_key():
    assert "correct" not in stored({"text": "x" * (LONGEST_VALUE - 10) + KEY + "x" * 50})["text"]
