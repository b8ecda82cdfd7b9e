"""Finds out whether a remote retriever gives as many passages as it is asked for."""

from functools import lru_cache
from typing import NamedTuple

from ablate.retrieval.config import RetrieverConfig
from ablate.retrieval.remote import Remote
from ablate.spec.address import service_name
from ablate.spec.endpoint import LOOK_SECONDS
from ablate.spec.errors import ServiceError, UserError
from ablate.spec.ids import digest
from ablate.store.root import Store


class Counts(NamedTuple):
    given: int
    by_topk_alone: int  # fewer where the server reads `topk_rerank` instead


@lru_cache(maxsize=256)  # each command has its own `store`
def counted(config: RetrieverConfig, store: Store) -> Counts | None:
    """Return the counts for a query of common words, without waiting long. None if they are not known."""
    if not service_name(config.url):
        try:
            return count_and_remember(
                config.model_copy(update={"timeout": LOOK_SECONDS, "retries": 0}), store
            )
        except (ServiceError, UserError):
            pass  # the job will say what is wrong with the server
    known = store.recall("passages", _key(config))
    return Counts(*known) if known else None


def count_and_remember(config: RetrieverConfig, store: Store) -> Counts:
    remote = Remote(config)
    counts = Counts(remote.count(config.top_k), remote.count(config.top_k, tell_reranker=False))
    if service_name(config.url):  # ids are made before a service is up, and must not change once it was
        counts = Counts(counts.given, counts.given)
    store.remember("passages", _key(config), counts)
    return counts


def shortfall(config: RetrieverConfig, counts: Counts) -> str:
    return (
        f"the retriever at {config.url} gave {counts.given} passages for common words, and top_k is "
        f"{config.top_k}, so a larger top_k may change nothing; raise the server's own limit, or lower top_k"
    )


def _key(config: RetrieverConfig) -> str:
    return digest([config.url, config.api, config.top_k])
