"""What the watcher sees of a user's module, which runs in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import safetensors.numpy
import tokenizers

from ablate.dependencies import contents, journal
from ablate.dependencies.present import Present, presumed_journal, variable_hashes
from ablate.dependencies.records import Outputs, Record
from ablate.dependencies.snapshot import Snapshot
from ablate.spec.launcher import LauncherConfig
from ablate.store.root import Store
from tests.project import CHECKOUT

JOB = """
import sys
from pathlib import Path
from ablate.dependencies.planned import watch
from ablate.store.root import Store

own = Path("artifacts/.store").absolute()
watch(Store(own.parent), own / "journal", own / "variables.json", [{}], own / "code")
import mine
"""


class Watched:
    def __init__(self, project):
        self.project, self.store = project, Store(project.root)
        self.store.create()

    def plan(self, source):
        self.project.write("mine.py", source)
        hashes = variable_hashes(self.store, self.project.path, LauncherConfig())
        (self.store.path / "variables.json").write_text(json.dumps(hashes))
        Snapshot(str(self.store.path / "code")).take(str(self.project.path), {})

    def execute(self):
        environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
        ended = subprocess.run(
            [sys.executable, "-c", JOB],
            cwd=self.project.path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0 and not ended.stderr, ended.stderr
        self.entries = journal.read(str(self.store.path / "journal"))
        return ended.stdout.split()

    def run(self, source):
        self.plan(source)
        return self.execute()

    def inputs(self, *kinds):
        outputs = Outputs(self.entries)
        return {name for kind, name, _ in self.entries if kind in kinds and name not in outputs}

    def changes(self):
        present = Present(self.store, self.project.path, LauncherConfig())
        return present.changes(Record(settings={}), self.entries, Record(settings={}))

    def is_stale(self, launcher=None):
        return Present(self.store, self.project.path, launcher or LauncherConfig()).differs_from(self.entries)


@pytest.fixture
def watched(project):
    return Watched(project)


def test_files_that_compiled_libraries_open(project, watched):
    table = pa.table({"x": [1]})
    (project.path / "parts").mkdir()
    for name in ("a.parquet", "b.parquet", "c.parquet", "parts/0.parquet"):
        pyarrow.parquet.write_table(table, project.path / name)
    pyarrow.feather.write_feather(table, project.path / "d.arrow")
    project.write("e.csv", "x\n1\n")
    safetensors.numpy.save_file({"x": np.ones(1)}, project.path / "f.safetensors")
    safetensors.numpy.save_file({"x": np.ones(1)}, project.path / "g.safetensors")
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(project.path / "h.json"))
    np.save(project.path / "i.npy", np.ones(1))
    printed = watched.run("""
        import numpy, pandas, pickle, pyarrow.csv, pyarrow.parquet as pq, safetensors.numpy, tokenizers
        from concurrent.futures import ThreadPoolExecutor
        from safetensors import safe_open

        pandas.read_parquet("a.parquet"), pq.ParquetFile("b.parquet"), pq.read_table("parts")
        ThreadPoolExecutor().submit(pq.read_table, "c.parquet").result()
        pyarrow.memory_map("d.arrow"), pyarrow.csv.read_csv("e.csv"), numpy.load("i.npy", mmap_mode="r")
        safetensors.numpy.load_file("f.safetensors"), tokenizers.Tokenizer.from_file("h.json")
        print(isinstance(safe_open("g.safetensors", "np"), safe_open))
        print(pickle.loads(pickle.dumps(open)) is open)
        pq.write_table(pq.read_table("b.parquet"), "own.parquet"), pq.read_table("own.parquet")
    """)
    assert printed == ["True", "True"]
    assert watched.inputs("bytes", "text") == {
        *("a.parquet", "b.parquet", "c.parquet", "parts/0.parquet", "d.arrow", "e.csv"),
        *("f.safetensors", "g.safetensors", "h.json", "i.npy"),
    }
    assert not watched.inputs("variable") and not watched.is_stale()
    pyarrow.parquet.write_table(table, project.path / "parts/1.parquet")
    assert watched.is_stale()


def test_variables(watched, monkeypatch):
    for name in ("A", "B", "REWARD_X", "IN_SHELL", "UNREAD", "OPENAI_API_KEY", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "1")
    watched.run("""
        import os, subprocess
        from os import environ

        os.getenv("A"), b"B" in os.environb, environ.get("UNSET"), environ["OPENAI_API_KEY"]
        environ["SLURM_JOB_ID"], environ.copy(), {**environ}, os.path.expanduser("~")
        [value for name, value in environ.items() if name.startswith("REWARD_")]
        subprocess.run("test $IN_SHELL", shell=True, env=dict(environ))
    """)
    for name, counts in {"A": 1, "B": 1, "UNSET": 1, "REWARD_X": 1, "REWARD_Y": 1, "IN_SHELL": 1}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, "2")
            assert watched.is_stale() == bool(counts), name
    for name in ("UNREAD", "OPENAI_API_KEY", "SLURM_JOB_ID", "HOME"):
        monkeypatch.setenv(name, "2")
    assert not watched.is_stale()
    assert watched.is_stale(LauncherConfig(setup=["export A=2"]))
    monkeypatch.delenv("A")
    assert not watched.is_stale(LauncherConfig(setup=["module load cuda; export A='1'"]))


def test_what_the_code_writes_is_no_input(project, watched):
    project.write("log.txt", "earlier\n")
    project.write("table.txt", "1\n")
    watched.run("""
        import logging, os, shutil, sqlite3, subprocess, tempfile
        from pathlib import Path

        Path("log.txt").read_text(), logging.FileHandler("log.txt"), open("table.txt", "r+").read()
        with sqlite3.connect("cache.db") as cache:
            cache.execute("create table t (x)")
        os.makedirs("cache", exist_ok=True)
        for number in range(300):
            if not Path(f"cache/{number}.json").exists():
                Path(f"cache/{number}.json").write_text("1")
        os.listdir("cache")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "table.txt").write_text("1"), Path(folder, "table.txt").read_text()
        subprocess.run("date > out.txt", shell=True), Path("out.txt").read_text()
    """)
    assert watched.inputs("bytes", "text", "exists") == {"table.txt"} and len(watched.entries) < 220
    for name in ("log.txt", "cache.db", "cache/7.json", "cache/999.json", "out.txt"):
        project.write(name, "other")
    assert not watched.is_stale()


def test_line_ends_count_only_where_the_reader_sees_them(project, watched):
    names = ("text.txt", "raw.txt", "cells.csv", "quoted.csv")
    for name in names:
        project.write(name, '"a\nb"\n' if name == "quoted.csv" else "a\nb\n")
    watched.run(
        "open('text.txt'), open('raw.txt', 'rb'), open('cells.csv', newline=''), open('quoted.csv', 'rb')"
    )
    stale = []
    for path in (project.path / name for name in names):
        before = path.read_bytes()
        path.write_bytes(before.replace(b"\n", b"\r\n"))
        stale.append(watched.is_stale())
        path.write_bytes(before)
    assert stale == [False, True, False, True]


def test_a_new_key_in_a_file_changes_nothing(project, watched):
    project.write(".env", "OPENAI_API_KEY=sk-first-0123456789\nBONUS=1\n")
    project.write("judge.key", "first0123456789abcdef\n")
    project.write("answer_key.txt", "1 2 3\n")
    watched.run("open('.env'), open('judge.key'), open('answer_key.txt')")
    project.write(".env", "OPENAI_API_KEY=sk-second-0123456789\nBONUS=1\n")
    project.write("judge.key", "second0123456789abcdef\n")
    assert not watched.is_stale() and "answer_key.txt" in watched.inputs("text")
    project.write(".env", "BONUS=2\n")
    assert watched.is_stale()


def test_a_large_file_that_keeps_its_size_and_time(project, watched, monkeypatch):
    monkeypatch.setattr(contents, "_CLOCK_TICK_SECONDS", 0)
    path = project.path / "large.bin"
    path.write_bytes(bytes(contents.LARGE_BYTES))
    watched.run("open('large.bin', 'rb')")
    assert not watched.is_stale()
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert watched.is_stale()


def test_a_job_runs_the_code_that_was_planned_in_its_own_place(project, watched):
    modules = ("late.py", "gone.py", "pkg/__init__.py", "lib/wave.py", "script.py", "by_runpy.py")
    for name in modules:
        project.write(name, "import os\nprint('planned', os.path.relpath(__file__), sep=':', flush=True)\n")
    project.write("run.sh", f"'{sys.executable}' script.py\n")
    watched.plan("""
        import importlib, runpy, subprocess, sys

        sys.path.insert(0, "lib")
        for name in ("late", "gone", "pkg", "wave"):
            importlib.import_module(name)
        subprocess.run(["sh", "run.sh"], check=True)
        runpy.run_path("by_runpy.py")
    """)
    for name in ("mine.py", *modules):
        project.write(name, "half an edit (")
    (project.path / "gone.py").unlink()
    assert watched.execute() == [f"planned:{name}" for name in modules]
    assert watched.inputs("code", "main", "text", "bytes") == {"mine.py", "run.sh", *modules}


def test_a_sandbox_that_takes_functions_away_still_works(project, watched):
    project.write("data.txt", "1")
    printed = watched.run("""
        import os

        if not os.fork():
            os.getcwd = os.makedirs = os.replace = None
            print(open("data.txt").read(), os.environ.get("X"), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed == ["1", "None"]


def test_what_an_unwatched_result_is_taken_to_have_used(project, watched, monkeypatch):
    for name in ("words.txt", "calls.log", "unnamed.txt"):
        project.write(name, "a")
    monkeypatch.setenv("JUDGE_API_KEY", "0123456789")
    watched.run("""
        import os

        def reward(completions):
            return open("words.txt"), open("calls.log", "a"), os.getenv("BONUS"), os.getenv("JUDGE_API_KEY")
    """)
    present = Present(watched.store, project.path, LauncherConfig())
    watched.entries = presumed_journal(watched.entries, {"mine.py"}, present)
    assert {name for _, name, _ in watched.entries} == {"words.txt", "BONUS"} and not watched.is_stale()
    monkeypatch.setenv("BONUS", "1")
    assert watched.is_stale()


OTHER_READERS = {
    "a new plugin": (
        "import pkgutil, plugins\nlist(pkgutil.iter_modules(plugins.__path__))",
        {"plugins/__init__.py": "", "plugins/a.py": ""},
        {"plugins/b.py": ""},
    ),
    "a new file in a folder that is copied": (
        "import shutil, tempfile\nshutil.copytree('cases', tempfile.mkdtemp(dir='.') + '/c')",
        {"cases/a.txt": ""},
        {"cases/b.txt": ""},
    ),
    "linecache": ("import linecache\nlinecache.getline('a.txt', 1)", {"a.txt": "1"}, {"a.txt": "2"}),
    "a file whose time is asked for": (
        "import os\nos.path.getmtime('a.txt')",
        {"a.txt": "1"},
        {"a.txt": "2"},
    ),
    "a file's size": ("import pathlib\npathlib.Path('a.txt').stat()", {"a.txt": "1"}, {"a.txt": "22"}),
    "a hidden folder that a library reads": (
        "from omegaconf import OmegaConf\nOmegaConf.load('.hydra/config.yaml')",
        {".hydra/config.yaml": "a: 1"},
        {".hydra/config.yaml": "a: 2"},
    ),
    "a library that finds .env above the project": (
        "import numpy\nnumpy.loadtxt('../.env', dtype=str)",
        {"../.env": "BONUS=1"},
        {"../.env": "BONUS=2"},
    ),
    "a setting that is named like a key": (
        "open('.env')",
        {".env": "METRIC_KEY=accuracy"},
        {".env": "METRIC_KEY=exact_match"},
    ),
    "a file that is named like a key": (
        "open('answer_key.txt')",
        {"answer_key.txt": "ABCDABCDABCDABCDAB"},
        {"answer_key.txt": "BBCDABCDABCDABCDAB"},
    ),
    "a function of a module that no code imports": (
        "import hydra._internal.utils\nhydra._internal.utils._locate(open('name.txt').read())()",
        {"name.txt": "graders.exact", "graders.py": "def exact():\n    return 1"},
        {"graders.py": "def exact():\n    return 2"},
    ),
}


@pytest.mark.parametrize(("source", "files", "edits"), OTHER_READERS.values(), ids=list(OTHER_READERS))
def test_other_ways_to_read(project, watched, source, files, edits):
    for name, text in files.items():
        project.write(name, text)
    watched.run(source)
    assert not watched.changes()
    for name, text in edits.items():
        project.write(name, text)
    (change,) = watched.changes()
    assert name.removeprefix("../") in change


def test_a_folder_of_tests_that_pytest_has_compiled(project, watched, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.write("cases/test_a.py", "def test_a():\n    assert 1\n")
    subprocess.run([sys.executable, "-m", "pytest", "cases"], cwd=project.path, check=True)
    watched.run(
        "import subprocess, sys\nsubprocess.run([sys.executable, '-m', 'pytest', 'cases'], check=True)"
    )
    project.write("cases/test_a.py", "def test_a():\n    assert 1  # a comment\n")
    assert not watched.changes()
    project.write("cases/test_a.py", "def test_a():\n    assert 0\n")
    assert watched.changes() == ["cases/test_a.py changed"]


@pytest.mark.parametrize(
    "name", ["TEMP", "LANGUAGE", "PMI_WEIGHT", "TERM_BONUS", "USE_PROXY", "PYTHON_GRADER"]
)
def test_a_variable_that_is_named_like_one_of_the_machine(watched, monkeypatch, name):
    watched.run(f"import os\nos.getenv({name!r})")
    monkeypatch.setenv(name, "2")
    assert watched.changes() == [f"the variable {name} changed"]


BUILDS_AN_INDEX = """
import os
if not os.path.exists("index.txt"):
    words = open("words.txt").read()
    with open("index.txt", "w") as index:
        index.write(words.upper())
open("index.txt").read()
"""


@pytest.mark.parametrize("built_outside", [False, True])
def test_a_file_that_another_job_builds_anew_counts(project, watched, built_outside):
    def job(source=BUILDS_AN_INDEX):
        shutil.rmtree(watched.store.path / "journal", ignore_errors=True)
        watched.run(source)
        return watched.entries

    def changes_after(source):
        job(source)
        project.write("mine.py", BUILDS_AN_INDEX)
        watched.entries = of_reader
        return watched.changes()

    project.write("words.txt", "a")
    project.write("index.txt", "A") if built_outside else job()
    of_reader = job()
    assert changes_after(BUILDS_AN_INDEX + "open('index.txt', 'a').write('more')") == []
    for words, changes in (("a", []), ("b", ["index.txt changed"])):
        project.write("words.txt", words)
        (project.path / "index.txt").unlink()
        assert changes_after(BUILDS_AN_INDEX) == changes


def test_what_the_standard_library_and_tools_look_at_for_themselves(project, watched):
    for name in ("there.txt", ".cache/table.txt"):
        project.write(name, "1")
    watched.run("""
        import argparse, numpy, os, pathlib, traceback

        argparse.ArgumentParser(), traceback.format_stack()
        os.path.isfile("there.txt"), pathlib.Path("there.txt").resolve().exists()
        numpy.loadtxt(".cache/table.txt")
    """)
    assert not watched.inputs("bytes", "text", "variable")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("subprocess.run(['cat', 'grader.js'])", "grader.js"),
        ("watcher.note_command([sys.executable, 'train.py', '--cfg=c.json'])", "c.json"),
    ],
)
def test_an_edit_while_a_command_runs_is_not_taken_for_its_output(project, watched, call, name):
    project.write(name, "1")
    edit = f"subprocess.run(['sh'], input=b'echo 22 > {name}')"  # unseen, like the user's editor
    watched.run(f"import subprocess, sys\nfrom ablate.dependencies import watcher\n{call}\n{edit}")
    assert watched.changes() == [f"{name} changed"]
