"""A task, a trainer, a launch backend and an importer are each one new file in a copy of the package."""

import json
import shutil
import textwrap

from ablate.launch.backends.base import Backend
from tests.product.manual import example
from tests.project import CHECKOUT, TOY, weights
from tests.tasks.test_new_task import TASK

BACKEND = """
from ablate.launch.backends.base import Backend, OnPoll
from ablate.launch.supervisor import Supervisor
from ablate.scheduling.scheduler import Scheduler, next_jobs
from ablate.store.launches import Launch
""" + textwrap.dedent(Backend.__doc__.partition("Example:")[2])


def test_four_new_files_and_no_edit(project, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("ablate", "conf", "launchers"):
        shutil.copytree(CHECKOUT / name, checkout / name)
    new_files = {
        "tasks/insist.py": TASK,
        "trainers/noise.py": example("docs/own-task.md", "Your own trainer"),
        "launch/backends/in_turn.py": BACKEND,
        "report/importers/own_scores.py": example("docs/importing.md", "Adding a format"),
    }
    for name, source in new_files.items():
        with (checkout / "ablate" / name).open("x") as file:
            file.write(source)
    env = {"PYTHONPATH": str(checkout)}

    new = ("task._target_=ablate.tasks.insist.Insist", "train.trainer=noise", "launcher.kind=in_turn")
    task = ("+task.repeats=2", "task.rewards=null", "task.max_turn_length=2", "task.max_completion_length=40")
    project.run("-m", *TOY, *new, *task, "eval.metric=turns", "seed=1,2", env=env)
    assert project.summary()["arms"][0]["metrics"]["turns"]["values"] == {"1": 2, "2": 2}
    first, second = project.folders().values()
    assert weights(first) != weights(second)
    assert first.read_metrics() == []  # TRL would have logged its steps
    assert not list(project.root.glob(".store/launches/**/slot_*"))  # and local slots their output

    project.write("results/a_s1/step_50.score", "em 0.25\n")
    project.run("import", "results", "--out", "imported", env=env)
    summary = json.loads((project.path / "imported/ablation_summary.json").read_text())
    assert summary["arms"][0]["metrics"]["em"]["values"] == {"1": 0.25}
