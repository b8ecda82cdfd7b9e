import gzip
import json
import shutil

import pytest

import ablate
from ablate.report.export import Anonymizer
from ablate.report.publish import publish
from ablate.spec.errors import UserError
from tests.report.studies import answers, log


@pytest.fixture
def study(build, tmp_path):
    for index, arm in enumerate(["a", "b"]):
        config = {
            "task": {"data": f"{tmp_path}/my data/{arm}/train.jsonl", "api_key": "sk-123"},
            "root": str(tmp_path),
        }
        for seed in (42, 43):
            curve = {50: answers(0.4, seed), 100: answers(0.6, seed + 2 * index)}
            build.run(arm, seed, curve, start=answers(0.3, 0), config=config, training=log([0.5, 0.5]))
    build.run("b", 44, {100: None}, start=answers(0.3, 0), state="failed", error="out of memory")
    run = build.study.plan.runs[0]
    build.study.cell_folder(run, run.cells[0]).summary_file.write_text("{")
    build.study.plan.project = str(tmp_path)
    build.study.plan.command = ["ablate", f"root={tmp_path}/root", f"task.rewards={tmp_path}/rewards.py"]
    build.study.save()
    return build.study


def test_an_export_stands_alone_and_reports_the_same(study, command, tmp_path):
    expected = publish(study, figures=False).summary
    expected["arms"][1]["vs_baseline"]["advice"] |= {
        "command": None,
        "rows_for": {},
    }  # an export cannot go on
    assert expected["findings"].pop().startswith("To decide b")
    command("export", study.path, "--out", tmp_path / "copy", "--no_plots")
    shutil.rmtree(study.store.root)
    moved = (tmp_path / "copy").rename(tmp_path / "moved")
    assert json.loads(command("report", moved, "--json", "--no_plots")) == expected
    assert len(ablate.load(moved).traces()) == 4 * 40
    assert ablate.load(moved).traces(step=50).empty
    assert "…/train.jsonl#2" in (moved / "ablation_table.md").read_text()  # the arms' data still differs

    for path in filter(lambda path: not path.is_dir(), moved.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not path.is_symlink()
        assert path.suffix != ".safetensors"
        assert not any(private.encode() in content for private in (tmp_path.name, "my data", "sk-123")), path


def test_an_export_never_overwrites_other_files(study, command, tmp_path):
    (tmp_path / "paper").mkdir()
    (tmp_path / "paper/draft.tex").touch()
    assert "holds something else" in command("export", study.path, "--out", tmp_path / "paper", status=2)
    assert "never changed" in command("export", study.path, "--out", study.path, status=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no such file: /scratch/me/a.csv; check it", "no such file: …/a.csv; check it"),
        ("see /home/my name/runs/x.log now", "see …/x.log now"),
        ("http://me:pw@host:80/v1/chat", "http://host:80/v1/chat"),
        ("judge.api_key=sk-1 seed=1", "judge.api_key=(hidden) seed=1"),
        *((text, text) for text in ("Qwen/Qwen2.5-3B", "rewards/f1/mean", "</a></b>", "a/seed42/step_1")),
    ],
)
def test_only_what_is_private_is_taken_out(text, expected):
    assert Anonymizer(["/home/my name"])(text) == expected


def test_load_gives_tidy_frames(study):
    results = ablate.load("demo", root=study.store.root)
    last = results.scores.query("metric == 'em' and step == 100").groupby("arm")["value"].mean()
    assert last.tolist() == pytest.approx([arm["metrics"]["em"]["mean"] for arm in results.summary["arms"]])
    assert results.training.query("arm == 'a' and seed == 42")["value"].tolist() == [0.5, 0.5]
    traces = results.traces(arm="b", seed=43, step=0)
    assert traces["metrics.em"].tolist() == answers(0.3, 0)
    with pytest.raises(UserError, match="no arm c"):
        results.traces(arm="c")
