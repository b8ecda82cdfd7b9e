"""Trains a small study that stands for the present format: `python -m tests.formats.make [forked|half_done]`.

Run it once for a new format. An archive of a released format is never made again.
"""

import getpass
import json
import re
import shutil
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

from ablate.spec.version import FORMAT
from tests.project import CHECKOUT, REWARDS, TOY, Project, wait_until

COMMAND = [
    *("-m", *TOY, "reward.weights.brevity=0,1", "seed=1,2", "launcher.slots=1"),
    *("eval.every=2", "eval.compress_intermediate=true", "train.keep_trajectories=true"),
]
HALF_DONE = [*TOY, "train.max_steps=40", "train.save_steps=20", "launcher.slots=1"]
# What tells of the machine, and no finished study needs: processes, caches, and the trainer's pickles.
LEFT_OUT = ("launches", "memo", ".claims", "checkpoints", "plots", "report.html", ".report.json")


# The forked study's reward has a helper and a variable that no reading of its source would find.
HELPED = """
import importlib, os

SCALE = importlib.import_module("helper").SCALE * float(os.environ.get("FACTOR", 1))
"""


def main(kind: str = "") -> None:
    archive = Path(__file__).with_name(f"format_{FORMAT}{f'_{kind}' if kind else ''}.tar.xz")
    assert not archive.exists(), f"{archive.name} exists, and stays as it is"
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder).resolve() / "project")
        if kind == "half_done":
            command, left_out = HALF_DONE, {*LEFT_OUT, ".reserve"} - {"checkpoints"}
            kill_half_way(project)
        else:
            command, left_out = COMMAND, set(LEFT_OUT)
            finish(project, forked=kind == "forked")
        project.write("command.json", json.dumps(command))
        make_portable(project.path, left_out)
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(project.path, "project", filter=without_owner)


def finish(project: Project, forked: bool) -> None:
    if forked:
        project.write("rewards.py", HELPED + REWARDS.replace("/ 10", "/ SCALE"))
        project.write("helper.py", "SCALE = 10\n")
    project.run(*COMMAND)
    if forked:
        arm = "study/reward.weights.brevity=1"
        project.run("fork", arm, "--step", 2, "reward.weights.correct=3", "--name", "late")
    project.run("export", "study", "--out", "exported", "--no_plots")


def kill_half_way(project: Project) -> None:
    launcher = project.start(*HALF_DONE)
    wait_until(lambda: any(project.root.glob(".store/runs/*/checkpoints/step_20")))
    project.kill_leftovers()
    launcher.wait()
    for manifest in project.root.glob(".store/runs/*/checkpoints/*/manifest.json"):
        listed = json.loads(manifest.read_text())
        del listed["files"]["training_args.bin"]  # it holds this machine's paths, and no resume reads it
        manifest.with_name("training_args.bin").unlink()
        manifest.write_text(json.dumps(listed))


def make_portable(project: Path, left_out: set[str]) -> None:
    for path in [path for name in left_out for path in project.rglob(name)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    private = [str(project.parent), str(CHECKOUT), sys.prefix, f"/{getpass.getuser()}/"]
    for path in (path for path in project.rglob("*") if path.is_file() and not path.is_symlink()):
        path.write_bytes(content := path.read_bytes().replace(bytes(project), b"/project"))
        assert not re.search("|".join(map(re.escape, private)).encode(), content), path
        if path.suffix not in (".safetensors", ".pt", ".pth"):  # any short name occurs among their numbers
            assert socket.gethostname().encode() not in content, path


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
