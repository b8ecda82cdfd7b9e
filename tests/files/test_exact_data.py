"""A task gets the rows that were saved, and the user hears about what is suspect in them."""

import csv
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.spec.errors import UserError
from ablate.spec.reader import Reading, read_data, read_rows
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from ablate.store.root import Store
from ablate.tasks.data_checks import data_warnings, traits_of
from ablate.tasks.prompts import Prompts

DECOMPOSED = "Zoe\u0308 \u212b \uf900"  # an accent, the angstrom sign and a CJK compatibility ideograph
USER, ASSISTANT, SYSTEM = ({"role": role, "content": "Hi"} for role in ("user", "assistant", "system"))


def prompts(**options):
    return Prompts(Prompts.Config(target="Prompts", **options))


@pytest.fixture
def put(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if name.endswith(".parquet"):
            table = pyarrow.Table.from_pylist(content) if isinstance(content, list) else content
            pyarrow.parquet.write_table(table, path)
        else:
            path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return str(path)

    return write


def warnings_of(source, **options):
    task = prompts(**options)
    rows = task.rows(source, "train")
    return [warning.message for warning in data_warnings(task, {source: rows})] + [*task.row_warnings(rows)]


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.csv"])
def test_text_is_not_normalized(put, name):
    content = (
        f"prompt,e\u0301\n{DECOMPOSED},x" if name == "d.csv" else [{"prompt": DECOMPOSED, "e\u0301": "x"}]
    )
    assert prompts().rows(put(name, content), "test") == [{"id": 0, "prompt": DECOMPOSED, "é": "x"}]


def test_messages_in_a_cell_are_not_normalized(put):
    messages = [{"role": "user", "content": DECOMPOSED}]
    [row] = prompts().rows(put("d.csv", f'prompt\n"{messages}"'), "test")
    assert row["prompt"] == messages


def test_both_spellings_of_a_question_are_on_one_side(put):
    rows = [{"prompt": f"{name} {n}"} for n in range(30) for name in ("Zoë", "Zoe\u0308")]
    source = put("d.jsonl", rows)
    ids = [row["id"] for row in prompts(data=source, hold_out=0.5).rows(source, "train")]
    assert ids[1::2] == [first + 1 for first in ids[::2]]


def test_only_a_quoted_cell_keeps_its_spaces(put):
    source = put("d.csv", '" prompt ",a,b\n "Say ""x"": ", y ," z\xa0"\n"1\n2", 3 ,""\n')
    rows = [[row[name] for name in ("prompt", "a", "b")] for row in prompts().rows(source, "test")]
    assert rows == [['Say "x": ', "y", " z\xa0"], ["1\n2", "3", ""]]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    rows=st.lists(st.lists(st.text('a ,;\t\n"\xa0\u0301', max_size=5), min_size=2, max_size=2), max_size=3),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_quoted_text_is_kept(tmp_path_factory, rows, delimiter):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "quoted.csv"
    table = [["id", "prompt", "note"], *(["1", *row] for row in rows)]
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(table)
    path.write_text(text.getvalue(), newline="")
    read = read_data(path, table[0], {}, Reading())
    assert [[row["prompt"], row["note"]] for _, row in read] == rows


def test_a_row_that_equals_the_header_is_named(put, tmp_path):
    source, skipped = put("d.csv", "prompt\nfirst\nprompt\nlast\n"), []
    [warning] = warnings_of(source)
    assert warning.startswith("d.csv:3: this row equals the header, and is left out")
    assert len(list(read_rows(tmp_path / "d.csv", (), skipped))) == 2
    assert skipped == [f"{source}:3: the header again"]


@pytest.fixture(scope="module")
def mixed():
    """Values that no one Arrow type holds, at the top and within lists and mappings."""
    values = [18, "1/2", None, {"a": [1]}, 0.5]
    rows = [{"prompt": "p", "answer": v, "tests": [v, 1], "info": {"k": v, "s": "1"}} for v in values]
    any_value = datasets.Json()
    features = {
        "prompt": datasets.Value("string"),
        "answer": any_value,
        "tests": datasets.List(any_value),
        "info": {"k": any_value, "s": datasets.Value("string")},
    }
    data = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    assert data.to_list() == rows
    return data


@pytest.mark.parametrize("name", ["d.parquet", "saved"])
def test_arrows_json_is_decoded_as_datasets_does(mixed, tmp_path, name):
    path = str(tmp_path / name)
    mixed.save_to_disk(path, num_shards=2) if name == "saved" else mixed.to_parquet(path)
    assert prompts().rows(path, "test") == [row | {"id": n} for n, row in enumerate(mixed)]


def test_a_saved_dataset_dict_gives_each_key_its_split(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test", "dev")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    datasets.DatasetDict(validation=splits["dev"]).save_to_disk(tmp_path / "other")
    inputs = Inputs(Store(tmp_path / "root"), tmp_path)
    keys = {
        "task.data": "train",
        "task.eval_data": "test",
        "eval.benchmarks.dev": "dev",
        "eval.benchmarks.a": "test",
    }
    for key, split in keys.items():
        assert prompts().rows(inputs.anchor(Role.DATA, "all", key), "test") == [{"id": 0, "prompt": split}]
    with pytest.raises(UserError, match=r"task\.data: .*other holds the splits validation; name the folder"):
        inputs.anchor(Role.DATA, "other", "task.data")
    with pytest.raises(UserError, match="is a folder; name one file in it"):
        inputs.anchor(Role.DATA, ".", "task.data")


def test_a_saved_data_set_is_known_by_its_rows_and_not_by_its_caches(tmp_path):
    folder = tmp_path / "saved"

    def fingerprint():
        return Inputs(Store(tmp_path / "root"), tmp_path).fingerprint(Role.DATA, str(folder))

    datasets.Dataset.from_list([{"prompt": "a"}]).save_to_disk(folder)
    before = fingerprint()
    datasets.load_from_disk(folder).map(lambda row: {"more": 1})
    assert list(folder.glob("cache-*")) and fingerprint() == before
    datasets.Dataset.from_list([{"prompt": "b"}]).save_to_disk(folder)
    assert fingerprint() != before
    next(folder.glob("data-*")).write_bytes(b"cut")
    with pytest.raises(UserError, match="saved: not a readable data set"):
        prompts().rows(str(folder), "test")


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        ("number", ["4", "0,5", "1e-3", "", "9" * 30], [4, 0.5, 0.001, None, int("9" * 30)]),
        ("integer", ["-4", "12.0", "007"], [-4, 12, 7]),
        ("boolean", ["TRUE", "no", "0", ""], [True, False, False, None]),
        ("json", ["18", "[1, 2]", "{'a': None}"], [18, [1, 2], {"a": None}]),
        ("text", ["4", ""], ["4", ""]),
    ],
)
def test_a_column_gets_its_type_under_both_spellings(put, kind, cells, values):
    source = put("d.csv", "prompt;Right Answer\n" + "".join(f"p;{cell}\n" for cell in cells))
    rows = prompts(column_types={"right_answer": kind}).rows(source, "test")
    for name in ("Right Answer", "right_answer"):
        assert [repr(row[name]) for row in rows] == list(map(repr, values))


@pytest.mark.parametrize(
    ("kind", "cell", "fault"),
    [
        ("number", "four", "which is not a number"),
        ("number", "1,234", "whose comma may mark decimals or thousands"),
        ("integer", "0.5", "which is not an integer"),
        ("boolean", "maybe", "which is not true or false"),
        ("json", "[1", "which is not JSON"),
    ],
)
def test_a_cell_of_another_type_is_named(put, kind, cell, fault):
    with pytest.raises(UserError) as error:
        prompts(column_types={"a": kind}).rows(put("d.csv", f"prompt;a\np;{cell}\n"), "test")
    assert f"d.csv:2: a holds '{cell}', {fault}" in str(error.value)


def test_numbers_that_reach_a_reward_as_text_get_a_warning_until_their_type_is_set(put):
    source = put("d.csv", "id,prompt,answer,code,mixed\n1,2,4,007,1\n2,3,,008,a\n")
    assert warnings_of(source, rewards="rewards.py") == [
        "d.csv: the column answer is all numbers, and arrives as text; "
        "set task.column_types.answer=number, or =text if your code expects text"
    ]
    assert warnings_of(source, rewards="rewards.py", column_types={"answer": "text"}) == []
    assert warnings_of(put("d.jsonl", [{"prompt": "p", "answer": "4"}]), rewards="rewards.py") == []
    with pytest.raises(UserError, match=r"column_types\.anwser: .* did you mean answer"):
        warnings_of(source, column_types={"anwser": "number"})


@pytest.mark.parametrize(
    ("row", "options", "warning"),
    [
        (
            {"prompt": [USER, ASSISTANT]},
            {},
            "1 of 2 prompts end in an assistant's message (the first has the id 1)",
        ),
        ({"prompt": "What is this?", "Image": "cat.png"}, {}, "never sees the column image"),
        ({"prompt": [SYSTEM, USER]}, {"system_prompt": "Be brief."}, "replaces the system message in 1 of"),
    ],
)
def test_a_suspect_prompt_gets_a_warning(put, row, options, warning):
    sound = {"prompt": [USER, ASSISTANT, USER], "images": []}
    assert warnings_of(put("d.jsonl", [sound]), **options) == []
    [found] = warnings_of(put("d.jsonl", [sound, row]), **options)
    assert warning in found


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "User", "content": "Hi"}], "has the role 'User'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "has a part of type image"),
    ],
)
def test_messages_that_cannot_be_shown_are_refused(put, prompt, message):
    with pytest.raises(UserError, match=f"d.jsonl:1: prompt {message}"):
        prompts().rows(put("d.jsonl", [{"prompt": prompt}]), "test")


def test_sharegpts_messages_are_read_as_roles_and_contents(put):
    said = {"system": "Be brief.", "Human": "Hi", "gpt": "Hello", "user": "Bye"}
    messages = [{"from": speaker, "value": text} for speaker, text in said.items()]
    (row,) = prompts().rows(put("d.jsonl", [{"prompt": messages}]), "test")
    roles = ["system", "user", "assistant", "user"]
    assert row["prompt"] == [{"role": r, "content": c} for r, c in zip(roles, said.values(), strict=True)]
    with pytest.raises(UserError, match=r"e.jsonl:1: a message is from 'humna'; did you mean human"):
        prompts().rows(put("e.jsonl", [{"prompt": [{"from": "humna", "value": "Hi"}]}]), "test")


@pytest.mark.parametrize(
    ("name", "content", "affected"),
    [
        ("d.jsonl", [{"prompt": " Zoë ", "e\u0301": 1}], False),
        ("d.csv", '"prompt ",a\n"a, b", c \n"x\ny ",1\nprompt,a\n', False),
        ("d.parquet", [{"prompt": "p", "answer": "18"}], False),
        ("d.jsonl", [{"prompt": DECOMPOSED}], True),
        ("d.csv", 'prompt\n"Answer: "\n', True),
        ("d.parquet", pyarrow.table({"prompt": ["p"], "a": pyarrow.array(["18"], pyarrow.json_())}), True),
    ],
)
def test_only_a_file_that_needs_exact_reading_has_a_trait_and_only_for_its_stages(
    put, name, content, affected
):
    for split, stages in (("train", ["warm_start", "train"]), ("test", ["evaluate"])):
        task, source = prompts(), put(name, content)
        traits = traits_of(task, {source: task.rows(source, split)})
        assert [trait.stages for trait in traits] == ([stages] if affected else [])
