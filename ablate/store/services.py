"""What a server says it is, remembered under the root for the days on which it is down."""

from collections.abc import Callable
from typing import Any

from ablate.spec.errors import ServiceError
from ablate.spec.ids import digest
from ablate.store.root import Store


def identity_of(store: Store, question: Any, ask: Callable[[], Any], otherwise: Any) -> Any:
    """Return what a server says it is, or `otherwise` if it says nothing.

    `ask` returns the answer, or None if the server has none, and raises `ServiceError` if it is down.
    The last answer to the same `question`, which holds the URL, then stands.
    """
    place = ("services", digest(question))
    before = store.recall(*place)
    try:
        answer = ask()
    except ServiceError:
        if before is None:
            store.remember(*place, {"reached": False, "answer": None})
            return otherwise
        answer = before["answer"]
    else:
        if answer is not None and store.recall("service_answers", digest(answer)) is None:
            # Jobs that were planned while the server was still starting have `otherwise` in their ids.
            awaited = before is not None and not before["reached"]
            store.remember("service_answers", digest(answer), {"identity": otherwise if awaited else answer})
        if before != {"reached": True, "answer": answer}:
            store.remember(*place, {"reached": True, "answer": answer})
    if answer is None:
        return otherwise
    return (store.recall("service_answers", digest(answer)) or {"identity": answer})["identity"]
