"""A server gives as many passages as were asked for, or the launch says that it does not."""

import pytest

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Change
from ablate.planning.identity.servers import with_passage_counts
from ablate.planning.preflight.client import Facts
from ablate.store.root import Store
from tests.servers import scripted


def passages(body, count):
    hits = [{"document": f'"T{n}"\ntext', "score": 1.0} for n in range(count)]
    return {"result": [hits for _ in body["queries"]]}


def reranker(path, body, headers):
    if body is None:
        return 404, b""
    return passages(body, min(body.get("topk_retrieval", 10), body.get("topk_rerank", 3)))


def strict(path, body, headers):
    return (422, b"unknown field") if "topk_rerank" in body else passages(body, body["topk"])


@pytest.mark.parametrize("server", [reranker, strict])
def test_a_server_gives_what_was_asked_for(opened, server):
    with scripted(server) as url:
        retriever = opened(kind="remote", url=url)
        assert [len(retriever.search(["a"], k)[0]) for k in (1, 5, 20)] == [1, 5, 20]


def test_planning_warns_of_a_server_that_gives_fewer(project, preflight_in_process):
    def warnings(url, top_k):
        plan = project.plan(
            "task=search_qa", f"task.retriever.url={url}", f"task.retriever.top_k={top_k}"
        ).plan
        return [notice.message for notice in plan.warnings if notice.code == "few_passages"]

    with scripted(lambda path, body, headers: passages(body, 3) if body else (404, b"")) as url:
        assert warnings(url, 3) == []
        (warning,) = warnings(url, 5)
        assert "gave 3 passages" in warning and "top_k is 5" in warning
    assert warnings(url, 5) == [warning]


def test_only_results_that_lacked_passages_are_made_again(project):
    def traits(url, top_k):
        changes = {"task": "search_qa", "task.retriever.url": url, "task.retriever.top_k": top_k}
        config = Composer(project.path).config([Change(*change) for change in changes.items()])
        facts = with_passage_counts(Facts.model_construct(warnings=[]), config, Store(project.root))
        return [trait.name for trait in facts.traits]

    with scripted(reranker) as url:
        assert [traits(url, k) for k in (1, 3, 5)] == [[], [], ["task.retriever.topk_rerank"]]
