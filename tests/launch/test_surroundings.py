"""A reader that leaves, an ASCII locale, a read-only root and damaged files end in no traceback."""

import os
import subprocess
import sys

import pytest

from ablate.cli.main import main
from ablate.spec.errors import UserError
from ablate.store.study import META
from tests.jobs import execute
from tests.project import CHECKOUT, TOY

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.slow
def test_a_sweep_with_an_accented_arm_ends_without_a_reader_in_an_ascii_locale(project):
    project.write("conf/reward/café.yaml", "weights: {correct: 1}")
    launched = project.start(*TOY, "reward=café", "launcher.slots=1", env=ASCII)
    launched.stdout.close()
    assert (launched.stderr.read(), launched.wait()) == ("", 0)
    assert [(run["arm"], run["state"]) for run in project.summary()["runs"]] == [("café", "done")]
    assert "café" in project.run("status", env=ASCII).stdout


def test_gc_on_a_read_only_root_names_the_folder(tmp_path):
    run = tmp_path / ".store" / "runs" / "0123456789ab"
    run.mkdir(parents=True)
    (run / "training.log").touch()
    run.chmod(0o555)
    like_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*like_a_user, sys.executable, "-m", "ablate", "gc", "--delete", "--root", tmp_path]
    ended = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert ended.stderr.startswith(f"error: {run} is read-only, so nothing was deleted")
    assert (ended.returncode, (run / "training.log").exists()) == (2, True)


def test_a_cut_plan_and_a_cut_warm_start_name_their_fix(project, preflight_in_process, capsys):
    study = project.plan(*TOY)
    study.save()
    execute(study, ["warm_start"])
    start = study.store.start(study.plan.runs[0].start)
    for file in (start.final / "model.safetensors", start.final / "config.json"):
        os.truncate(file, file.stat().st_size - 9)
        with pytest.raises(UserError) as refusal:
            execute(study, ["train"])
        assert f"{file} is damaged; delete {start.path} " in str(refusal.value)

    os.truncate(study.path / META, 200)
    assert main(["status", str(study.path)]) == 2
    assert "delete it and run the command that made it again" in capsys.readouterr().err
    (study.path / META).unlink()
    assert project.plan(*TOY).plan.runs[0].id == study.plan.runs[0].id
