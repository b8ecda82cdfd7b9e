"""Odd paths as users type them. The `project` and `starter` fixtures put all other tests under one."""

import shlex
import shutil
from pathlib import Path

import pytest

from ablate.planning.hydra.overrides import parse, quoted

ODD = [
    "a b",
    "a,b",
    "a=b",
    "实验 λ",
    "run (1)",
    "[old] x",
    "{x}",
    "it's",
    'a"b',
    "a\\b",
    "50% #1",
    " a",
    "1,2",
]


def values(text, project):
    return [change.value for change in parse(text, {}, project).choices]


@pytest.mark.parametrize("name", ODD)
def test_a_file_that_exists_needs_no_quotes_alone_or_in_a_sweep(tmp_path, name):
    file, code = f"{name}.csv", f"{name}/r.py:f"
    (tmp_path / name).mkdir()
    for path in (file, "plain.csv", f"{name}/r.py"):
        (tmp_path / path).touch()
    assert values(f"task.data={file}", tmp_path) == [file]
    assert values(f"task.data={tmp_path / file}", tmp_path) == [str(tmp_path / file)]
    assert values(f"task.data=plain.csv,{file},absent.csv", tmp_path) == ["plain.csv", file, "absent.csv"]
    assert values(f"task.components.f={code}", tmp_path) == [code]
    assert values(f"task.data={name}/typo.csv", tmp_path) == [f"{name}/typo.csv"]


@pytest.mark.parametrize("name", [*ODD, "007", "1e5", "true", "a\\", "a\\'b"])
def test_a_root_or_a_name_is_taken_as_typed(tmp_path, name):
    for text in (f"root={name}", f"name={name}", f"task.data={quoted(name)}"):
        assert values(text, tmp_path) == [name]


def test_folders_that_happen_to_be_there_change_no_other_value(tmp_path):
    for name in ("1,2", "100", "true"):
        (tmp_path / name).mkdir()
    assert values("seed=1,2", tmp_path) == [1, 2]
    assert values("train.max_steps=100", tmp_path) == [100]
    assert values("task.chat=true", tmp_path) == [True]
    assert values(f"task.system_prompt=~nobody {'x' * 5000}", tmp_path) == [f"~nobody {'x' * 5000}"]


def test_every_kind_of_name_on_one_command_line(starter, ablate):
    name = "实验 1, a=b"
    shutil.copy("data.csv", f"{name}.csv")
    shutil.copy("rewards.py", f"{name}.py")
    shutil.copy("conf/reward/mine.yaml", f"conf/reward/{name}.yaml")
    files = (f"task.data={name}.csv", f"task.rewards={name}.py", f"reward={name}")
    said = ablate("task=mine", *files, f"root={name}", f"name={name}", "launcher=cluster", "--dry_run")
    assert said.startswith(f"{name}: 1 arm")
    assert f"{name}/seed42" in ablate("status", name, "--root", name)
    assert "has no log" in ablate("logs", f"{name}/{name}/seed42", f"root={name}", status=2)

    (script,) = Path(name).glob("*/sbatch/2_train.sh")
    (output,) = (line for line in script.read_text().splitlines() if line.startswith("#SBATCH --output"))
    (command,) = (shlex.split(line) for line in script.read_text().splitlines() if line.startswith("srun "))
    for path in (shlex.split(output)[1].removeprefix("--output="), command[3], command[-5]):
        assert Path(path).is_relative_to(starter.path / name)


@pytest.mark.parametrize("root", ["50%", "a\\b"])
def test_a_root_that_slurm_would_read_as_a_pattern_is_refused(starter, ablate, root):
    assert "give another root=" in ablate("task=mine", f"root={root}", "launcher=cluster", status=2)
