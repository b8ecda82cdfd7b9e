"""Clients for Search-R1's `/retrieve` and reason-over-search's `/batch_search`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from ablate.retrieval.config import IDENTITY_FIELD, IDENTITY_PATH, Passage, RetrieverConfig
from ablate.spec.endpoint import LOOK_SECONDS, Endpoint, Refused
from ablate.spec.errors import ServiceError, UserError
from ablate.spec.ids import digest
from ablate.spec.launcher import service_name
from ablate.store.root import Store

QUERIES_PER_REQUEST = 512
RERANKED = 10  # how many candidates Search-R1's reranking server looks at, unless it is told more
# A lexical server may have nothing for a query. To tell that from a broken one, ask what any corpus has.
_COMMON_WORDS = "first new one time people world history name is the"


class _Document(BaseModel):
    id: str | int = ""
    contents: str = Field(pattern=r"\S")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, document: Any) -> Any:
        """Accept a bare text, which is what Search-R1's reranking server gives."""
        return {"contents": document} if isinstance(document, str) else document


class _Scored(BaseModel):
    document: _Document
    score: float | None = None  # Search-R1's web search servers give only an order


class _Retrieved(BaseModel):
    result: list[list[_Scored]]


_BATCH = TypeAdapter(list[list[_Document]])


class Remote:
    """A retriever that asks a running server."""

    def __init__(self, config: RetrieverConfig) -> None:
        self._endpoint, self._api = Endpoint("the retriever", config), config.api
        self._url = f"{self._endpoint.url.removesuffix(f'/{config.api}')}/{config.api}"
        self._answerable = _COMMON_WORDS
        self._tells_reranker = True

    def count(self, top_k: int, tell_reranker: bool = True) -> int:
        """Return how many passages the server gives when it is asked for `top_k`, of words that all have."""
        self._tells_reranker = tell_reranker
        return len(self._request([_COMMON_WORDS], top_k)[0])

    def holds(self) -> Any:
        """Return what the server says it holds, or else its URL."""
        return held_index(self._endpoint.look(identity_url(self._endpoint.url))) or self._endpoint.url

    def check(self) -> None:
        """Fail unless the server finds passages."""
        self._request([self._answerable], 1, may_be_empty=False)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        results: list[list[Passage]] = []
        for first in range(0, len(queries), QUERIES_PER_REQUEST):
            results += self._request(list(queries[first : first + QUERIES_PER_REQUEST]), top_k)
        return results

    def _request(self, queries: list[str], top_k: int, may_be_empty: bool = True) -> list[list[Passage]]:
        def read(reply: Any) -> list[list[Passage]]:
            results = self._passages(reply)
            if len(results) != len(queries):
                raise ValueError(f"{len(results)} results for {len(queries)} queries")
            if not (may_be_empty or all(results)):
                raise ValueError("no passages")
            return [found[:top_k] for found in results]

        try:
            results = self._endpoint.ask(self._url, self._body(queries, top_k), read)
        except Refused as refusal:
            unknown_field = refusal.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
            if not (unknown_field and self._tells_reranker and self._api == "retrieve"):
                raise
            self._tells_reranker = False
            results = self._endpoint.ask(self._url, self._body(queries, top_k), read)
        answered = (query for query, found in zip(queries, results, strict=True) if found)
        self._answerable = next(answered, self._answerable)
        if all(results):
            return results
        # Believe it only if a server that demonstrably works says so again.
        self.check()
        return self._endpoint.ask(self._url, self._body(queries, top_k), read)

    def _body(self, queries: list[str], top_k: int) -> dict[str, Any]:
        if self._api == "batch_search":
            return {"query": queries, "top_n": top_k, "return_score": False}
        body = {"queries": queries, "topk": top_k, "return_scores": True}
        if self._tells_reranker:  # Search-R1's reranking server reads these, and not `topk`
            body["topk_rerank"] = top_k
            if top_k > RERANKED:
                body["topk_retrieval"] = top_k
        return body

    def _passages(self, reply: Any) -> list[list[Passage]]:
        if self._api == "batch_search":
            results = _BATCH.validate_python(reply)
            return [[Passage(str(document.id), document.contents) for document in found] for found in results]
        return [
            [Passage(str(hit.document.id), hit.document.contents, hit.score or 0.0) for hit in found]
            for found in _Retrieved.model_validate(reply).result
        ]


def identity_url(url: str) -> str:
    """Return where the retriever at `url` says what it holds."""
    return url.removesuffix("/retrieve").removesuffix("/batch_search") + IDENTITY_PATH


def held_index(reply: Any) -> Any:
    """Return what a reply from `identity_url` says of the index. None if the server is not ablate's."""
    return reply.get(IDENTITY_FIELD) if isinstance(reply, dict) else None


class Counts(NamedTuple):
    given: int
    by_topk_alone: int  # fewer where the server reads `topk_rerank` instead


@lru_cache(maxsize=256)  # each command has its own `store`
def counted(config: RetrieverConfig, store: Store) -> Counts | None:
    """Return the counts for a query of common words, without waiting long. None if they are not known."""
    if not service_name(config.url):
        impatient = config.model_copy(update={"timeout": LOOK_SECONDS, "retries": 0})
        with suppress(ServiceError, UserError):  # the job will say what is wrong with the server
            return count_and_remember(impatient, store)
    known = store.recall("passages", _key(config))
    return Counts(*known) if known else None


def count_and_remember(config: RetrieverConfig, store: Store) -> Counts:
    """Ask the server how many passages it gives, and keep the answer for when it is down."""
    remote = Remote(config)
    counts = Counts(remote.count(config.top_k), remote.count(config.top_k, tell_reranker=False))
    if service_name(config.url):  # ids are made before a service is up, and must not change once it was
        counts = Counts(counts.given, counts.given)
    store.remember("passages", _key(config), counts)
    return counts


def shortfall(config: RetrieverConfig, counts: Counts) -> str:
    """Return the warning that the server gives fewer passages than `top_k`."""
    return (
        f"the retriever at {config.url} gave {counts.given} passages for common words, and top_k is "
        f"{config.top_k}, so a larger top_k may change nothing; raise the server's own limit, or lower top_k"
    )


def _key(config: RetrieverConfig) -> str:
    return digest([config.url, config.api, config.top_k])
