"""What every retriever offers, and the keys that choose one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import Field, model_validator

from ablate.spec.config import EndpointConfig
from ablate.spec.launcher import Address
from ablate.spec.schema import Count, Role, Section
from ablate.spec.version import require_extra

MAX_TOP_K = 100
MAX_QUERY_CHARACTERS = 2000
IDENTITY_PATH = "/identity"  # where `ablate retriever` says what it holds
IDENTITY_FIELD = "ablate_retriever"

Report = Callable[[str], None]  # takes a line about the progress of a long build
Kind = Literal["bm25", "dense", "remote", "unrelated"]
Api = Literal["retrieve", "batch_search"]
TopK = Annotated[Count, Field(le=MAX_TOP_K)]


@dataclass(frozen=True)
class Passage:
    id: str
    contents: str  # the title, a line break, and the text
    score: float = 0.0


class Retriever(Protocol):
    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        """Return the best passages for each query, the best first."""


class RetrieverConfig(EndpointConfig):
    """The keys of a retriever. For `remote`, corpus, encoder and label only describe the server, for ids."""

    # If unset, `remote` with a `url`, or else `dense` with an `encoder`, or else `bm25`.
    kind: Kind | None = None
    top_k: TopK = 3  # passages for each search
    corpus: Annotated[str | None, Role.DATA] = None  # the file of passages; if unset, the built-in corpus
    encoder: Annotated[str | None, Role.MODEL] = None  # the E5 model for `dense`
    label: str | None = None  # a name for what a remote server holds
    api: Annotated[Api, Role.UNHASHED] = "retrieve"  # the protocol of a remote server

    @model_validator(mode="before")
    @classmethod
    def _kind(cls, settings: Any) -> Any:
        return _with_kind(settings, otherwise="bm25")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "remote" and not self.url:
            raise ValueError("kind=remote needs a url, such as url=http://127.0.0.1:8000")
        if self.kind == "dense" and not self.encoder:
            raise ValueError("kind=dense needs an encoder, such as encoder=intfloat/e5-base-v2")
        if self.kind == "dense":
            require_extra("dense", "a dense retriever")
        return self


class RetrieverChanges(Section):
    """Settings that replace those of another retriever."""

    kind: Kind | None = None  # replaces `task.retriever.kind`
    top_k: TopK | None = None  # replaces `task.retriever.top_k`
    corpus: Annotated[str | None, Role.DATA] = None  # replaces `task.retriever.corpus`
    encoder: Annotated[str | None, Role.MODEL] = None  # replaces `task.retriever.encoder`
    label: str | None = None  # replaces `task.retriever.label`
    url: Annotated[Address | None, Role.UNHASHED] = None  # replaces `task.retriever.url`
    api: Annotated[Api | None, Role.UNHASHED] = None  # replaces `task.retriever.api`

    @model_validator(mode="before")
    @classmethod
    def _kind(cls, settings: Any) -> Any:
        return _with_kind(settings, otherwise=None)


def _with_kind(settings: Any, otherwise: Kind | None) -> Any:
    """Return `settings` with the kind that a url or an encoder implies. A stated kind wins, for sweeps."""
    if not isinstance(settings, dict):
        return settings
    implied = "remote" if settings.get("url") else "dense" if settings.get("encoder") else otherwise
    kind = settings.get("kind") or implied
    return settings | {"kind": kind} | ({"encoder": None} if kind in ("bm25", "unrelated") else {})
