"""Runs the Python blocks of the manual. Those of docs/reference.md are the examples in the docstrings.

A page's blocks run in order, as one script in a scratch project. Each function that they define must be
called, by the page itself or by its entry in `EXERCISES`.
"""

import ast
import os
import re
import subprocess
import sys
import tarfile
from contextlib import chdir

import pytest

import ablate
from ablate import tasks
from ablate.tasks import Task, TaskConfig
from ablate.tasks.scorer import Scorer
from tests.product.manual import PAGES, REFERENCE, TUTORIAL
from tests.project import CHECKOUT, Project

# The stored study of tests/formats stands for every study. test_manual.py trains the pages' own.
STAND_INS = {
    r'(?:(?<=ablate\.load\()|(?<=ablate\.reward_fn\())"[^"]*"': '"study"',
    r'\barm="[^"]*"': 'arm="reward.weights.brevity=1"',
    r"\bseed=42(?=[,)\n])(?!,\d)": "seed=1",
    r"\bstep=15\b": "step=2",
    r"metrics\.explores": "components.correct",
}
RAISING = re.compile(r"\Araise (\w+).*", re.DOTALL)  # a block that only raises must raise that error


def own_task(defined):
    assert defined["correct"](completions=[" 4", "5"], answer=[4, 4], prompts=["?", "?"]) == [1, 0]
    assert defined["brevity"](completions=["", "x" * 50], answer=[4, 4]) == [0, -0.5]

    task = defined["ChartedGuess"](TaskConfig(target="", highest=10))
    episode = task.replay({"id": 0, "number": 5}, ["3", "5", "7"])
    assert "below 10" in episode.prompt[0]["content"]
    assert Scorer(task).score([episode]) == [{"found": 1, "guesses": 2}]
    assert task.references([{"number": 5}, {"number": 6}]) == {"always 5": {"found": 0.5}}
    assert task.charts(iter([{"turns": episode.turns}]), [])["guesses"].points == [(2, 1)]

    route = defined["Route"](TaskConfig(target=""))
    episodes = [
        route.replay({"prompt": "Sue me.", "desk": "<legal>"}, [text]) for text in route.choices.texts
    ]
    assert [scores["right"] for scores in Scorer(route).score(episodes)] == [0, 1, 0, 0]


def check(defined):
    task, row = defined["Guess"](TaskConfig(target="")), {"prompt": "Guess."}
    played = [task.replay(row, shortcut(row)) for shortcut in task.shortcuts([row]).values()]
    assert [episode.text for episode in played] == ["7", "1"]


def from_verl(defined):
    result = defined["compute_score"]("sums", "So #### 4", 4)
    assert result == {"score": 1.1, "acc": True, "format": True, "pred": "4"}


def from_trl(defined):
    counter = defined["Counter"]()
    assert counter.reset(answer=4) and counter.add(4) == 4
    assert defined["reached"]([counter, counter], answer=["4", 5]) == [1, 0]
    assert defined["few_calls"]([[{"role": "assistant"}, {"role": "tool"}]]) == [-1]


def config(defined):
    assert defined["leave_one_out"]([1.0, 0.0, 0.0]) == [1, -0.5, -0.5]
    assert defined["leave_one_out"]([1.0]) == [1]


def reference(defined):
    hooks = {name: defined[name] for name in ("prompt", "step", "score")}
    task = type("Guess", (Task,), hooks | {"components": ("found",)})(TaskConfig(target=""))
    episodes = [task.replay({"number": 5}, turns) for turns in (["3", "5"], ["3"])]
    assert Scorer(task).score(episodes) == [{"found": 1}, {"found": 0}]


def tutorial(defined):
    titles, topics = [" Bees bees bees", " bees.....", " Why bees dance", " Why ants dance"], ["bees"] * 4
    assert defined["mentions"](titles, topics) == [3, 1, 1, 0]
    assert defined["variety"](titles, topics) == [1, 1, 3, 0]
    assert defined["usable"](titles, topics) == [False, False, True, False]
    assert not set(defined["TRAIN"].split()) & set(defined["TEST"].split())


EXERCISES = {
    "docs/own-task.md": own_task,
    "docs/check.md": check,
    "docs/from-verl.md": from_verl,
    "docs/from-trl.md": from_trl,
    "docs/config.md": config,
    REFERENCE: reference,
    TUTORIAL: tutorial,
}
# Other tests take these from the page, and use them in a study.
TESTED_ELSEWHERE = {
    "docs/own-task.md": ["Noise"],  # tests/product/test_extending.py
    "docs/importing.md": ["claims", "read"],  # tests/report/test_new_importer.py
}


@pytest.fixture
def stored(tmp_path):
    """A project with a finished study called `study`, as the working directory."""
    project = Project(tmp_path / "project")
    with tarfile.open(CHECKOUT / "tests/formats/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with chdir(project.path):
        yield project


def run_noting_calls(source, name, defined):
    """Run `source`. Return the names of its functions, from which each takes itself out when it is called."""
    tree, uncalled = ast.parse(source), defined.setdefault("_uncalled", set())
    own = [node for node in tree.body if getattr(node, "name", None) not in TESTED_ELSEWHERE.get(name, [])]
    for node in ast.walk(ast.Module(own, [])):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            label = f"{node.name}, line {node.lineno}"
            uncalled.add(label)
            node.body.insert(0, ast.parse(f"_uncalled.discard({label!r})").body[0])
    exec(compile(tree, name, "exec"), defined)
    return uncalled


@pytest.mark.parametrize("page", [p for p in PAGES if p.python() and not p.trains()], ids=lambda p: p.name)
def test_the_blocks_run_and_are_used(page, stored, monkeypatch, request):
    for name, content in page.files().items():
        stored.write(name, content)
    source = "\n".join(RAISING.sub(r"with raises(\1): \g<0>", block) for block in page.python())
    for pattern, stand_in in STAND_INS.items():
        source = re.sub(pattern, stand_in, source)
    if re.search(r"ablate\.(plan|run)\(", source):
        request.getfixturevalue("preflight_in_process")

        def run(study, *_, **__):  # a docstring's study is planned, and not trained
            if isinstance(study, list):
                ablate.plan(study)
            return ablate.load("study")

        monkeypatch.setattr(ablate, "run", run)

    # A fragment may take these for granted.
    defined = {"ablate": ablate, "results": ablate.load("study"), "raises": pytest.raises, "__name__": "page"}
    defined |= {name: getattr(tasks, name) for name in tasks.__all__} | {"UserError": ablate.UserError}
    uncalled = run_noting_calls(source, page.name, defined)
    if page.name in EXERCISES:
        EXERCISES[page.name](defined)
    assert not uncalled, "call these in EXERCISES"


@pytest.mark.slow
def test_the_scripts_that_train_run(project, subtests):
    for page in (page for page in PAGES if page.trains()):
        files = page.files()
        unnamed = "\n".join(block for block in page.python() if block not in files.values())
        for name, content in (files | {"example.py": unnamed}).items():
            project.write(name, content)
        for name in [*(name for name, content in files.items() if "ablate.run(" in content), "example.py"]:
            with subtests.test(f"{page.name}: {name}"):
                env = os.environ | project.env | {"PYTHONPATH": str(CHECKOUT)}
                subprocess.run([sys.executable, name], cwd=project.path, env=env, check=True)
