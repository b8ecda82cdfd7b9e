"""With the real W&B client: offline, and online against an address at which nothing answers."""

import json
import socket
import struct

import pytest

from tests.launch import faults
from tests.project import TOY

pytestmark = pytest.mark.slow

TRACKED = (*TOY, "tracking=wandb", "launcher.slots=1")
BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7


def records(path):
    """A `.wandb` file is protobuf records in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pending = path.read_bytes(), FILE_HEADER, b""
    while offset + CHUNK_HEADER <= len(data):
        if (left := BLOCK - offset % BLOCK) < CHUNK_HEADER:
            offset += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pending += data[offset + CHUNK_HEADER : (offset := offset + CHUNK_HEADER + length)]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def offline_runs(project):
    found = {}
    for path in project.root.glob("study/wandb/offline-run-*/*.wandb"):
        content = list(records(path))
        run = next(record.run for record in content if record.HasField("run"))
        rows = [record.history.item for record in content if record.HasField("history")]
        history = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row}
            for row in rows
        ]
        assert run.display_name not in found
        found[run.display_name] = (run, history)
    return found


def test_one_run_each_with_every_step_once(project):
    sweep = ("-m", *TRACKED, "seed=1,2,3", "train.max_steps=8", "train.save_steps=4", "eval.every=4")
    env = {"WANDB_MODE": "offline", "WANDB_RUN_ID": "inherited"}
    faults.arm(project, "raise", step=7)
    project.run(*sweep, env=env, status=1)
    stopped, history = offline_runs(project)["uniform/seed1"]
    assert [row["step"] for row in history] == [1, 2, 3, 4]

    assert "wandb sync" in project.run(*sweep, env=env).stdout
    runs = offline_runs(project)
    assert len({run.run_id for run, _ in runs.values()}) == 3
    assert runs["uniform/seed1"][0].run_id == stopped.run_id
    for label, (run, history) in runs.items():
        assert run.run_group == "uniform"
        logged = [(row["step"], row["reward_mean"]) for row in history if "step" in row]
        assert logged == [(r["step"], r["reward_mean"]) for r in project.folders()[label].read_metrics()]
        assert [row["eval/step"] for row in history if "eval/test/correct" in row] == [0, 4, 8]
        assert any(key.startswith("ablation_table") for key in history[-1])


def test_an_outage_fails_nothing(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": "k" * 40}
        output = project.run(*TRACKED, env=env | {"WANDB_INIT_TIMEOUT": "2"}).stdout
    assert "W&B did not get all results" in output
    assert project.summary()["arms"][0]["n"] == 1
    assert not project.processes()
