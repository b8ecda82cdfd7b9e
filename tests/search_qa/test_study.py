"""Whole studies, with a policy that learns the protocol in seconds and the answers not at all."""

import json

import pytest

from ablate.retrieval.config import RetrieverConfig
from ablate.retrieval.factory import open_retriever
from ablate.retrieval.server import RetrievalServer
from ablate.spec.errors import ServiceError
from ablate.store.root import Store
from ablate.tasks.search_qa.data import generate_questions
from tests.jobs import execute
from tests.project import weights
from tests.servers import serving

SMALL = (
    *(
        "task=search_qa",
        "name=study",
        "task.data=qa.jsonl",
        "task.eval_data=qa.jsonl",
        "reward=search_shaped",
    ),
    *("model.scratch.layers=1", "model.scratch.width=32", "warm_start.steps=60", "warm_start.batch_size=8"),
    *("warm_start.learning_rate=1e-2", "train.max_steps=4", "train.save_steps=1", "train.prompts_per_step=2"),
    "task.max_turns=3",
)
LOCAL = (*SMALL, "task.retriever.corpus=corpus.jsonl")


@pytest.fixture
def project(project):
    rows = generate_questions("dev")[:20]
    project.write_rows("qa.jsonl", rows)
    project.write_rows(
        "corpus.jsonl", [{"title": r["question"], "text": r["golden_answers"][0]} for r in rows]
    )
    return project


class Flaky:
    def __init__(self, retriever):
        self.retriever, self.left, self.asked = retriever, float("inf"), 0

    def search(self, queries, top_k):
        self.left, self.asked = self.left - 1, self.asked + 1
        if self.left < 0:
            raise MemoryError("the index is gone")
        return self.retriever.search(queries, top_k)


def test_a_run_whose_retriever_fails_stops_and_then_resumes_as_if_unbroken(project, preflight_in_process):
    (unbroken,) = execute(project.plan(*LOCAL))
    config = RetrieverConfig(corpus=str(project.path / "corpus.jsonl"))
    flaky = Flaky(open_retriever(config, Store(project.root), print))
    with serving(RetrievalServer("127.0.0.1", 0, flaky, 3)) as url:
        remote = ("task.retriever.kind=remote", f"task.retriever.url={url}", "task.retriever.retries=0")
        study, flaky.left = project.plan(*SMALL, *remote), 3
        with pytest.raises(ServiceError, match="the index is gone"):
            execute(study)
        assert 0 < study.run_folder(study.plan.runs[0]).last_saved_step() < 4
        flaky.left = float("inf")
        (resumed,) = execute(study)
    assert resumed.path != unbroken.path and weights(resumed) == weights(unbroken)
    assert any(record["grad_norm"] for record in resumed.read_metrics())


def traces(path):
    return [json.loads(line) for line in (path / "traces.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_services_a_blind_test_set_and_a_real_model_server(project):
    retriever = (
        "launcher.services.wiki.command='{python} -m ablate retriever corpus=corpus.jsonl --port {port}'"
    )
    served = (*SMALL, retriever, "task.retriever.url=service:wiki")
    adapted = ("warm_start.steps=500", "model.lora.rank=4", "train.learning_rate=2e-2")
    project.run(*served, *adapted, "launcher.slots=1")
    run = project.root / "study" / "search_shaped" / "seed42"
    (start,) = (path.parent for path in (project.root / "study").glob("start*/*/traces.jsonl"))
    before, after = traces(start), traces(run / "eval")
    # Of the start policy, since four large steps may leave the trained one with a single answer.
    assert len({trace["pred"] for trace in before}) > 1 and any(t["queries"] for t in before)
    assert [t["turns"] for t in before] != [t["turns"] for t in after]  # the adapter shows

    # The same questions without their answers, so that they are evaluated anew.
    rows = [{name: row[name] for name in ("id", "question")} for row in generate_questions("dev")[:20]]
    project.write_rows("blind.jsonl", rows)
    command = "{python} -m transformers.cli.transformers serve {model} --host 127.0.0.1 --port {port}"
    server = (f"launcher.services.model.command='{command}'", "eval.server.url=service:model")
    project.run("eval", "study", "task.eval_data=blind.jsonl", *server)

    (start,) = (path.parent for path in (project.root / "study").glob("start*/*/traces.jsonl"))
    for folder, in_process in [(start, before), (run / "eval", after)]:
        assert [t["turns"] for t in traces(folder)] == [t["turns"] for t in in_process]
        predictions = json.loads((folder / "test.json").read_text())
        assert predictions == [row | {"pred": t["pred"]} for row, t in zip(rows, in_process, strict=True)]
    summary = json.loads((run / "eval" / "summary.json").read_text())
    assert summary["environment"]["backend"] == "server (transformers)"
    assert summary["settings"]["retriever"].items() >= {"kind": "remote", "top_k": 3}.items()
    assert summary["metrics"]["em"] is None and "em" not in (run / "eval" / "metric_score.txt").read_text()
    assert not project.processes() and not list(project.root.rglob("*.tmp"))
