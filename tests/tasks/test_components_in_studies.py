"""What the user's components mean for a plan and its jobs."""

import pytest

from ablate.launch import outcome
from ablate.launch.outcome import Outcome
from ablate.spec.errors import UserError
from ablate.store.jobs import JobFolder
from ablate.tasks.components.suspects import Suspects
from tests.jobs import execute
from tests.project import TOY
from tests.tiny_models import save_model

TESTED = "def tested(completions, tests, **kwargs): raise RuntimeError"


def weighted(study):
    return list(study.plan.config_of(study.plan.runs[0]).reward.weights)


def codes(study):
    return [notice.code for notice in study.plan.warnings]


@pytest.mark.usefixtures("preflight_in_process")
class TestPlanning:
    def test_an_import_counts_once_a_weight_names_it(self, project):
        project.add_rewards("from tests.tasks.test_components import imported_reward")
        without, named = project.plan(*TOY), project.plan(*TOY, "reward.weights.imported_reward=2")
        assert (weighted(without), codes(without)) == (["correct", "brevity"], ["rewards_left_out"])
        assert (weighted(named), codes(named)) == (["correct", "brevity", "imported_reward"], [])

    def test_only_a_component_that_is_used_needs_its_columns(self, project):
        project.add_rewards(TESTED)
        for words in ([], ["reward.weights.tested=0", "eval.metric=tested"]):
            with pytest.raises(UserError, match=r"column tests.*task\.components\.tested\.enabled=false"):
                project.plan(*TOY, *words)
        assert "unmeasured_component" in codes(project.plan(*TOY, "reward.weights.tested=0"))
        off = project.plan(*TOY, "reward.weights.tested=1", "task.components.tested.enabled=false")
        assert (weighted(off), codes(off)) == (["correct", "brevity"], [])

    def test_a_listed_component_that_is_off_is_as_good_as_absent(self, project):
        off = project.plan(*TOY, "task.components.judge={model:absent/judge,enabled:false}").plan.runs[0]
        plain = project.plan(*TOY).plan.runs[0]
        assert (off.id, off.cells) == (plain.id, plain.cells)

    def test_a_task_without_demonstrations_gets_no_warm_start(self, project):
        project.write("bare.py", "from ablate.tasks import Task\nclass Bare(Task): pass")
        project.write("conf/task/bare.yaml", "{_target_: 'bare.py:Bare', data: a.jsonl, eval_data: b.jsonl}")
        for name in "ab":
            project.write_rows(f"{name}.jsonl", [{"prompt": f"{name}?", "answer": 1}])
        study = project.plan("task=bare", "model=toy", "task.rewards=rewards.py")
        execute(study, ["warm_start"])
        start = study.store.start(study.plan.runs[0].start)
        assert (start.done, start.read_metrics(), codes(study)) == (True, [], ["no_warm_start"])


MISBEHAVING = """
import multiprocessing, os, sys, time
from concurrent.futures import ProcessPoolExecutor

def _size(text): return len(text)

def odd(completions, how, **kwargs):
    if how == "exit":
        sys.exit(0)
    if how == "crash":
        os._exit(0)
    if how == "memory":
        raise MemoryError
    with multiprocessing.Pool(1) as pool:  # by the platform's default, which is to fork
        sizes = pool.map(_size, completions)
    sleeper = multiprocessing.Process(target=lambda: time.sleep(3600))
    sleeper.start()
    sleeper.terminate()
    sleeper.join()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(_size, completions)) == sizes
    return sizes
"""


@pytest.mark.slow
def test_a_reward_may_start_processes_and_fails_only_its_own_run(project):
    project.add_rewards(MISBEHAVING)
    words = ("task=toy", f"model={save_model(project.path / 'model')}", "name=study", "train.max_steps=1")
    sweep = "task.components.odd.args.how=exit,crash,memory,pools"
    output = project.run("-m", *words, sweep, "launcher.slots=1", "launcher.retries=1", status=1).stdout
    for cause in ("it called sys.exit(0)", "the component odd was running", "MemoryError (rewards.py:"):
        assert cause in " ".join(output.split())
    assert "rows at a time" not in output
    study = project.study()
    assert [study.run_folder(run).done for run in study.plan.runs] == [False, False, False, True]
    healthy = study.plan.runs[-1]
    assert all(study.cell_folder(healthy, cell).summary() for cell in (*healthy.start_cells, *healthy.cells))


@pytest.mark.slow
def test_pools_work_in_a_spare_worker(project):
    project.add_rewards(MISBEHAVING)
    words = ("task=toy", f"model={save_model(project.path / 'model')}", "train.max_steps=1")
    project.run(*words, "task.components.odd.args.how=pools", "launcher.slots=1", "launcher.worker=spare")


def test_the_component_that_leaks_is_named_wherever_memory_runs_out(project, monkeypatch):
    suspects, kept = Suspects(), []
    monkeypatch.setattr(outcome, "SUSPECTS", suspects)
    monkeypatch.setattr("ablate.tasks.components.suspects.LEAK_SHARE", 0.01)
    folder, size = JobFolder(project.path, "log"), 40 << 20
    for call in range(3):
        with suspects.running("loads_once"):
            kept.append(b"x" * (1 if call else size * 2))
        if call == 1:
            assert Outcome.of(MemoryError(), folder).kind == "out_of_memory"
        with suspects.running("leaky"):
            kept.append(b"x" * (size * 2 if call == 2 else 1))
    ended = Outcome.of(MemoryError(), folder)
    assert (ended.kind, "the component leaky has kept" in ended.cause) == ("failed", True)
