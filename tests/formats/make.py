"""Trains a small study that stands for the present format: `python -m tests.formats.make [forked]`.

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
from tests.project import CHECKOUT, REWARDS, TOY, Project

COMMAND = [
    *("-m", *TOY, "reward.weights.brevity=0,1", "seed=1,2", "launcher.slots=1"),
    *("eval.every=2", "eval.compress_intermediate=true", "train.keep_trajectories=true"),
]
# What tells of the machine, and no finished study needs: processes, caches, and the trainer's pickles.
LEFT_OUT = ("launches", "memo", ".claims", "checkpoints", "plots", "report.html", ".report.json")


# The forked study's reward has a helper and a variable that no reading of its source would find.
HELPED = """
import importlib, os

SCALE = importlib.import_module("helper").SCALE * float(os.environ.get("FACTOR", 1))
"""


def main(forked: bool) -> None:
    archive = Path(__file__).with_name(f"format_{FORMAT}{'_forked' if forked else ''}.tar.xz")
    assert not archive.exists(), f"{archive.name} exists, and stays as it is"
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder).resolve() / "project")
        if forked:
            project.write("rewards.py", HELPED + REWARDS.replace("/ 10", "/ SCALE"))
            project.write("helper.py", "SCALE = 10\n")
        project.run(*COMMAND)
        if forked:
            arm = "study/reward.weights.brevity=1"
            project.run("fork", arm, "--step", 2, "reward.weights.correct=3", "--name", "late")
        project.run("export", "study", "--out", "exported", "--no_plots")
        project.write("command.json", json.dumps(COMMAND))
        make_portable(project.path)
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(project.path, "project", filter=without_owner)


def make_portable(project: Path) -> None:
    for path in [path for name in LEFT_OUT for path in project.rglob(name)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    private = [str(project.parent), str(CHECKOUT), sys.prefix, socket.gethostname(), f"/{getpass.getuser()}/"]
    for path in (path for path in project.rglob("*") if path.is_file() and not path.is_symlink()):
        path.write_bytes(content := path.read_bytes().replace(bytes(project), b"/project"))
        assert not re.search("|".join(map(re.escape, private)).encode(), content), path


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main(forked=sys.argv[1:] == ["forked"])
