import json

import pyarrow
import pyarrow.parquet
import pytest

from ablate.spec.errors import UserError
from ablate.spec.reader import read_rows, read_yaml

ROWS = [{"q": 'a, "b"\nc', "a": "007"}, {"q": "é", "a": "NA"}]
CSV = 'q,a\n"a, ""b""\nc",007\né,NA\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", "\n\n".join(map(json.dumps, ROWS)).encode()),
        ("d.json", json.dumps(ROWS, indent=1).encode("utf-8-sig")),
        ("lines.json", "\r\n".join(map(json.dumps, ROWS)).encode()),
        ("d.csv", CSV.encode()),
        ("typed.csv", CSV.replace(",a", ", a").replace(",0", ", 0").replace(",N", ", N").encode()),
        ("wide.CSV", CSV.encode("utf-16")),
        ("semicolons.csv", b'\nq;a\n"a, ""b""\nc";007\n;\n\xc3\xa9;NA\n'),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row for _, row in read_rows(tmp_path / name)] == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "d.parquet")
    assert [row for _, row in read_rows(tmp_path / "d.parquet")] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"a": 1}\n{"a": ', r"d\.jsonl:2: invalid JSON"),
        ("d.jsonl", b"[1]", "must be an object"),
        ("d.csv", b"q,a\n1,2,3\n", r"d\.csv:2: 3 cells under 2 columns"),
        ("d.csv", b"q,q\n1,2\n", "appears twice"),
        ("d.csv", b"q\n\xe9\n", "not UTF-8"),
        ("d.parquet", b"PAR1", "not a readable parquet"),
        ("d.xlsx", b"", "cannot tell the format"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_rows(tmp_path / name))


def test_yaml_reads_an_exponent_as_a_number(tmp_path):
    (tmp_path / "a.yaml").write_text("rate: 1e-5")
    assert read_yaml(tmp_path / "a.yaml") == {"rate": 1e-5}
