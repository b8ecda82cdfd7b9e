"""Every later release must pass these on the study that each released format has left here."""

import json
import tarfile
from pathlib import Path

import pytest

import ablate
from ablate.cli.main import main
from ablate.planning.planner import save
from ablate.scheduling.graph import graph_of
from ablate.spec.version import FORMAT
from tests.jobs import execute
from tests.project import Project


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def old(request, tmp_path, monkeypatch):
    """A project with a finished study of two arms and two seeds, and an export of it."""
    project = Project(tmp_path / "project")
    with tarfile.open(Path(__file__).with_name(f"format_{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")  # its own data and rewards replace today's
    monkeypatch.chdir(project.path)
    yield project
    project.kill_leftovers()


def printed(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def results(summary):
    """What a later release may add to, but never change."""
    scores = {
        (arm["name"], metric, seed): value
        for arm in summary["arms"]
        for metric, found in arm["metrics"].items()
        for seed, value in found["values"].items()
    }
    runs = [(run["arm"], run["seed"], run["id"], run["state"]) for run in summary["runs"]]
    return scores, runs, summary["start"], summary["arms"][1]["vs_baseline"]["delta"]


def stored(project):
    """Each result's file, and when it was written."""
    patterns = ("*/*/final/*", "runs/*/metrics.jsonl", "evals/*/*/*/*")
    files = (path for pattern in patterns for path in (project.root / ".store").glob(pattern))
    return {path: path.stat().st_mtime_ns for path in files}


def test_status(old, capsys):
    runs = printed(capsys, "status", "study")["runs"]
    assert [(run["id"], run["state"]) for run in runs] == [
        (run["id"], "done") for run in old.summary()["runs"]
    ]
    assert len(runs) == 4


@pytest.mark.parametrize("study", ["study", "exported"])
def test_the_report_gives_the_table_that_was_stored(old, capsys, study):
    then = old.summary()
    now = printed(capsys, "report", study, "--no_plots", "--rescore")
    assert results(now) == results(then)
    assert not {"unreadable", "missing_cells", "not_rescored"} & {w["code"] for w in now["warnings"]}


def test_load(old):
    loaded = ablate.load("study")
    last = loaded.scores.query("step == 4").set_index(["arm", "metric", "seed"])["value"]
    assert {(arm, name, str(seed)): v for (arm, name, seed), v in last.items()} == results(old.summary())[0]
    assert sorted(set(loaded.training["step"])) == [1, 2, 3, 4]
    assert [len(loaded.traces(step=step)) for step in (0, 2, 4)] == [4 * 7] * 3
    assert len(loaded.trajectories()) == 4 * 4 * 8


def test_export(old, capsys):
    assert main(["export", "study", "--out", "copy", "--no_plots", "--traces", "all"]) == 0
    capsys.readouterr()
    assert results(printed(capsys, "report", "copy", "--no_plots")) == results(old.summary())


def test_show_reads_traces_that_have_no_columns(old, capsys):
    assert main(["show", "study", "--best", "-n", "1"]) == 0
    assert capsys.readouterr().out.count("the best by reward, of 14 completions") == 2


def test_gc_finds_nothing_to_free(old, capsys):
    assert main(["gc", "--delete", "--checkpoints"]) == 0
    assert "Nothing to free" in capsys.readouterr().out


def test_the_same_command_has_the_same_ids_and_trains_nothing(old):
    then, files, runs = old.summary(), stored(old), old.study().plan.runs
    old.run(*json.loads((old.path / "command.json").read_text()))
    now = old.study()
    assert [(r.id, r.start, r.cells) for r in now.plan.runs] == [(r.id, r.start, r.cells) for r in runs]
    assert all(job.done() for job in graph_of(now).values())
    assert stored(old) == files
    assert results(old.summary()) == results(then)


def test_a_forked_study_and_its_export_open_whole_and_train_only_after_a_real_edit(
    tmp_path, monkeypatch, capsys
):
    project = Project(tmp_path / "project")
    with tarfile.open(Path(__file__).with_name("format_1_forked.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(project.path)
    then, files, runs = project.summary(), stored(project), project.study().plan.runs
    assert [run.arm for run in runs if run.fork] == ["late", "late"]
    for study in ("study", "exported"):
        assert results(printed(capsys, "report", study, "--no_plots")) == results(then)

    command = json.loads((project.path / "command.json").read_text())
    assert "came from ablate 0.1" in project.run(*command).stdout
    project.write("rewards.py", (project.path / "rewards.py").read_text() + "# a comment\n")
    project.run(*command)
    now = project.study().plan.runs
    assert [(r.id, r.start, r.cells) for r in now] == [(r.id, r.start, r.cells) for r in runs]
    assert stored(project) == files and results(project.summary()) == results(then)

    project.write("helper.py", "SCALE = 20\n")
    planned = project.planned(*command[1:])
    assert "helper.py changed" in planned.notes[0]
    pairs = zip(planned.study.plan.runs, runs, strict=True)
    # The helper serves only `brevity`, which has no weight in the first arm.
    assert {new.arm for new, old in pairs if new.id != old.id} == {"reward.weights.brevity=1", "late"}


def test_a_run_that_was_killed_half_way_resumes(tmp_path, preflight_in_process):
    project = Project(tmp_path / "project")
    with tarfile.open(Path(__file__).with_name("format_1_half_done.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (then,) = project.folders().values()
    first_half, fast_paths = then.read_metrics()[:20], then.provenance()["numerics"]["fast_paths"]
    assert then.last_saved_step() == 20 and not then.final.exists()
    (now,) = execute(save(project.planned(*json.loads((project.path / "command.json").read_text()))))
    assert now.path == then.path and now.final.exists()
    assert now.read_metrics()[:20] == first_half
    assert [record["step"] for record in now.read_metrics()] == [*range(1, 41)]
    assert now.provenance()["numerics"]["fast_paths"] == fast_paths
