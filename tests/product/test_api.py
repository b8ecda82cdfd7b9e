"""`ablate.plan` and `ablate.run`, called as a user's script calls them."""

import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import ablate
from ablate.launch import session
from ablate.launch.backends.local import Local
from ablate.planning.planner import save
from ablate.store.launches import Launch
from tests.project import CHECKOUT, REWARDS, TOY

STUDY = [*TOY, "reward.weights.brevity=1,2", "launcher.slots=1"]

# It has no `if __name__ == "__main__"`, as a notebook or a quick script has none.
SCRIPT = f"""
import json, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import ablate

def surroundings():
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), os.getcwd(), list(sys.argv), list(sys.path), handlers

before = surroundings()
plan = ablate.plan({STUDY})
wrote_a_study = plan.path.exists()
results = ThreadPoolExecutor().submit(ablate.run, plan).result()
print(json.dumps(dict(
    planned=[[run.arm, run.seed, run.done] for run in plan.runs],
    wrote_a_study=wrote_a_study,
    done=[run.done for run in ablate.plan({STUDY}).runs],
    as_loaded=results.scores.equals(ablate.load(plan.path).scores),
    arms=sorted(set(results.scores.query("step == 4")["arm"])),
    imported_torch="torch" in sys.modules,
    changed={{name: os.environ.get(name) for name, _ in before[0].items() ^ os.environ.items()}},
    same_otherwise=before[1:] == surroundings()[1:],
)))
"""


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("ABLATE_TEST_PROJECT", str(project.path))
    return project


def test_a_script_runs_a_study_in_a_thread_and_the_command_finds_it_done(project):
    project.write("study.py", SCRIPT)
    # Jobs must not inherit a rendezvous, and the caller must keep it.
    env = os.environ | project.env | {"PYTHONPATH": str(CHECKOUT), "MASTER_PORT": "1234", "RANK": "3"}
    del env["TOKENIZERS_PARALLELISM"]
    ended = subprocess.run(
        [sys.executable, "study.py"], cwd=project.path, env=env, capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.startswith("1 seed allows no interval") and ended.stderr.count("\n") == 1
    arms = ["reward.weights.brevity=1", "reward.weights.brevity=2"]
    assert json.loads(ended.stdout) == {
        "planned": [[arm, 42, False] for arm in arms],
        "wrote_a_study": False,
        "done": [True, True],
        "as_loaded": True,
        "arms": arms,
        "imported_torch": False,
        "changed": {},
        "same_otherwise": True,
    }
    launches = sorted(project.root.glob(".store/launches/*"))
    assert "2 of 2 runs done" in project.run("-m", *STUDY).stdout
    assert sorted(project.root.glob(".store/launches/*")) == launches


@pytest.mark.slow
def test_a_failed_run_raises_with_the_results_of_the_others(here):
    here.add_rewards(
        """
        def broken(completions, trainer_state, fail=False, **kwargs):
            if fail and trainer_state.global_step == 1:
                raise RuntimeError("no verdict")
            return [0.0] * len(completions)
        """
    )
    with pytest.raises(ablate.RunsFailed, match="no verdict") as caught:
        ablate.run([*TOY, "+task.components.broken.args.fail=false,true", "eval.metric=correct"])
    assert len(caught.value.causes) == 1
    assert caught.value.results.scores.query("step == 4")["arm"].nunique() == 1


@pytest.mark.slow
def test_failed_jobs_with_the_same_label_are_all_named(here):
    here.add_rewards("def broken(completions, **kwargs):\n    raise RuntimeError('no verdict')\n")
    sweep = ["warm_start.steps=1,2", "reward.weights.broken=1", "eval.metric=broken"]
    with pytest.raises(ablate.RunsFailed) as caught:
        ablate.run([*TOY, *sweep])
    for job in ("start policy evaluation", "start policy evaluation (2)"):
        assert "no verdict" in caught.value.causes[job]


def test_a_plan_that_an_edit_has_outdated_is_not_run(here):
    plan = ablate.plan(STUDY)
    here.write("rewards.py", REWARDS.replace("/ 10", "/ 20"))
    with pytest.raises(ablate.UserError, match="outdated"):
        ablate.run(plan)
    assert not plan.path.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=1,2", "expected a list of arguments"),
        ([1], "expected a list of arguments"),
        (None, "expected a list of arguments"),
        (
            iter(["train.max_step=1"]),
            "expected a list of arguments",
        ),  # once read, it asks for the default study
        (["--dry-run"], "--dry_run is for the command line"),
        (["--help"], "--help is for the command line"),
        (["--no_such_flag"], "unrecognized arguments"),
        (["train.max_step=1"], "train.max_steps"),
        (["launcher.kind=cloud"], "launcher.kind"),
    ],
)
def test_a_mistake_raises_a_user_error_and_never_exits(here, capsys, overrides, message):
    with pytest.raises(ablate.UserError, match=message):
        ablate.run(overrides)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("call", [ablate.plan, ablate.run])
def test_an_error_shows_no_key(here, monkeypatch, call):
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-4f9a1c77")
    with pytest.raises(ablate.UserError, match="cannot read the override") as caught:
        call(["made-up-4f9a1c77"])
    assert "4f9a1c77" not in str(caught.value)


def test_failed_runs_can_be_raised_through_a_process_pool(here):
    results = ablate.load(save(here.planned(*STUDY)).path)
    error = pickle.loads(pickle.dumps(ablate.RunsFailed(results, {"uniform/seed1": "no verdict"})))
    assert error.results.summary == results.summary
    assert str(error).endswith("\nuniform/seed1: no verdict")


def test_a_launch_that_was_refused_does_not_count_as_at_work(here, monkeypatch):
    def refuse(self, launch):
        raise ablate.UserError("the queue is closed")

    monkeypatch.setattr(Local, "submit", refuse)
    with pytest.raises(ablate.UserError, match="the queue is closed"):
        ablate.run(STUDY)
    assert [launch.driver_alive() for launch in Launch.all(here.study().store)] == [False]


def test_threads_write_their_reports_in_turn(monkeypatch):
    """Two that drew at once would leave the plots' style in the caller's matplotlib."""
    events = []

    def publish(study):
        events.append("begins")
        time.sleep(0.05)
        events.append("ends")
        return Mock()

    monkeypatch.setattr(session, "publish", publish)
    monkeypatch.setattr(session.tracking, "send_results", Mock())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(session.wrap_up, [Mock(plan=Mock(runs=[], is_adaptive=False))] * 2))
    assert events == ["begins", "ends"] * 2
