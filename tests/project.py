"""A user's project on disk, and the real command run in it."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request
from ablate.store.study import Study

CHECKOUT = Path(__file__).resolve().parents[1]

REWARDS = """
def correct(completions, answer, **kwargs):
    return [float(text.strip() == str(truth)) for text, truth in zip(completions, answer)]


def brevity(completions, **kwargs):
    return [-len(text) / 10 for text in completions]
"""

# Sums of small numbers, with a policy that is warm-started in a second and stays unsure of its answers.
TOY_TASK = """
# @package _global_
task:
  _target_: ablate.tasks.prompts.Prompts
  data: train.jsonl
  eval_data: test.jsonl
  prompt_field: question
  rewards: rewards.py
  max_completion_length: 4
"""
TOY_MODEL = """
# @package _global_
model:
  scratch: {layers: 1, width: 16, heads: 2, vocabulary: 280, context: 128}
warm_start: {steps: 20, batch_size: 8, learning_rate: 2e-2}
train: {max_steps: 4, save_steps: 2, prompts_per_step: 2, learning_rate: 1e-3, threads: 1}
"""
TOY = ("task=toy", "model=toy", "name=study")


def wait_until(condition, seconds=240, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come true in {seconds} s"
        time.sleep(0.05)
    return result


class Project:
    def __init__(self, path, toy=True):
        self.path = path
        self.root = path / "artifacts"
        self.env = {"ABLATE_TEST_PROJECT": str(path)}  # marks every process that the test started
        if toy:
            self._write_toy()

    def _write_toy(self):
        self.write_rows(
            "train.jsonl", [{"question": f"{a}+{b}=", "answer": a + b} for a in (1, 2) for b in range(4)]
        )
        self.write_rows("test.jsonl", [{"question": f"{a}+3=", "answer": a + 3} for a in range(3, 10)])
        self.write("rewards.py", REWARDS)
        self.write("conf/task/toy.yaml", TOY_TASK)
        self.write("conf/model/toy.yaml", TOY_MODEL)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def write_rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def add_rewards(self, source):
        self.write("rewards.py", REWARDS + textwrap.dedent(source))

    def planned(self, *overrides, **flags):
        """Plan in this process, which starts nothing."""
        request = Request([str(word) for word in overrides], project=self.path, **{"multirun": True} | flags)
        return plan_study(request)

    def plan(self, *overrides, **flags):
        return self.planned(*overrides, **flags).study

    def start(self, *words, env=None, **options):
        paths = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        return subprocess.Popen(
            [sys.executable, "-m", "ablate", *map(str, words)],
            cwd=self.path,
            env=os.environ | {"PYTHONPATH": paths} | self.env | (env or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def run(self, *words, status=0, env=None):
        process = self.start(*words, env=env)
        out, err = process.communicate(timeout=840)
        assert process.returncode == status, f"exit {process.returncode}\n{out}\n{err}\n{self._log_tails()}"
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def study(self, name="study"):
        return Study.open((self.root / name).resolve())

    def summary(self, name="study"):
        return json.loads((self.root / name / "ablation_summary.json").read_text())

    def folders(self, name="study"):
        """Each run's folder in the store, by `arm/seedN`."""
        study = self.study(name)
        return {run.label: study.run_folder(run) for run in study.plan.runs}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("ABLATE_TEST_PROJECT") == str(self.path):
                    found.append(process)
        return found

    def kill_leftovers(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def logs(self):
        return [log.read_bytes().decode() for log in self._log_files()]

    def _log_files(self):
        return [*self.root.glob(".store/**/*.log"), *self.root.glob(".store/launches/**/*.out")]

    def _log_tails(self):
        logs = self._log_files()
        return "\n".join(f"--- {log}\n{log.read_text(errors='replace')[-1500:]}" for log in logs[:8])


def assert_plain(*texts):
    """No colours, no cursor movement, and no line that is written over."""
    for text in texts:
        assert not re.search(r"[\x00-\x08\x0b-\x1f]", text), repr(text)


def weights(folder):
    """The bytes of a run's final weights."""
    (file,) = folder.final.glob("*.safetensors")
    return file.read_bytes()


def metrics(folder):
    """Each step's record, timings aside."""
    return [{k: v for k, v in record.items() if k != "step_time"} for record in folder.read_metrics()]
