"""Lets a model that is being trained generate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """As `model.eval()`, which would also choose all kernels anew, twice for each turn."""
    training = [vars(module) for module in model.modules() if module.training]
    for state in training:
        state["training"] = False
    try:
        yield
    finally:
        for state in training:
            state["training"] = True
