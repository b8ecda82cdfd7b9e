"""A study that someone else made: reading it runs nothing, and touches nothing beyond it."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import ablate
from ablate.spec.errors import UserError
from ablate.store.jobs import CheckFolder
from ablate.store.study import META
from tests.report.studies import answers, log


class Touch:
    """Unpickled, it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def own(tmp_path):
    """A folder of the user's, which must come through unchanged."""
    folder = tmp_path / "own"
    (folder / "0123456789ab").mkdir(parents=True)
    (folder / "private.json").write_text('{"private": "note"}\n')
    yield folder
    assert {path.name for path in folder.rglob("*")} == {"0123456789ab", "private.json"}
    assert (folder / "private.json").read_text() == '{"private": "note"}\n'


@pytest.fixture
def study(build, own):
    trap = build.study.store.root / "trap.py"
    config = {
        "task": {"_target_": f"{trap}:Task", "rewards": str(trap), "note": "${oc.env:HOME}"},
        "reward": {"weights": {"format": 1}},
        "warm_start": {"steps": 0},
        "train": {"command": f"touch {own}/ran"},
    }
    for seed, arm in enumerate(["a", "../../own/b"]):
        run = build.run(arm, 42, {100: answers(0.5, seed)}, config=config, training=log([0.5]))
        folder = build.study.run_folder(run)
        (folder.final / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(own / "ran")))
        (build.study.cell_folder(run, run.cells[0]).path / "config.yaml").write_text(tagged(own))
        folder.log.write_text("trained\n")
    trap.write_text(f"open({str(own / 'ran')!r}, 'w')")
    build.study.plan.project = str(trap.parent)
    build.study.save()
    return build.study


def tagged(own):
    return f"split: test\nx: !!python/object/apply:os.mkdir ['{own}/ran']\n"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_reading_runs_none_of_its_content(study, command, tmp_path):
    for words in (["status"], ["logs"], ["report", "--no_plots", "--rescore"]):
        command(*words, study.path)
    command("export", study.path, "--out", tmp_path / "copy", "--no_plots", "--traces", "all")
    command("gc", "--root", study.store.root, "--delete", "--checkpoints")
    assert len(ablate.load(tmp_path / "copy").traces()) == 80
    assert "${oc.env:HOME}" in (tmp_path / "copy" / META).read_text()


def test_a_yaml_tag_is_never_followed(command, project, own, tmp_path, monkeypatch):
    cell = tmp_path / "source/a/nq"
    cell.mkdir(parents=True)
    (cell / "metric_score.txt").write_text("em: 0.5\n")
    (cell / "config.yaml").write_text(tagged(own))
    (cell / "training_args.bin").write_bytes(pickle.dumps(Touch(own / "ran")))
    command("import", tmp_path / "source", "--out", tmp_path / "study")
    assert (tmp_path / "study/a/seed0/step_0/nq/config.yaml").read_text() == "split: test\n"
    monkeypatch.chdir(project.path)
    for folder, key in (("conf/reward", "reward"), ("sweeps", "sweep"), ("launchers", "launcher")):
        project.write(f"{folder}/theirs.yaml", tagged(own))
        assert "theirs.yaml:2: the tag !!python/object" in command(f"{key}=theirs", status=2)


def test_a_checks_pickle_is_loaded_only_where_it_was_written(tmp_path, own):
    CheckFolder(tmp_path / "theirs").keep_episodes(Touch(own / "ran"))
    shutil.copytree(tmp_path / "theirs", tmp_path / "unpacked")
    assert CheckFolder(tmp_path / "unpacked").episodes() is None
    CheckFolder(tmp_path / "unpacked").keep_episodes([1])
    assert CheckFolder(tmp_path / "unpacked").episodes() == [1]


@pytest.mark.parametrize(
    "name", ["ablation_summary.json", "ablation_table.md", "report.html", ".report.json", "csv/a_s42.csv"]
)
def test_a_report_replaces_a_link_and_does_not_write_through_it(study, command, own, name):
    command("report", study.path, "--no_plots")
    (study.path / name).unlink()
    (study.path / name).symlink_to(own / "private.json")
    command("report", study.path, "--no_plots", "--baseline", "../../own/b")
    assert not (study.path / name).is_symlink()


def test_a_report_neither_writes_nor_tidies_in_a_linked_folder(study, command, own):
    (study.path / ".report.json").write_text(json.dumps({"stamp": "", "files": ["../../own/private.json"]}))
    command("report", study.path, "--no_plots")
    (study.path / "plots").symlink_to(own)
    assert "is a link" in command("report", study.path, "--no_plots", status=2)


@pytest.mark.parametrize("name", ["provenance.json", "scores.json", "traces.jsonl", "training.log"])
def test_a_link_brings_no_file_of_the_users_into_an_export_or_a_log(study, command, own, tmp_path, name):
    run = study.plan.runs[0]
    folder = study.cell_folder(run, run.cells[0]) if name[:3] in ("sco", "tra") else study.run_folder(run)
    path = study.run_folder(run).log if name == "training.log" else folder.path / name
    path.unlink(missing_ok=True)
    path.symlink_to(own / "private.json")
    words = ["logs"] if name == "training.log" else ["export", "--out", tmp_path / "copy"]
    assert f"{name} leads out of" in command(*words, study.path, status=2)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("name", ["runs", "checks", "indexes"])
def test_gc_deletes_nothing_through_a_link(study, command, own, name):
    shutil.rmtree(study.store.path / name, ignore_errors=True)
    (study.store.path / name).symlink_to(own)
    assert "through a link" in command("gc", "--root", study.store.root, "--delete", status=2)


def test_gc_leaves_another_roots_store_alone(study, command, tmp_path):
    study.store.create()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/.store").symlink_to(study.store.path)
    assert "does not belong to this root" in command(
        "gc", "--root", tmp_path / "theirs", "--delete", status=2
    )
    assert study.run_folder(study.plan.runs[0]).done


def test_a_store_may_lie_on_another_disk(study, command, tmp_path):
    study.store.create()
    (tmp_path / "scratch").mkdir()
    study.store.path.symlink_to(study.store.path.rename(tmp_path / "scratch/store"))
    study.store.run("0123456789ab").update(state="failed")
    command("export", study.path, "--out", tmp_path / "copy", "--no_plots")
    assert "a run that no study uses" in command("gc", "--root", study.store.root, "--delete")
    assert len(list(study.store.runs.iterdir())) == 2


def test_gc_keeps_a_run_that_serves_as_a_model_in_a_linked_store(study, command, tmp_path):
    study.store.create()
    study.store.path.symlink_to(study.store.path.rename(tmp_path / "elsewhere"))
    (model := study.store.run("0123456789ab").final).mkdir(parents=True)
    study.plan.arms[0].setup.inputs[f"model:{model}"] = "fingerprint"
    study.save()
    command("gc", "--root", study.store.root, "--delete")
    assert model.exists()


@pytest.mark.parametrize("content", ['{"state": "x"}', "[1]"])
def test_a_state_file_of_another_shape_is_named(study, command, content):
    folder = study.run_folder(study.plan.runs[0])
    shutil.rmtree(folder.final)
    shutil.rmtree(study.store.evals)
    (folder.path / "state.json").write_text(content)
    assert "state.json: " in command("status", study.path, status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "../../own"}, "points outside"),
        ({"path": "/own"}, "points outside"),
        ({"id": ""}, "points outside"),
        ({"start": "a\0"}, "points outside"),
        ({"fork": {"arm": "a", "run": "../../../own", "step": 1}}, "points outside"),
        ({"arm": "unknown"}, "belongs to no arm"),
        ({"cells": []}, "has no evaluation"),
    ],
)
def test_a_plan_that_cannot_be_trusted_is_refused(study, command, change, message):
    edit(study.path / META, lambda plan: plan["runs"][0].update(change))
    assert message in command("report", study.path, status=2)
    assert message in command("gc", "--root", study.store.root, "--delete", "--checkpoints", status=2)


@pytest.mark.parametrize("where", ["plan", "store", "evaluation"])
def test_a_newer_format_is_refused_by_name(study, command, tmp_path, where):
    study.store.create()
    run = study.plan.runs[0]
    path = {
        "plan": study.path / META,
        "store": study.store.path / "format.json",
        "evaluation": study.cell_folder(run, run.cells[0]).summary_file,
    }[where]
    path.write_text('{"format": 2, "anything": "else"}')
    for words in (["status"], ["report"], ["export", "--out", tmp_path / "copy"]):
        assert f"{path} has format 2, and this release reads up to 1" in command(*words, study.path, status=2)
    assert "has format 2" in command("gc", "--root", study.store.root, "--delete", status=2)
    with pytest.raises(UserError, match="has format 2"):
        ablate.load(study.path).scores  # noqa: B018
