import json
import os
import re
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from ablate.launch.backends.local import slot_devices
from ablate.launch.backends.slurm.scripts import script
from ablate.launch.backends.slurm.site import Site
from ablate.launch.services import running, take_gpus
from ablate.spec.errors import ServiceError, UserError
from ablate.spec.launcher import LauncherConfig, ServiceConfig
from ablate.store.jobs import JobFolder
from ablate.trainers.base import Killed
from tests.launch.cluster import start_cluster  # noqa: F401
from tests.project import TOY, wait_until

# Answers with its process id and its GPUs. It has a child, as a model server has workers.
JUDGE = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()
        about = {"pids": [os.getpid(), worker.pid], "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
        self.wfile.write(json.dumps(about).encode())

server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
worker = subprocess.Popen(["sleep", "600"])
server.serve_forever()
"""
ASKS_THE_JUDGE = """
import json, os, httpx

def judged(completions, **kwargs):
    judge = httpx.get(os.environ["ABLATE_JUDGE_URL"] + "/health", trust_env=False).json()
    with open("judged.jsonl", "a") as log:
        print(json.dumps(judge | {"own": os.environ["CUDA_VISIBLE_DEVICES"]}), file=log)
    return [1.0] * len(completions)
"""
DECLARED = "launcher.services.judge.command='{python} judge.py {port}'"
SERVICES = {
    "retriever": {"command": "a {port}", "gpus": 1},
    "judge": {"command": "b {port}", "gpus": 2, "stages": ["train"]},
    "model": {"command": "c {model} {port}", "gpus": 1},
}


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start(project, monkeypatch):
    project.write("judge.py", JUDGE)
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("ABLATE_TEST_PROJECT", str(project.path))

    def start_judge(command="{python} judge.py {port}", **options):
        services = {"judge": ServiceConfig(command=command, **options)}
        return running(services, {"judge": "6"}, JobFolder(project.path, "job.log"))

    return start_judge


def ask():
    return httpx.get(os.environ["ABLATE_JUDGE_URL"] + "/health", trust_env=False).json()


def test_a_service_is_healthy_inside_and_gone_after(start):
    with start():
        about = ask()
    assert about["gpus"] == "6" and "ABLATE_JUDGE_URL" not in os.environ
    wait_until(lambda: not any(map(alive, about["pids"])), 10)


def test_a_service_that_dies_is_named_as_the_cause_of_another_attempt(start):
    with pytest.raises(Killed, match=r"judge ended while the job ran.*service-judge\.log"), start():
        os.kill(pid := ask()["pids"][0], signal.SIGKILL)
        wait_until(lambda: not alive(pid))
        ask()


def test_a_port_that_was_taken_meanwhile_is_replaced(start, project):
    clash = "import os\nif not os.path.exists('x'): os.mkdir('x'); exit('Address already in use')\n"
    project.write("judge.py", clash + JUDGE)
    with start():
        assert ask()["gpus"] == "6"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "{python} -c 'exit(\"no weights\")' {port}"}, "ended before it was healthy: no weights"),
        ({"health": "/ready", "startup_seconds": 0.5}, "did not answer on /ready in 0.5 s"),
        ({"command": "no-such-server {port}"}, "cannot run no-such-server"),
    ],
)
def test_a_service_that_does_not_start(start, options, message):
    with pytest.raises((ServiceError, UserError), match=message), start(**options):
        pass


def test_services_gpus_are_counted_and_kept_apart(monkeypatch):
    launcher = LauncherConfig(services=SERVICES)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8")
    assert slot_devices(launcher, 1) == ["0,1,2,3", "4,5,6,7"]
    stages = ("warm_start", "train", "evaluate", "collect")
    scripts = [script(launcher, Site(), "s", stage, [], ["true"], Path("logs"), 1) for stage in stages]
    assert [re.findall(r"--gpus-per-node=(\d+)", text) for text in scripts] == [["1"], ["4"], ["2"], []]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert take_gpus(launcher.services_of("train")) == {"retriever": "7", "judge": "5,6"}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4"
    with pytest.raises(UserError, match="a job and its services need 4 GPUs, but 1 are visible"):
        slot_devices(launcher, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher.services.judge.command=serve"], r"write \{port\}"),
        ([DECLARED, "launcher.services.judge.gpu=1"], "did you mean gpus"),
        (["eval.server.url=http://127.0.0.1:1"], "each checkpoint needs its own server"),
        (["launcher.services.m.command='serve {model} {port}'"], "set eval.server.url=service:m"),
    ],
)
def test_mistakes_are_named_while_planning(project, preflight_in_process, overrides, message):
    with pytest.raises(UserError, match=message):
        project.plan(*TOY, *overrides)


def run_with_judge(project, *overrides, **options):
    """What each job saw of its judge."""
    project.write("judge.py", JUDGE)
    project.add_rewards(ASKS_THE_JUDGE)
    project.run(*TOY, DECLARED, "launcher.services.judge.gpus=1", "train.device=cpu", *overrides, **options)
    seen = [json.loads(line) for line in (project.path / "judged.jsonl").read_text().splitlines()]
    assert len({tuple(entry["pids"]) for entry in seen}) == 3  # training, and two evaluations
    wait_until(lambda: not any(alive(pid) for entry in seen for pid in entry["pids"]), 10)
    return {(entry["own"], entry["gpus"]) for entry in seen}


@pytest.mark.slow
def test_each_local_job_has_its_own_judge(project):
    seen = run_with_judge(project, "launcher.slots=1", env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert seen == {("", "4")}  # a job on the CPU keeps no GPU for itself


@pytest.mark.slow
def test_each_slurm_job_has_its_own_judge(project, start_cluster):  # noqa: F811
    start_cluster()
    assert run_with_judge(project, "launcher=slurm") == {("0", "1")}
