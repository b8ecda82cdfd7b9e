"""Importing the user's files: packages, scripts, and what a failure says."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from ablate.spec import usercode
from ablate.spec.errors import UserError

TRAINER = """
from pathlib import Path
class Trainer:
    def train(self):
        Path(__file__).with_name("trained").touch()
"""


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    usercode.import_from(project.path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mylab", "lab_helper")]:
        del sys.modules[name]


@pytest.mark.parametrize("line", ["from .text import WORD", "from mylab.text import WORD"])
def test_a_file_in_a_package(project, line):
    project.write("src/mylab/__init__.py", "")
    project.write("src/mylab/text.py", "WORD = 'found'")
    assert usercode.load(f"{project.write('src/mylab/rewards.py', line)}:WORD") == "found"


@pytest.mark.parametrize(
    ("helper", "line"), [("lab_helper.py", "from lab_helper import N"), ("text.py", "from .text import N")]
)
def test_copies_in_two_folders_each_get_their_own_helper(project, helper, line):
    for number in (1, 2):
        project.write(f"v{number}/mylab/__init__.py", "")
        project.write(f"v{number}/mylab/{helper}", f"N = {number}")
        project.write(f"v{number}/mylab/rewards.py", line)
    assert [usercode.load(f"{project.path}/v{n}/mylab/rewards.py:N") for n in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.parametrize("reference", ["mylab.rewards", "mylab.rewards.correct", "mylab/rewards.py"])
def test_a_broken_import_names_its_line(project, reference):
    project.write("mylab/__init__.py", "")
    project.write("mylab/rewards.py", "import os\nimport not_installed_here")
    with pytest.raises(UserError, match=r"No module named 'not_installed_here' \(mylab/rewards\.py:2\)"):
        usercode.load(reference)


@pytest.mark.parametrize(
    ("script", "place"),
    [
        ("trainer = Trainer()\ntrainer.train()", "rewards.py:6"),
        ("def main():\n    try: Trainer().train()\n    except Exception: pass\nmain()", "rewards.py:8"),
        ("import lab_helper", "lab_helper.py:6"),
    ],
)
def test_a_script_never_trains_on_import(project, script, place):
    project.write("lab_helper.py", f"{TRAINER}job = Trainer()\njob.train()")
    with pytest.raises(UserError, match=f"^{place} starts training .* under `if __name__"):
        usercode.load(str(project.write("rewards.py", TRAINER + script)))
    assert not (project.path / "trained").exists()


def test_a_guarded_script_and_a_change_of_mode_load(project):
    script = """
class Model:
    def train(self, on): self.on = on
model = Model()
model.train(False)
if __name__ == "__main__":
    Trainer().train()
"""
    assert usercode.load(str(project.write("rewards.py", TRAINER + script))).model.on is False


def test_a_parser_takes_its_defaults_or_its_line_is_named(project):
    script = (
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--n', {})\nargs = p.parse_args()"
    )
    assert usercode.load(str(project.write("a.py", script.format("default=3")))).args.n == 3
    with pytest.raises(UserError, match=r"^b\.py:4 ends the program .* under `if __name__"):
        usercode.load(str(project.write("b.py", script.format("required=True"))))


def test_a_spawned_process_finds_the_right_file(project):
    files = [project.write(f"v{n}/rewards.v1.py", f"def which(): return {n}") for n in (1, 2)]
    functions = [usercode.load(f"{file}:which") for file in files]
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert [pool.submit(function).result() for function in functions] == [1, 2]
