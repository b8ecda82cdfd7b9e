import json

import pytest

from ablate.retrieval.config import RetrieverConfig
from ablate.retrieval.factory import open_retriever
from ablate.spec import endpoint
from ablate.store.root import Store

PASSAGES = {
    "louvre": '"Louvre"\nThe Louvre is a museum of art in Paris.',
    "x": '"Malcolm X"\nA minister and activist, born in Omaha.',
    "cat": '"Cat"\nA small furry animal that purrs and hunts mice.',
    "world": '"World"\nThe first time that people saw the whole world.',
}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text(
        "".join(json.dumps({"id": name, "contents": text}) + "\n" for name, text in PASSAGES.items())
    )
    return path


@pytest.fixture
def reports():
    return []


@pytest.fixture
def opened(tmp_path, corpus, reports):
    def open_with(**options):
        config = RetrieverConfig(**{"corpus": str(corpus)} | options)
        return open_retriever(config, Store(tmp_path / "artifacts"), reports.append)

    return open_with
