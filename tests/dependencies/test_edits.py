"""A week of edits to a finished study's project: each trains, evaluates or does nothing, as it must."""

import json
import shutil
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request
from ablate.scheduling.graph import graph_of
from tests.project import TOY, Project

REWARDS = '''
"""Rewards for sums."""
import importlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "lib"))
from grader import grade
from style import *

ABLATE_FILES = []
ABLATE_FILES += ["declared.bin"]
SCALE = 10


def correct(completions, answer, **kwargs):
    """One point for the right sum."""
    # Spaces do not count.
    return [grade(text.strip(), str(truth)) for text, truth in zip(completions, answer)]


def shaped(completions, **kwargs):
    import pyarrow.parquet as pq

    bonus = float(os.environ.get("BONUS", 0)) + len(os.environ.get("JUDGE_API_KEY", "")) * 0
    bonus += importlib.import_module("plugins.late").VALUE + PENALTY
    bonus += len((HERE / "words.txt").read_text().split()) + len(list(Path("lists").glob("*.txt")))
    bonus += pq.read_table("prices.parquet")["price"][0].as_py() + os.path.exists("override.json")
    bonus += sqlite3.connect("facts.db").execute("select sum(n) from facts").fetchone()[0]
    bonus += float(Path("linked/value.txt").read_text())
    bonus += float(subprocess.check_output([sys.executable, "tools/judge.py"]))
    cache = Path("cache.json")
    cache.write_text(json.dumps([*(json.loads(cache.read_text()) if cache.exists() else []), os.getpid()]))
    with open("calls.log", "a") as log:
        print(os.environ.get("SLURM_JOB_ID"), file=log)
    return [bonus - len(text) / SCALE for text in completions]


def length(completions, **kwargs):
    return [len(text) for text in completions]


if __name__ == "__main__":
    print(correct(["1"], [1]))
'''
FILES = {
    "rewards.py": REWARDS,
    "lib/grader.py": "def grade(text, truth):\n    return float(text == truth)\n",
    "lib/style/__init__.py": "from .limits import *\n",
    "lib/style/limits.py": "PENALTY = 0.5\n",
    "plugins/late.py": "VALUE = 1\n",
    "tools/judge.py": "import json\nprint(json.load(open('tools/judge.json'))['score'])\n",
    "tools/judge.json": '{"score": 1}\n',
    "judge.py": "def held_out(completions, **kwargs):\n    return [1.0 for _ in completions]\n",
    "words.txt": "one\ntwo\n",
    "declared.bin": "1",
    "lists/a.txt": "a\n",
    "shelf/value.txt": "1\n",
    "train.csv": "question,answer\n" + "".join(f"{a}+{b}=,{a + b}\n" for a in (1, 2) for b in range(4)),
}
COMMAND = [
    *TOY,
    *("task.data=train.csv", "train.max_steps=2", "reward.weights.length=0", "launcher.slots=1"),
    "task.components.held_out={function:'judge.py:held_out',eval_only:true}",
]
VARIABLES = {"BONUS": "0.25", "JUDGE_API_KEY": "first-key-0123456789"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("week") / "project")
    for name, text in FILES.items():
        project.write(name, text)
    (project.path / "linked").symlink_to("shelf")
    prices(1)(project)
    sql("create table facts as select 1 as n")(project)
    project.run(*COMMAND, env=VARIABLES)
    return project


def replace(name, old, new):
    def edit(project):
        text = (project.path / name).read_text()
        assert old in text
        (project.path / name).write_text(text.replace(old, new))

    return edit


def write(name, text):
    return lambda project: project.write(name, text)


def append(name, text):
    return lambda project: project.write(name, (project.path / name).read_text() + text)


def prices(price):
    return lambda project: pq.write_table(pa.table({"price": [price]}), project.path / "prices.parquet")


def sql(statement):
    def edit(project):
        with closing(sqlite3.connect(project.path / "facts.db")) as database, database:
            database.execute(statement)

    return edit


def crlf(*names):
    def edit(project):
        for path in (project.path / name for name in names):
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))

    return edit


def rename(old, new):
    return lambda project: (project.path / old).rename(project.path / new)


NEW_COMPONENT = """
import re

DIGITS = re.compile(r"\\d")


def _count(text):
    return len(DIGITS.findall(text))


def digits(completions, **kwargs):
    return [_count(text) / SCALE for text in completions]
"""
NOTHING, EVALUATES, TRAINS, ALL = [], ["evaluate"], ["train", "evaluate"], ["warm_start", "train", "evaluate"]

# The researcher's edits, overrides and variables; the work that follows; and the cause that is named.
WEEK = {
    "a comment": ([replace("rewards.py", "# Spaces do not count.", "# TODO: units")], NOTHING, ""),
    "docstrings": (
        [replace("rewards.py", "One point", "A point"), replace("rewards.py", "for sums", "")],
        NOTHING,
        "",
    ),
    "formatting": (
        [
            replace("rewards.py", "import json\nimport os\n", "import os, json\n"),
            replace("rewards.py", '"BONUS", 0', "\n'BONUS',\n 0,\n"),
        ],
        NOTHING,
        "",
    ),
    "a comment in a helper": (
        [append("lib/grader.py", "# checked\n"), append("tools/judge.py", "# ok\n")],
        NOTHING,
        "",
    ),
    "Windows line ends": (
        [crlf("rewards.py", "plugins/late.py", "train.csv", "test.jsonl", "words.txt")],
        NOTHING,
        "",
    ),
    "the test at the end of the file": ([replace("rewards.py", '["1"], [1]', '["2"], [2]')], NOTHING, ""),
    "a helper function that nothing calls": (
        [append("lib/grader.py", "def debug(x):\n    print(x)\n")],
        NOTHING,
        "",
    ),
    "the reward's own log and cache": (
        [write("cache.json", "[]"), rename("calls.log", "old.log")],
        NOTHING,
        "",
    ),
    "notes and other scripts": (
        [write("NOTES.md", "x"), write("plot.py", "x = 1"), write("lists/a.md", "")],
        NOTHING,
        "",
    ),
    "a new key, and another session": (
        [{"JUDGE_API_KEY": "other", "SLURM_JOB_ID": "7", "UNREAD": "1"}],
        NOTHING,
        "",
    ),
    "other names for the files": (
        [
            rename("rewards.py", "scoring.py"),
            append("scoring.py", "# new name\n"),
            "task.rewards=scoring.py",
            rename("train.csv", "v2.csv"),
            "task.data=v2.csv",
        ],
        NOTHING,
        "",
    ),
    "a new component of weight 0": (
        [append("rewards.py", NEW_COMPONENT), "reward.weights.digits=0"],
        EVALUATES,
        "rewards.py changed",
    ),
    "a fix to a component of weight 0": (
        [replace("rewards.py", "[len(text) for", "[len(text) + 1 for")],
        EVALUATES,
        "rewards.py changed",
    ),
    "a fix to a held-out judge": ([replace("judge.py", "1.0", "0.5")], EVALUATES, "judge.py changed"),
    "another test set": (
        [append("test.jsonl", '{"question": "9+9=", "answer": 18}\n')],
        EVALUATES,
        "test.jsonl changed",
    ),
    "a constant": ([replace("rewards.py", "SCALE = 10", "SCALE = 20")], TRAINS, "rewards.py changed"),
    "a new component with a weight": ([append("rewards.py", NEW_COMPONENT)], TRAINS, "reward.weights.digits"),
    "a helper behind sys.path": ([replace("lib/grader.py", "==", "!=")], TRAINS, "lib/grader.py changed"),
    "a helper behind import *": (
        [write("lib/style/limits.py", "PENALTY = 0.7\n")],
        TRAINS,
        "lib/style/limits.py changed",
    ),
    "a module imported by name": (
        [write("plugins/late.py", "VALUE = 2\n")],
        TRAINS,
        "plugins/late.py changed",
    ),
    "a word list": ([append("words.txt", "three\n")], TRAINS, "words.txt changed"),
    "a declared file": ([write("declared.bin", "2")], TRAINS, "declared.bin changed"),
    "a file behind a link": ([write("shelf/value.txt", "2\n")], TRAINS, "linked/value.txt changed"),
    "a Parquet file": ([prices(2)], TRAINS, "prices.parquet changed"),
    "a database": ([sql("insert into facts values (2)")], TRAINS, "facts.db changed"),
    "a further file in a folder": ([write("lists/b.txt", "b\n")], TRAINS, "lists/b.txt is new"),
    "a file that was only looked for": ([write("override.json", "{}")], TRAINS, "override.json is new"),
    "the settings of a script that it runs": (
        [write("tools/judge.json", '{"score": 2}')],
        TRAINS,
        "tools/judge.json changed",
    ),
    "a variable": ([{"BONUS": "0.75"}], TRAINS, "the variable BONUS changed"),
    "a row of the training data": ([append("train.csv", "3+1=,4\n")], ALL, "train.csv changed"),
}


@pytest.mark.parametrize(("steps", "work", "cause"), WEEK.values(), ids=list(WEEK))
def test_an_edit(finished, tmp_path, monkeypatch, steps, work, cause):
    project, overrides = Project(tmp_path / "moved", toy=False), []
    shutil.copytree(finished.path, project.path, symlinks=True)
    for step in [VARIABLES, *steps]:
        if isinstance(step, dict):
            for name, value in step.items():
                monkeypatch.setenv(name, value)
        elif isinstance(step, str):
            overrides.append(step)
        else:
            step(project)
    replaced = {word.partition("=")[0] for word in overrides}
    command = [word for word in COMMAND if word.partition("=")[0] not in replaced]
    planned = plan_study(Request([*command, *overrides], project=project.path))
    missing = [job.stage for job in graph_of(planned.study).values() if not job.done()]
    assert sorted(set(missing), key=ALL.index) == work, planned.notes
    assert cause in " ".join(planned.notes) and bool(planned.notes) == bool(work)


def test_no_value_of_a_variable_is_stored(finished):
    files = [path for path in finished.root.rglob("*") if path.is_file()]
    assert not [path for path in files if VARIABLES["JUDGE_API_KEY"].encode() in path.read_bytes()]
    lines = [
        line for path in finished.root.glob(".store/records/*/*") for line in path.read_text().split("\n")
    ]
    hashes = {name: value for kind, name, value in map(json.loads, filter(None, lines)) if kind == "variable"}
    assert list(hashes) == ["BONUS"] and "0.25" not in hashes["BONUS"]
