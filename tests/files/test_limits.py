"""Beyond a limit comes one line, and no expansion. Below it, memory does not follow the traces."""

import gzip
import shutil
import tracemalloc

import pytest

from ablate.evaluate.cell import SpooledRows
from ablate.report.publish import publish
from ablate.report.selection import View
from ablate.spec.errors import UserError
from ablate.spec.reader import read_json, read_rows, read_yaml
from ablate.spec.reader.json_files import MAX_DEPTH
from ablate.store.files import read_records
from tests.project import TOY
from tests.report.studies import Builder, answers


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=range(0,100000000000)"], "more than 100,000 values"),
        (["seed=shuffle(range(0,100000000000))"], "more than 100,000 values"),
        (["train.learning_rate=range(0,1,1e-12)"], "more than 100,000 values"),
        (["train.learning_rate=sort(range(0,1e12,0.5),reverse=true)"], "more than 100,000 values"),
        (["seed=range(0,10,0)"], "never ends"),
        (["train.learning_rate=range(0,inf,1.0)"], "never ends"),
        (["seed=range(1000)", "train.max_steps=range(1,1000)"], "999,000 runs"),
        (["+a=" + "[" * 2000], "nested too deeply"),
        (["+a" + ".a" * 2000 + "=1"], "nested too deeply"),
        ([*TOY, "train.max_steps=100000000000", "eval.every=1"], "raise eval.every"),
        ([*TOY, "train.max_steps=100000", "eval.every=1", "seed=range(1000)"], "100,000,000 evaluations"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_study_beyond_a_limit_is_refused(project, monkeypatch, command, words, message):
    monkeypatch.chdir(project.path)
    assert message in command("-m", *words, status=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", '{"a": 1}\n{"a": "' + "x" * 200 + '"}'),
        ("d.csv", 'a,b\n"never closed,1\n' + "x,2\n" * 200),
    ],
    ids=["a long line", "an open quote"],
)
def test_a_row_beyond_the_limit_is_named(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr("ablate.spec.reader.text.MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr("ablate.spec.reader.csv_files.MAX_ROW_CHARACTERS", 100)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=":2: the row has over 100 characters"):
        list(read_rows(tmp_path / name))


def test_a_stored_trace_and_a_json_file_have_limits_too(tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.store.files.MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr("ablate.spec.reader.text.MAX_JSON_CHARACTERS", 100)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b'{"a": "' + b"x" * 200 + b'"}\n'))
    with pytest.raises(ValueError, match="Unterminated"):
        list(read_records(tmp_path / "t.gz"))
    with pytest.raises(UserError, match="over 100 characters"):
        read_json(tmp_path / "t.gz")


@pytest.mark.parametrize("name", ["d.jsonl", "d.yaml"])
def test_nesting_is_read_up_to_the_limit(tmp_path, name):
    def read(levels):
        (tmp_path / name).write_text('{"a": ' + "[" * (levels - 1) + "1" + "]" * (levels - 1) + "}")
        return read_yaml(tmp_path / name) if name == "d.yaml" else next(read_rows(tmp_path / name))[1]

    assert str(read(MAX_DEPTH)).count("[") == MAX_DEPTH - 1
    for levels in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(UserError, match=":1: nested too deeply"):
            read(levels)


@pytest.mark.parametrize(
    ("width", "message"), [(9, "once its aliases are expanded"), (1, "nested too deeply")]
)
def test_aliases_count_as_what_they_stand_for(tmp_path, width, message):
    lines = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '1'] * width)}]\n" for n in range(40)]
    (tmp_path / "a.yaml").write_text("".join(lines))
    with pytest.raises(UserError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_an_import_does_not_lay_out_a_grid_beyond_the_limit(command, tmp_path):
    (tmp_path / "r.csv").write_text("step,dataset,em\n" + "".join(f"{n},d{n},0.5\n" for n in range(1500)))
    assert "2,250,000 cells" in command("import", tmp_path / "r.csv", "--out", tmp_path / "s", status=2)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_report_holds_no_traces(tmp_path):
    """A probe's, with `--rescore`: the two that read every trace."""

    def peak(samples):
        build = Builder(tmp_path / str(samples))
        for seed, arm in enumerate("ab"):
            run = build.run(arm, 42, {0: answers(0.5, seed)}, config={"reward": {"weights": {"format": 1}}})
            traces = build.study.cell_folder(run, run.cells[0]).traces_file
            traces.write_bytes(traces.read_bytes() * samples)
        size = peak_bytes(lambda: publish(build.study, figures=False, view=View(rescore=True)))
        assert len((build.study.path / "summary.csv").read_text().splitlines()) == 1 + 2 * 40 * samples
        shutil.rmtree(build.study.store.root)
        return size

    peak(1)  # whatever is imported on first use
    assert peak(60) < peak(6) + 200_000  # held as records, the further traces would take 2 MB


def test_rows_wait_on_disk_and_come_back_as_they_were(tmp_path):
    made = []
    rows = ({"id": number, "text": "x" * 10_000} for number in range(500))
    assert peak_bytes(lambda: made.append(SpooledRows(rows, tmp_path))) < 500_000
    made[0].keep([3, 7, 499])
    assert [row["id"] for row in made[0]] == [3, 7, 499]
    assert made[0][1:2] == [{"id": 7, "text": "x" * 10_000}]
    own = [{"check": lambda: True}, {"id": 1}]
    assert list(SpooledRows(own, tmp_path)) == own
    assert not list(tmp_path.iterdir())
