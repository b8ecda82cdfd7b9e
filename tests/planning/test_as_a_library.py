"""Planning in a caller's own process: in threads, away from the project, and beside the caller's Hydra."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from ablate import trainers
from ablate.planning.amend import plan_fork
from ablate.spec.errors import UserError
from tests.project import TOY, Project

TRAINER = """
    from ablate.spec.errors import UserError
    from ablate.trainers.base import Capabilities

    class Idle:
        can = Capabilities()

        def validate(self, config):
            if config.train.learning_rate > 0.5:
                raise UserError("too fast")

    TRAINER = Idle()
"""


@pytest.fixture
def own_resolvers(monkeypatch):
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))


def process_state():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    hydra = dict(BaseContainer._resolvers), GlobalHydra.instance().is_initialized()
    return dict(os.environ), Path.cwd(), list(sys.argv), list(sys.path), handlers, hydra


def test_threads_plan_their_own_projects_and_leave_the_process_alone(tmp_path):
    projects = [Project(tmp_path / name) for name in ("first", "second")]
    before = process_state()

    def data_of(project):
        plan = project.plan(*TOY, "task.data=${hydra:runtime.cwd}/train.jsonl", "seed=1,2").plan
        return plan.config_of(plan.runs[0]).task.data

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(data_of, projects * 4))
    assert found == [str(project.path / "train.jsonl") for project in projects * 4]
    assert data_of(projects[0]) == found[0]  # only the main thread could set a signal handler
    assert process_state() == before


def test_the_callers_hydra_works_during_and_after_planning(project, tmp_path, own_resolvers):
    (tmp_path / "own.yaml").write_text("time: ${now:%Y}")
    seen = []

    def in_another_thread():
        thread = threading.Thread(target=lambda: seen.append(compose("own").time))
        thread.start()
        thread.join()
        return "study"

    with initialize_config_dir(str(tmp_path), version_base=None):
        OmegaConf.register_new_resolver("now", lambda _: "the caller's", replace=True)
        OmegaConf.register_new_resolver("meanwhile", in_another_thread)
        plan = project.plan(*TOY[:2], "name=${meanwhile:}-${now:x}").plan
        seen.append(compose("own").time)
    assert plan.name == "study-x"
    assert len(seen) > 1 and set(seen) == {"the caller's"}


def test_a_variable_is_sealed_after_the_caller_has_reset_omegaconf(project, monkeypatch, own_resolvers):
    monkeypatch.setenv("GREETING", "good morning")
    OmegaConf.clear_resolvers()
    plan = project.plan(*TOY, "+greeting=${oc.env:GREETING}").plan
    assert "good morning" not in plan.model_dump_json()


def test_files_are_found_from_the_project_and_not_the_working_directory(project):
    (project.path / "train.jsonl").rename(project.path / "a,b.jsonl")
    project.write("sweeps/own.yaml", "overrides: ['task.data=a,b.jsonl']")
    project.write("weights.json", '{"brevity": 0.25}')
    plan = project.plan(*TOY, "sweep=own", reward_config=Path("weights.json")).plan
    (config,) = map(plan.config_of, plan.runs)
    assert (Path(config.task.data).name, config.reward.weights["brevity"]) == ("a,b.jsonl", 0.25)


def test_a_new_trainer_needs_no_edit_in_planning(project, monkeypatch, preflight_in_process):
    folder = project.write("trainers/idle.py", TRAINER).parent
    monkeypatch.setattr(trainers, "__path__", [*trainers.__path__, str(folder)])

    def run_id(*overrides):
        return project.plan(*TOY, *overrides).plan.runs[0].id

    assert run_id() == run_id("train.trainer=trl") == run_id("+own=1") != run_id("train.trainer=idle")
    assert run_id("train.trainer=idle") != run_id("train.trainer=idle", "+own=1")  # it may read any variable
    with pytest.raises(UserError, match="too fast"):
        run_id("train.trainer=idle", "train.learning_rate=1")
    with pytest.raises(UserError, match="no such trainer"):
        run_id("train.trainer=absent")


def test_a_fork_keeps_its_parents_trainer(project):
    study = project.plan(*TOY)
    with pytest.raises(UserError, match=r"must keep its parent's train\.trainer"):
        plan_fork(study, study.plan.runs, 2, ["train.trainer=idle"], name=None, dry_run=True)
