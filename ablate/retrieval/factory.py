"""Opens the retriever that a config names, and builds its index if the root has none yet."""

import random
from collections.abc import Sequence
from pathlib import Path

from ablate.retrieval.config import Passage, Report, Retriever, RetrieverConfig
from ablate.retrieval.corpus import invented_corpus, read_corpus
from ablate.retrieval.indexes import StoredPassages, built_once, with_progress
from ablate.spec.ids import derive_seed
from ablate.spec.launcher import service_name
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from ablate.store.root import IndexFolder, Store, index_id


def open_retriever(config: RetrieverConfig, store: Store, report: Report) -> Retriever:
    """Return the retriever of `config`, whose files must be on disk. The default corpus is invented."""
    if config.kind == "remote":
        from ablate.retrieval.remote import Remote, count_and_remember, shortfall

        remote = Remote(config)
        remote.check()
        if service_name(config.url):  # it was not up while the study was planned
            counts = count_and_remember(config, store)
            if counts.given < config.top_k:
                report(f"Warning: {shortfall(config, counts)}.")
        return remote

    corpus = Path(config.corpus).absolute() if config.corpus else None
    home = index_of(corpus, store)

    def copy(folder: Path) -> None:
        report(f"Reading {corpus or 'the built-in corpus'}.")
        StoredPassages.write(read_corpus(corpus) if corpus else invented_corpus(), folder)

    passages = StoredPassages(built_once(home.passages, copy, report))
    if config.kind == "unrelated":
        return Unrelated(passages)
    if config.kind == "bm25":
        from ablate.retrieval.bm25 import CHUNK, Bm25

        chunks = with_progress(passages, CHUNK, "BM25", report)
        return Bm25(built_once(home.bm25, lambda folder: Bm25.build(chunks, folder), report), passages)
    from ablate.retrieval.dense import Dense, Encoder

    model = str(Path(config.encoder or "").absolute())
    place = home.dense(Inputs(store, Path.cwd()).fingerprint(Role.MODEL, model), model)
    encoder = Encoder(model)
    index = built_once(place, lambda folder: Dense.build(passages, folder, encoder, report), report)
    return Dense(index, passages, encoder)


def index_of(corpus: Path | None, store: Store) -> IndexFolder:
    """Return the folder that holds the indexes of `corpus`. None stands for the invented one."""
    if corpus is None:
        return store.index(index_id([[passage.id, passage.contents] for passage in invented_corpus()]))
    return store.index(index_id(Inputs(store, Path.cwd()).fingerprint(Role.DATA, str(corpus.absolute()))))


class Unrelated:
    """Passages drawn at random, the same ones whenever a query is asked."""

    def __init__(self, passages: StoredPassages) -> None:
        self._passages = passages

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        numbers = range(len(self._passages))
        count = min(top_k, len(numbers))
        draws = (random.Random(derive_seed(query)).sample(numbers, count) for query in queries)
        return [[self._passages.at(number) for number in drawn] for drawn in draws]
