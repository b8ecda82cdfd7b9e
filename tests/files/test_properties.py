"""Generated inputs, the same ones in every run, for the parsers, the ids and the importer."""

import csv
import io
import json
import math
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import ablate
from ablate.planning.hydra.overrides import parse, quoted
from ablate.planning.identity.ids import run_identity
from ablate.report.importers.core.assemble import Choices, import_results
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.ids import digest
from ablate.spec.plan import escape
from ablate.spec.reader import read_json, read_rows, read_yaml
from ablate.spec.reader.cells import Ambiguous, number, unpacked, whole


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture
def put(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


TEXT = st.text("ab01 ,;\t\n\"'\\#:-[]{}é茶\U0001f600", max_size=8)
WORDS = st.sampled_from(["007", "NA", "null", "no", "1e-5", "1,5", "q", "1:30"])
CELL = WORDS | TEXT.map(str.strip)
FLOATS = st.floats(-1e9, 1e9)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | WORDS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = [*"{}[],;:\"'\\\n\r\t #&*!|>-?%@`a1.\0\xa0\ufeff", "<<", "---", "sep=", "NaN", "!!int ", "no", "q"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=24).map("".join)


@seeded(150)
@given(
    rows=st.lists(st.tuples(CELL.filter(bool), CELL, CELL), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "My rows\n", "Made on,Monday\n\n"]),
    end=LINE_ENDS,
    encoding=ENCODINGS,
)
def test_any_table_survives_any_way_of_saving_it(put, rows, delimiter, quoting, title, end, encoding):
    text, names = io.StringIO(), ("question", "answer", "note")
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows([names, *rows])
    path = put("d.csv", (title + text.getvalue()).replace("\n", end).encode(encoding))
    assert [tuple(row[name] for name in names) for _, row in read_rows(path, ["question"])] == rows


@seeded(80)
@given(value=VALUES, end=LINE_ENDS, encoding=ENCODINGS)
def test_any_value_survives_json_yaml_and_a_cell(put, value, end, encoding):
    row = {"value": value}

    def saved(name, text):
        return put(name, text.replace("\n", end).encode(encoding))

    assert [row for _, row in read_rows(saved("d.jsonl", json.dumps(row, ensure_ascii=False) + "\n"))] == [
        row
    ]
    assert read_yaml(saved("d.yaml", json.dumps(row, indent=1, ensure_ascii=False))) == row
    assume("1e-5" not in str(value))  # PyYAML writes this text bare, since it does not see a number in it
    assert read_yaml(saved("d.yaml", yaml.safe_dump(row, allow_unicode=True))) == row
    assert unpacked(repr(row)) == unpacked(json.dumps(row)) == row


@seeded(250)
@given(content=NOISE.map(str.encode) | st.binary(max_size=24))
def test_any_bytes_are_read_or_refused_by_name(put, content):
    def rows(path):
        return list(read_rows(path, ["q"]))

    for name, read in (("d.csv", rows), ("d.jsonl", rows), ("d.json", read_json), ("d.yaml", read_yaml)):
        try:
            read(put(name, content))
        except UserError as error:
            assert name in str(error)


@seeded(150)
@given(text=NOISE | TEXT)
def test_any_text_is_parsed_or_refused(text):
    assert parse(f"key={quoted(text)}", {}).choices[0].value == text
    unpacked(text)
    for read in (lambda: parse(f"key={text}", {}), lambda: number(text, ""), lambda: whole(text, "")):
        with suppress(UserError, Ambiguous):
            read()


@seeded(150)
@given(
    value=FLOATS,
    decimals=st.integers(1, 6),
    marks=st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), ("\xa0", ","), ("'", ".")]),
    percent=st.booleans(),
)
def test_a_number_is_read_right_or_asked_about(value, decimals, marks, percent):
    text = f"{value:,.{decimals}f}".translate({ord(","): marks[0], ord("."): marks[1]})
    try:
        found = number(text + " %" * percent, "")
    except Ambiguous:
        assert (marks[1], decimals) == (",", 3)
    else:
        assert math.isclose(found, round(value, decimals) / (100 if percent else 1))


@seeded(150)
@given(
    names=st.lists(
        st.text("./\\%2E\0 aé", min_size=1, max_size=5) | st.text(min_size=190),
        min_size=2,
        max_size=2,
        unique=True,
    )
)
def test_any_name_is_one_folder_of_its_own(names):
    first, second = map(escape, names)
    assert first != second
    assert Path(first).name == first and not first.startswith(".") and "\0" not in first
    assert len(first.encode()) <= 255


DECIDING = st.fixed_dictionaries(
    {
        "weights": st.dictionaries(st.sampled_from("abc"), st.integers(1, 3), min_size=1),
        "learning_rate": st.sampled_from([1e-6, 1e-5]),
        "max_steps": st.integers(99, 101),
        "beta": st.sampled_from([0.01, 0.1]),
    }
)
INCIDENTAL = st.fixed_dictionaries(
    {"name": TEXT, "data": TEXT, "save_steps": st.integers(1, 9), "respelled": st.booleans()}
)


def run_id(deciding, incidental):
    weights, data = deciding["weights"], f"/{incidental['data']}"
    if incidental["respelled"]:
        weights = {name: float(weights[name]) for name in reversed(weights)}
    config = Config(
        name=incidental["name"],
        task={"_target_": "ablate.tasks.prompts.Prompts", "data": data},
        model={"scratch": {}},
        warm_start={"steps": 1},
        reward={"weights": weights},
        train={key: deciding[key] for key in ("learning_rate", "max_steps")}
        | {"trl": {"beta": deciding["beta"]}, "save_steps": incidental["save_steps"]},
        eval={"limit": incidental["save_steps"]},
    )
    inputs = {f"data:{data}": "content", "code:ablate.tasks.prompts.Prompts": "source"}
    return digest([run_identity(config, inputs, quick_test=False), 42])


@seeded(100)
@given(
    first=DECIDING,
    other=DECIDING,
    key=st.sampled_from(["weights", "learning_rate", "max_steps", "beta"]),
    here=INCIDENTAL,
    there=INCIDENTAL,
)
def test_two_runs_share_an_id_exactly_if_they_train_alike(first, other, key, here, there):
    second = first | {key: other[key]}
    assert run_id(first, here) == run_id(first, there)
    assert (run_id(first, here) == run_id(second, there)) == (first == second)


SCORES = st.dictionaries(
    st.tuples(
        st.sampled_from(["base", "f1 only", "../up", "é,;", "NA", "007"]),
        st.integers(0, 2),
        st.sampled_from([10, 1200]),
        st.sampled_from(["nq", "pop/qa"]),
    ),
    st.integers(0, 10_000).map(lambda score: score / 10_000),
    min_size=1,
    max_size=8,
)


@seeded(40)
@given(
    scores=SCORES,
    order=st.permutations(range(5)),
    spell=st.sampled_from([repr, "{:.2%}".format, lambda score: f"{score:.4f}".replace(".", ",")]),
    style=st.sampled_from([str.lower, str.upper]),
    encoding=ENCODINGS,
)
def test_an_import_holds_the_sources_scores_and_no_others(scores, order, spell, style, encoding):
    lines = [list(map(style, ["arm", "seed", "step", "dataset", "em"]))]
    lines += [[*key, spell(score)] for key, score in scores.items()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "r.csv").open("w", encoding=encoding, newline="") as text:
            csv.writer(text, delimiter=";").writerows([line[index] for index in order] for line in lines)
        study, skipped, _ = import_results(folder / "r.csv", folder / "study", Choices())
        frame = ablate.load(study.path).scores.query("metric == 'em'")
        assert frame.set_index(["arm", "seed", "step", "dataset"])["value"].to_dict() == scores
        assert not skipped
        assert {path.name for path in folder.iterdir()} == {"r.csv", "study"}
