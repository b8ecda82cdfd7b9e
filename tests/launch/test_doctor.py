"""`ablate doctor`, on machines that are well and on some that are not. No test asks the real hub."""

import errno
import os
import socket

import pytest

from ablate.cli.main import main
from ablate.doctor import node, verdicts
from tests.launch import nvidia
from tests.launch.cluster import start_cluster  # noqa: F401
from tests.project import Project

CHECKS = "versions launcher driver torch bf16 files hub ranks vLLM training resume evaluation"
STUDY_WORKS = {"launcher": "ok", "files": "ok", "training": "ok", "resume": "ok", "evaluation": "ok"}


@pytest.fixture
def project(tmp_path):
    empty = Project(tmp_path / "my project, λ=1", toy=False)
    empty.path.mkdir()
    empty.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    yield empty
    empty.kill_leftovers()


def report(output):
    """The status and the text of each check."""
    rows = [line.split(maxsplit=2) for line in output.splitlines() if not line.startswith("The logs")]
    assert [name for _, name, _ in rows] == CHECKS.split()
    return {name: status for status, name, _ in rows}, {name: text for _, name, text in rows}


def failed(statuses):
    return [name for name, status in statuses.items() if status == "FAIL"]


@pytest.mark.slow
def test_two_processes_that_are_well_leave_nothing_behind(project):
    statuses, texts = report(project.run("doctor", "launcher.processes=2", "root=new/root").stdout)
    assert STUDY_WORKS.items() <= statuses.items()
    assert texts["ranks"].startswith("gloo sums over 2 processes")
    assert "trl " in texts["versions"] and texts["vLLM"] == "not used: there is no GPU"
    assert not list(project.path.iterdir()) and not project.processes()
    assert list(project.path.parent.iterdir()) == [project.path]


@pytest.mark.slow
def test_an_unusable_gpu_hides_no_other_line(project, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "99", "PATH": nvidia.install(tmp_path, nvidia.H100)}
    output = project.run("doctor", status=1, env=env).stdout
    statuses, texts = report(output)
    assert failed(statuses) == ["torch"] and STUDY_WORKS.items() <= statuses.items()
    assert texts["torch"].startswith("torch cannot use the GPU")
    assert texts["driver"] == f"580.65.06, with 1 × {nvidia.H100.name} (80 GB)"
    (kept,) = project.root.iterdir()
    assert kept.name in output.splitlines()[-1] and list(kept.glob("**/training.log"))


@pytest.mark.slow
@pytest.mark.soak
def test_ranks_that_cannot_meet_hide_no_other_line(project):
    done = project.run("doctor", "launcher.processes=2", status=1, env={"GLOO_SOCKET_IFNAME": "absent0"})
    statuses, texts = report(done.stdout)
    assert failed(statuses) == ["ranks"] and STUDY_WORKS.items() <= statuses.items()
    assert "absent0" in texts["ranks"] and texts["ranks"].endswith("GLOO_SOCKET_IFNAME")


@pytest.mark.slow
def test_a_slurm_node_with_a_cache_of_its_own(project, start_cluster, tmp_path):  # noqa: F811
    cluster = start_cluster()
    profile = f"""
        extends: slurm
        gpus_per_run: 0
        setup: [export HF_HOME={tmp_path}/elsewhere]
        services: {{judge: {{command: "absent {{port}}"}}}}
    """
    project.write("launchers/site.yaml", profile)
    statuses, texts = report(project.run("doctor", "launcher=site", status=1).stdout)
    assert failed(statuses) == ["hub"] and STUDY_WORKS.items() <= statuses.items()
    assert texts["hub"].startswith(f"on localhost: the cache {tmp_path}/elsewhere/hub is not the one")
    assert not cluster.jobs()


@pytest.mark.slow
def test_slurm_jobs_that_never_start(project, start_cluster):  # noqa: F811
    start_cluster()
    statuses, texts = report(
        project.run("doctor", "launcher=slurm", "launcher.setup=['exit 1']", status=1).stdout
    )
    assert failed(statuses) == ["launcher"] and "no job started on a node" in texts["launcher"]
    assert (statuses["torch"], statuses["training"]) == ("skip", "skip")


def test_a_file_system_without_links(project, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(node, "LITTLE_SPACE", 0)
    status, text = node.files(project.path, nodes=1)
    assert status == "warn" and "no hard links" in text
    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(node.hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(project.path)
    assert main(["doctor", "train.device=cpu"]) == 1
    statuses, texts = report(capsys.readouterr().out)
    assert failed(statuses) == ["files"] and statuses["torch"] == "ok"
    assert texts["files"].startswith("a symbolic link fails in") and not list(project.path.iterdir())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("launcher=nowhere", "no such option"),
        ("seed=1,2", "does not accept seed"),
        ("train.devise=cpu", "device"),
    ],
)
def test_bad_input_is_one_line(project, monkeypatch, capsys, word, message):
    monkeypatch.chdir(project.path)
    assert main(["doctor", word]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(project.path.iterdir())


def test_a_broken_driver_and_a_hub_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", nvidia.with_script(tmp_path, "echo Driver/library version mismatch; exit 18"))
    cache = node.hub.HF_HUB_CACHE
    expected = node.Expected(
        on_gpu=False, wants_gpu=True, processes=1, nodes=2, cache=cache, cache_marker=None
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(node.hub, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(node.hub, "ENDPOINT", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        lines = {line.name: line for line in node.survey(expected, tmp_path)}
    assert lines["driver"].status == "FAIL" and "Driver/library version mismatch" in lines["driver"].text
    assert lines["hub"].status == "ok" and "and 127.0.0.1 does not answer" in lines["hub"].text


@pytest.mark.parametrize(
    ("differences", "status"),
    [([0.01, None, 0.02], "ok"), ([0.01, 0.02, 0.4], "FAIL"), ([1.2, 1.1], "FAIL"), ([None, 0.01], "skip")],
)
def test_a_sampler_that_drifts_from_the_trainer_fails(differences, status):
    assert verdicts.weight_sync([{verdicts.LOGP_DIFFERENCE: value} for value in differences])[0] == status
