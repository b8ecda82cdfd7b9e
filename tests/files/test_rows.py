import gzip
import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from ablate.spec.errors import UserError
from ablate.spec.reader import read_json, read_rows, read_text
from ablate.spec.reader.cells import as_id, number, unpacked

ROWS = [{"q": 'a, "b"\nc', "a": "007"}, {"q": "é x", "a": "NA"}]
BODY = '"a, ""b""\nc",007\né x,NA\n'
CSV = f"q,a\n{BODY}"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PACKED = gzip.compress(JSONL.encode(), mtime=0)  # or the header, and so a test's id, would hold the time

FORMS = {
    "blank lines.jsonl": JSONL.replace("}\n", "}\n  \n"),
    "joined with marks.jsonl": JSONL.replace("{", "\ufeff{"),
    "macOS accents.jsonl": unicodedata.normalize("NFD", JSONL),
    "a list.jsonl": json.dumps(ROWS),
    "a list.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "lines.json": JSONL.replace("\n", "\r\n"),
    "packed.jsonl.gz": PACKED,
    "plain.csv": CSV,
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old mac.csv": CSV.replace("\n", "\r"),
    **{
        f"{name}.CSV": CSV.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "typed.csv": CSV.replace(",a", ", a ").replace(",0", ", 0").replace(",NA", ", NA "),
    "pasted.csv": CSV.replace("é x", "é\xa0x\0"),
    "semicolons.csv": '\nq;a\n"a, ""b""\nc";007\n;\né x;NA\n',
    "tabs.csv": 'q\ta\n"a, ""b""\nc"\t007\né x\tNA\n',
    "stated.csv": 'sep=|\nq|a\n"a, ""b""\nc"|007\né x|NA\n',
    "title.csv": f"My questions,\n,\n{CSV}",
    "title without a gap.csv": f"My questions\n{CSV}",
    "comments.csv": f"# Exported: 2026-01-01, by hand\n# Source: here\n{CSV}",
    "header with a spare column.csv": f"q,a,\n{BODY}",
    "with an index.csv": ',q,a\n0,"a, ""b""\nc",007\n1,é x,NA\n',
    "joined.csv": CSV.replace("007\n", "007\nq,a\n"),
}


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def rows_of(path, *arguments):
    return [row for _, row in read_rows(path, *arguments)]


@pytest.mark.parametrize("known", [(), ("q", "a")], ids=["by shape", "by name"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name, known):
    assert rows_of(written(tmp_path, name, FORMS[name]), known) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("text", ["a", "q,a\na\0b,c\n", "q\n你好😀\n", "# coding: latin-1\né\n"])
def test_a_short_file_is_not_misread(tmp_path, text, encoding):
    assert read_text(written(tmp_path, "d.txt", text.encode(encoding))) == text


@pytest.mark.parametrize(("text", "encoding"), [("café,ab", "cp1252"), ("你好", "gbk"), ("да,нет", "cp1251")])
def test_another_encoding_is_refused_and_never_guessed(tmp_path, text, encoding):
    with pytest.raises(UserError, match=r"d\.txt:2: not UTF-8 text"):
        read_text(written(tmp_path, "d.txt", f"q,a\n{text}\n".encode(encoding)))


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "d.parquet")
    assert rows_of(tmp_path / "d.parquet") == ROWS


@pytest.mark.parametrize(
    "above",
    ["Dataset,NQ\nSeed,42\n\n", "Setup,,Score\n", '"Results; final, for now"\n', "Seed\n\n"],
)
def test_lines_above_the_header_are_passed_over_and_named(tmp_path, above):
    path, skipped = written(tmp_path, "d.csv", f"{above}arm,seed,em\na,1,0.5\n"), []
    [(place, row)] = read_rows(path, ("arm", "seed", "dataset"), skipped)
    assert (place, row) == (f"{path}:{above.count(chr(10)) + 2}", {"arm": "a", "seed": "1", "em": "0.5"})
    assert skipped[0] == f"{path}:1: above the header"


def test_a_row_that_holds_a_columns_name_is_not_taken_for_the_header(tmp_path):
    path = written(tmp_path, "d.csv", "Frage,Antwort\nOne,1\nSay prompt,prompt\n")
    assert [row["Antwort"] for row in rows_of(path, ["prompt"])] == ["1", "prompt"]


def test_totals_are_never_data_but_a_row_of_that_name_is(tmp_path):
    path, skipped = written(tmp_path, "d.csv", "arm,em\ntotal,0.5\nb,0.25\nTotal,0.75\n"), []
    assert [row["arm"] for row in rows_of(path, (), skipped)] == ["total", "b"]
    assert skipped == [f"{path}:4: a row of totals"]
    with pytest.raises(UserError, match=r"d\.csv:4: the last row seems to hold totals"):
        rows_of(path)


def test_spaces_are_kept_in_json_and_in_a_cell_of_several_lines(tmp_path):
    assert rows_of(written(tmp_path, "d.jsonl", '{"q": " a\\u00a0b "}')) == [{"q": " a\xa0b "}]
    assert rows_of(written(tmp_path, "d.csv", 'q\n"  x = 1\n"\n')) == [{"q": "  x = 1\n"}]


def test_half_an_emoji_cannot_reach_a_tokenizer(tmp_path):
    assert rows_of(written(tmp_path, "d.jsonl", '{"q": "a\\ud83d"}')) == [{"q": "a\ufffd"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", '{"a": 1}\n{"a": ', ":2: invalid JSON: it ends too early"),
        ("d.jsonl", "[1]", ": row 1: a row must be an object"),
        ("d.jsonl", '{"a": 1},\n', ":1: invalid JSON: a comma after the last item"),
        ("d.jsonl", '{"a": 1}\n// more\n', ":2: invalid JSON: a comment"),
        ("d.jsonl", "{'a': 1}\n", ":1: invalid JSON: Python's notation"),
        ("d.jsonl", '{"a": ' + "1" * 5000 + "}", ":1: invalid JSON: a number has thousands of digits"),
        ("d.jsonl", '```json\n{"a": 1}\n```\n', ":1: a Markdown code fence"),
        ("d.json", '{\n"a": [1]\n}', ":1: expected a list of rows"),
        ("d.jsonl.gz", PACKED[:-12], ": the compressed file is damaged"),
        ("d.jsonl", "version https://git-lfs.example/spec/v1\n", " is a Git LFS pointer"),
        ("d.csv", "q,a\n1,2,3\n", ":2: 3 cells under 2 columns"),
        ("d.csv", "q,q\n1,2\n", ":1: the column q appears twice"),
        ("d.csv", 'q,a\n"1,2\n3,4\n', ":2: invalid CSV"),
        ("d.csv", "q\na\né\n".encode("cp1252"), ":3: not UTF-8 text (byte 0xe9)"),
        ("d.csv", CSV.encode("utf-16")[:-1], ": damaged UTF-16 text"),
        ("d.csv", b"PK\x03\x04", " is a workbook"),
        ("d.parquet", "PAR1", ": not a readable parquet"),
        ("d.xlsx", "", ": cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError) as error:
        rows_of(written(tmp_path, name, content), ["q"])
    assert str(error.value).startswith(f"{tmp_path / name}{message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"a": 1,\n"a": 2}', ':3: invalid JSON: the key "a" appears twice'),
        ('{"a": 1,\n}', "a comma after the last item"),
        ('{"a": 0,5}', "a decimal comma"),
        ("{“a”: 1}", "a typographic quote"),
        ("", "the file is empty"),
    ],
)
def test_a_slip_in_json_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_json(written(tmp_path, "d.json", content))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "b"]', ["a", "b"]),
        ("""['a', "it's", 'say " "']""", ["a", "it's", 'say " "']),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[{'k': True}\n {'k': None}]", [{"k": True}, {"k": None}]),
        *((text, text) for text in ("[sic] a title", "{1, 2}", "[open('x', 'w')]", "[" * 5000, "007")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_list_in_a_cell_is_read_and_never_run(cell, expected):
    assert unpacked(cell) == expected


def test_totals_are_known_at_the_end_of_each_joined_table(tmp_path):
    (path := tmp_path / "joined.csv").write_text("arm,em\na,1\nTotal,1\narm,em\nb,2\n")
    with pytest.raises(UserError, match=r"joined\.csv:3: .* totals"):
        list(read_rows(path))
    assert [row["arm"] for _, row in read_rows(path, skipped=[])] == ["a", "b"]


def test_a_header_may_begin_like_a_comment(tmp_path):
    (path := tmp_path / "shop.csv").write_text("# of items,price\n1,2\n")
    assert [row for _, row in read_rows(path)] == [{"# of items": "1", "price": "2"}]


@pytest.mark.parametrize(("cell", "expected"), [("1e-1%", 0.001), ("5E+1 %", 0.5), ("8.12%", 0.0812)])
def test_a_percentage_in_any_notation(cell, expected):
    assert number(cell, "here") == expected


def test_only_a_whole_number_is_respelled_as_an_id():
    cells = ["12.0", "1.2E+01", "0.0", "1.5E+00", "007.0", "007"]
    assert list(map(as_id, cells)) == ["12", "12", "0", "1.5E+00", "007.0", "007"]
