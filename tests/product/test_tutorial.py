"""Follows docs/tutorial.md as a reader does: as far as a dry run, and in full with the real model."""

import csv
import os
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
from PIL import Image

from ablate import load
from ablate.spec.errors import UserError
from ablate.store.models import Hub
from ablate.store.root import Store
from tests.product.manual import TUTORIAL, Page
from tests.project import CHECKOUT, Project
from tests.tiny_models import save_model

PAGE = Page(CHECKOUT / TUTORIAL)
MODEL = "distilbert/distilgpt2"
SHELL = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "PYTHONPATH": str(CHECKOUT),
    "COLUMNS": "110",
}


@pytest.fixture
def reader(tmp_path, require):
    """The folder that the page's first command makes."""
    hub = Hub(Store(tmp_path / "download"))
    try:
        hub.model(MODEL, hub.pin(MODEL), weights=True)
    except UserError as error:
        require(False, str(error))
    project = Project(tmp_path / "titles", toy=False)
    yield project
    project.kill_leftovers()


def follow(project):
    """Run the page's commands in a shell. Their output is kept beside the project, to renew the page from."""
    env = os.environ | SHELL | project.env
    outside = project.path.parent

    def run(number, line, folder):
        log = outside / f"{number}.txt"
        with log.open("w") as output:
            ended = subprocess.run(line, shell=True, cwd=folder, env=env, stdout=output, stderr=output)
        assert ended.returncode == 0, f"{line}\n{log.read_text()}"
        return log.read_text()

    init, *lines = PAGE.shell_lines()
    run(0, init, outside)
    for name, content in PAGE.files().items():
        project.write(name, content)
    return [(line, run(number, line, project.path)) for number, line in enumerate(lines, 1)]


@pytest.mark.slow
def test_both_launches_are_planned(starter, ablate, tmp_path):
    stand_in = save_model(tmp_path / "model")
    for name, content in PAGE.files().items():
        starter.write(name, content.replace(MODEL, str(stand_in)))
    plans = []
    for line in PAGE.shell_lines():
        if line.startswith("ablate sweep="):
            plans.append(ablate(*shlex.split(line)[1:], "--dry_run"))
        elif not line.startswith("ablate "):
            subprocess.run(line, shell=True, env=os.environ | SHELL, check=True)
    assert "1 arm × 3 seeds on usable" in plans[0]
    assert "2 arms × 3 to 16 seeds on usable" in plans[1]


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_reward_is_gamed_and_the_fix_is_decided(reader):
    printed = follow(reader)

    results = load("titles", root=reader.root)

    def score(arm, step, metric):
        traces = results.iter_traces(arm=arm, step=step)
        return mean((trace["components"] | trace["metrics"])[metric] for trace in traces)

    assert score("lazy", 0, "mentions") < 0.5 < 2 < score("lazy", 12, "mentions")
    assert score("lazy", 12, "usable") < 0.15 < 0.3 < score("fixed", 12, "usable")

    assert "The training reward of lazy rose" in next(output for line, output in printed if "sweep=" in line)
    best = next(output for line, output in printed if "--best" in line)
    topic = best.split("topic: ")[1].split()[0]
    assert f"{topic} {topic} {topic}" in best

    table = reader.run("table", "titles", "--format", "csv").stdout
    verdicts = {row["arm"]: row["verdict"] for row in csv.DictReader(table.splitlines())}
    assert verdicts["fixed"] == "better"
    assert "better" in (reader.path / "table.tex").read_text()
    assert Image.open(reader.path / "curves.png").width > 1000
    assert "fixed" in (reader.path / "curves.png.csv").read_text()
