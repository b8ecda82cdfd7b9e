"""From a config to a retriever, with its index built if the root has none yet."""

import random
from collections.abc import Sequence
from pathlib import Path

from ablate.retrieval import invented
from ablate.retrieval.base import Passage, Report, Retriever
from ablate.retrieval.config import RetrieverConfig
from ablate.retrieval.corpus import StoredPassages, read_corpus
from ablate.retrieval.indexes import built_once, with_progress
from ablate.spec.address import service_name
from ablate.spec.ids import derive_seed
from ablate.spec.schema import Role
from ablate.store.indexes import IndexFolder, index_id
from ablate.store.inputs import Inputs
from ablate.store.root import Store


class Unrelated:
    """Passages drawn at random, the same ones whenever a query is asked."""

    def __init__(self, passages: StoredPassages) -> None:
        self._passages = passages

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        numbers = range(len(self._passages))
        draws = (
            random.Random(derive_seed(query)).sample(numbers, min(top_k, len(numbers))) for query in queries
        )
        return [[self._passages.at(number) for number in drawn] for drawn in draws]


def open_retriever(config: RetrieverConfig, store: Store, report: Report) -> Retriever:
    """`config` names files on disk. Without a corpus, the invented one is searched."""
    if config.kind == "remote":
        from ablate.retrieval.remote import Remote, count_and_remember, shortfall

        remote = Remote(config)
        remote.check()
        if service_name(config.url):  # it was not up while the study was planned
            counts = count_and_remember(config, store)
            if counts.given < config.top_k:
                report(f"Warning: {shortfall(config, counts)}.")
        return remote

    inputs = Inputs(store, Path.cwd())
    corpus = Path(config.corpus).absolute() if config.corpus else None
    home = index_of(corpus, store)

    def copy(folder: Path) -> None:
        report(f"Reading {corpus or 'the built-in corpus'}.")
        StoredPassages.write(read_corpus(corpus) if corpus else invented.corpus(), folder)

    passages = StoredPassages(built_once(home.passages, copy, report))
    if config.kind == "unrelated":
        return Unrelated(passages)
    if config.kind == "bm25":
        return _bm25(home.bm25, passages, report)
    encoder = str(Path(config.encoder or "").absolute())
    return _dense(home.dense(inputs.fingerprint(Role.MODEL, encoder), encoder), passages, encoder, report)


def index_of(corpus: Path | None, store: Store) -> IndexFolder:
    if corpus is None:
        return store.index(index_id([[passage.id, passage.contents] for passage in invented.corpus()]))
    return store.index(index_id(Inputs(store, Path.cwd()).fingerprint(Role.DATA, str(corpus.absolute()))))


def _bm25(home: Path, passages: StoredPassages, report: Report) -> Retriever:
    from ablate.retrieval.bm25 import CHUNK, Bm25

    chunks = with_progress(passages, CHUNK, "BM25", report)
    return Bm25(built_once(home, lambda folder: Bm25.build(chunks, folder), report), passages)


def _dense(home: Path, passages: StoredPassages, model: str, report: Report) -> Retriever:
    from ablate.retrieval.dense import Dense, Encoder

    encoder = Encoder(model)
    index = built_once(home, lambda folder: Dense.build(passages, folder, encoder, report), report)
    return Dense(index, passages, encoder)
