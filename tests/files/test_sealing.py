"""What `${oc.env:NAME}` puts into a setting reaches the user's code, and no file."""

import json
import sys

import pytest

from ablate.launch.session import wrap_up
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change
from ablate.report.export import export
from ablate.spec.errors import UserError
from tests.jobs import execute
from tests.project import TOY

WORD = "plainword"  # nothing about it or its variable's name says that it is secret
ASKS = """
def asks(completions, login, **kwargs):
    with open("seen.txt", "w") as seen:
        seen.write(login)
    return [1.0] * len(completions)
"""


def holding(word, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if word.encode() in path.read_bytes()]


def test_a_reward_gets_the_value_and_neither_the_root_nor_an_export_does(
    project, monkeypatch, preflight_in_process, tmp_path
):
    project.add_rewards(ASKS)
    monkeypatch.setenv("MINE", WORD)
    monkeypatch.setenv("DATA_DIR", str(project.path))
    words = [*TOY, "task.data=${oc.env:DATA_DIR}/train.jsonl", "train.max_steps=1"]
    study = project.plan(*words, "+note=${oc.env:MINE}", "task.components.asks.args.login=as-${note}")
    study.save()
    execute(study, ["warm_start", "train", "evaluate"])
    wrap_up(study)
    export(study, tmp_path / "copy")
    assert (project.path / "seen.txt").read_text() == f"as-{WORD}"
    assert holding(WORD, project.root, tmp_path / "copy") == []

    written_out = project.plan(*words, f"task.components.asks.args.login=as-{WORD}", "name=other")
    assert written_out.plan.runs[0].id == study.plan.runs[0].id

    monkeypatch.setenv("MINE", "another")
    queued = project.plan(*words, "task.components.asks.args.login=as-${oc.env:MINE}", "name=other")
    assert queued.plan.runs[0].id != study.plan.runs[0].id
    monkeypatch.delenv("MINE")
    with pytest.raises(UserError, match="the variable MINE is not set"):
        execute(queued)


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [("AZURE_OPENAI_KEY", "0123456789abcdef" * 2, False), ("PIN", "12345678", False), ("RATE", "1e-3", True)],
)
def test_only_a_number_or_a_path_is_stored(project, monkeypatch, name, value, stored):
    monkeypatch.setenv(name, value)
    changes = [Change("task", "toy"), Change("advantage.args.x", ["${oc.env:" + name + "}"])]
    config = Composer(project.path).config([*changes, Change("advantage.function", "rewards.py:correct")])
    assert (value in config.model_dump_json()) == stored


def test_a_key_in_a_setting_that_is_stored_is_refused(project, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_KEY", "0123456789abcdef" * 2)
    with pytest.raises(UserError, match="name holds the value of AZURE_OPENAI_KEY"):
        project.plan(*TOY, "name=${oc.env:AZURE_OPENAI_KEY}")


def test_a_script_reads_the_value_in_its_config_and_its_command(project, monkeypatch, preflight_in_process):
    monkeypatch.setenv("MINE", WORD)
    project.write("train.py", "import shutil, sys; shutil.copy(sys.argv[1], sys.argv[2])")
    command = f"train.command='{sys.executable} train.py {{config}} ${{oc.env:MINE}}.json'"
    study = project.plan(*TOY, "+note=${oc.env:MINE}", command)
    with pytest.raises(UserError, match="saved no model"):
        execute(study)
    assert json.loads((project.path / f"{WORD}.json").read_text())["variables"] == {"note": WORD}
    assert holding(WORD, project.root) == []
