import multiprocessing
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ablate.retrieval import dense
from ablate.retrieval.corpus import read_corpus
from ablate.retrieval.indexes import built_once
from ablate.spec.errors import UserError
from ablate.store.models import Hub
from ablate.store.root import Store
from tests.tiny_models import save_model


def found(retriever, *queries, top_k=1):
    return [[passage.id for passage in passages] for passages in retriever.search(queries, top_k)]


def test_bm25_ranks_by_words_and_breaks_ties_by_place(opened):
    retriever = opened()
    assert found(retriever, "MUSEUM in paris?", "X", "mice") == [["louvre"], ["x"], ["cat"]]
    assert found(retriever, "mice", "zzz", "", top_k=9) == [
        ["cat", "louvre", "x", "world"],
        *[["louvre", "x", "cat", "world"]] * 2,
    ]


def test_an_index_is_built_once_for_the_content_of_a_corpus(opened, corpus, reports):
    opened()
    assert reports[-1] == "Indexed 4 of 4 passages."
    reports.clear()
    moved = corpus.rename(corpus.with_name("moved.jsonl"))
    assert found(opened(corpus=str(moved), top_k=1), "mice") == [["cat"]] and not reports
    moved.write_text('{"id": "new", "contents": "mice"}')
    assert found(opened(corpus=str(moved)), "mice") == [["new"]]


def test_of_several_jobs_one_builds_and_the_others_wait(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "index").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda _: (built_once(tmp_path, build, print) / "index").read_text(), range(4))
    assert (list(read), len(builds)) == (["whole"] * 4, 1)


def test_a_killed_build_is_done_again_and_leaves_nothing(tmp_path):
    def die(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    builder = multiprocessing.get_context("fork").Process(target=built_once, args=(tmp_path, die, print))
    builder.start()
    builder.join()
    assert list(tmp_path.rglob("half"))
    assert (built_once(tmp_path, lambda folder: (folder / "index").touch(), print) / "index").exists()
    assert not list(tmp_path.rglob("half"))


def test_unrelated_passages_are_fixed_for_a_query_and_ignore_its_words(opened):
    queries = [f"mice {number}" for number in range(200)]
    drawn = found(opened(kind="unrelated"), *queries)
    assert drawn == found(opened(kind="unrelated"), *queries)
    assert 30 < drawn.count(["cat"]) < 70


def test_a_corpus_of_titles_and_texts(tmp_path):
    (tmp_path / "psgs.tsv").write_text("ID\tText\tTitle\n007\tA spy.\tBond\n")
    assert [(p.id, p.contents) for p in read_corpus(tmp_path / "psgs.tsv")] == [("007", '"Bond"\nA spy.')]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no passages"),
        ('{"contents": "a b"}\n{"contents": null}', r"corpus\.jsonl:2: a passage needs"),
    ],
)
def test_a_bad_corpus_is_named(opened, corpus, text, message):
    corpus.write_text(text)
    with pytest.raises(UserError, match=message):
        opened()


def test_an_interrupted_dense_build_goes_on_where_it_was(opened, tmp_path, reports, monkeypatch):
    encoder = {"kind": "dense", "encoder": str(save_model(tmp_path / "encoder"))}
    encode, encoded = dense.Encoder.encode, []

    def interrupted_once(self, prefix, texts):
        encoded.append(len(texts))
        if len(encoded) == 2:
            raise KeyboardInterrupt
        return encode(self, prefix, texts)

    monkeypatch.setattr(dense, "CHUNK", 3)
    monkeypatch.setattr(dense.Encoder, "encode", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        opened(**encoder)
    with next(tmp_path.rglob("vectors.partial")).open("ab") as torn:
        torn.write(b"half a vector")
    resumed = opened(**encoder).search(["mice"], 4)
    assert encoded == [3, 1, 1, 1] and "Building the dense index of 4 passages, from 3 on." in reports
    shutil.rmtree(tmp_path / "artifacts")
    assert opened(**encoder).search(["mice"], 4) == resumed


@pytest.mark.slow
def test_e5_finds_by_meaning_whatever_the_batch(opened, tmp_path, require):
    hub, name = Hub(Store(tmp_path)), "intfloat/e5-small-v2"
    try:
        encoder = hub.model(name, hub.pin(name), weights=True)
    except UserError as error:
        require(False, str(error))
    retriever = opened(kind="dense", encoder=str(encoder))
    queries = ["where can I look at famous French paintings when I am on holiday", "kitten", "civil rights"]
    assert found(retriever, *queries) == [["louvre"], ["cat"], ["x"]]
    alone, padded = retriever.search(["kitten"], 9)[0], retriever.search(queries, 9)[1]
    assert [p.score for p in alone] == pytest.approx([p.score for p in padded], abs=1e-5)
    assert len(alone) == 4 and 0.7 < alone[0].score < 1
