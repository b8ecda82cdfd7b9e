"""The real W&B client, online against a stand-in that has the rules of W&B's server."""

import json
import os
from collections import defaultdict

import pytest

from ablate.launch import wandb_mirror
from ablate.spec.config import TrackingConfig
from ablate.spec.ids import digest
from tests.report.studies import Builder
from tests.servers import scripted

LIMITS = {"jobType": 64, "groupName": 128, "displayName": 128, "name": 128}


class Server:
    def __init__(self):
        self.runs, self.rewards, self.deleted, self.forbidden = {}, defaultdict(list), set(), set()

    def answer(self, path, body, _):
        if path.endswith("/file_stream"):
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.rewards[path.split("/")[-2]] += [json.loads(line)["reward_mean"] for line in lines]
            return {}
        query, given = body["query"], body.get("variables")
        if "mutation UpsertBucket" in query:
            return self._upsert(given)
        if "query RunResumeStatus" in query and given["name"] in self.runs.keys() - self.deleted:
            return {"data": {"model": {"bucket": self._resumed(given["name"])}}}
        if "mutation CreateRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "x", "uploadHeaders": [], "files": []}}}
        return {"data": {}}

    def _upsert(self, run):
        if any(len((run[field] or "").encode()) > most for field, most in LIMITS.items()):
            return 400, {"errors": [{"message": "invalid parameters: limit exceeded"}]}
        if run["name"] in self.deleted:
            return 410, {"errors": [{"message": "it was previously created and deleted; try a new run id"}]}
        if run["displayName"] in self.forbidden:
            return 400, {"errors": [{"message": "not this one"}]}
        self.runs.setdefault(run["name"], run)
        bucket = {"id": "x", "name": run["name"], "project": {"name": "ablate", "entity": {"name": "lab"}}}
        return {"data": {"upsertBucket": {"bucket": bucket}}}

    def _resumed(self, name):
        steps = len(self.rewards[name])
        texts = {"historyTail": json.dumps([json.dumps({"_step": steps})]), "wandbConfig": '{"t": {}}'}
        counts = {"historyLineCount": steps, "eventsLineCount": 0, "logLineCount": 0}
        return {"name": name, "config": "{}", "summaryMetrics": "{}", "eventsTail": "[]", **texts, **counts}


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with scripted(server.answer) as url:
        settings = {"BASE_URL": url, "API_KEY": "k" * 40, "ERROR_REPORTING": "false", "SILENT": "true"}
        folders = dict.fromkeys(["DATA_DIR", "CACHE_DIR", "CONFIG_DIR"], str(tmp_path))
        for name, value in (settings | folders).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setattr(wandb_mirror, "is_finished", lambda *_: False)  # the stand-in takes no tables
        yield server
        wandb_mirror.wandb.teardown()


def trained(root, arms, reward=0.5, name="demo"):
    builder = Builder(root)
    builder.study.plan.name = name
    for arm in arms:
        builder.run(arm, 42, {2: 0.5}, training=[{"step": step, "reward_mean": reward} for step in (1, 2)])
    return builder.study


def send(study):
    paths = [run.path for run in study.plan.runs]
    return wandb_mirror.main(str(study.path), TrackingConfig().model_dump_json(), "online", "results", *paths)


def test_long_names_fit_and_stay_apart(server, tmp_path):
    arms = [f"{'λ' * 40}{middle}{'w' * 80}" for middle in "ab"]
    study = trained(tmp_path, arms, name="-".join(f"reward.weights.component_{n}" for n in range(3)))
    assert send(study) == 0
    first, second = server.runs.values()
    assert first["groupName"] != second["groupName"] and first["jobType"] == second["jobType"]
    assert first["displayName"].startswith("λλ") and first["displayName"].endswith("ww/seed42")
    assert json.loads(first["config"])["run_label"]["value"] == f"{arms[0]}/seed42"


def test_a_deleted_run_starts_over_once(server, tmp_path):
    study = trained(tmp_path, ["a", "b"])
    assert send(study) == 0
    server.deleted.add(next(iter(server.runs)))
    assert send(study) == send(study) == 0
    assert [run["displayName"] for run in server.runs.values()] == ["a/seed42", "b/seed42", "a/seed42"]
    assert list(server.rewards.values()) == [[0.5, 0.5]] * 3


def test_a_refused_run_holds_up_no_other(server, tmp_path):
    server.forbidden.add("a/seed42")
    assert send(trained(tmp_path, ["a", "b"])) == 1
    assert [run["displayName"] for run in server.runs.values()] == ["b/seed42"]


def test_each_root_has_its_own_curves_and_an_earlier_release_s_run_keeps_its_id(server, tmp_path):
    studies = [trained(tmp_path / str(reward), ["a"], reward) for reward in (1, 2, 3)]
    (run,) = studies[0].plan.runs
    earlier = digest(["demo", run.path, run.id])
    (studies[0].path / f"wandb/run-20260101_000000-{earlier}").mkdir(parents=True)
    assert [send(study) for study in studies] == [0, 0, 0]
    assert list(server.rewards.values()) == [[1, 1], [2, 2], [3, 3]]
    assert server.rewards[earlier] == [1, 1]
