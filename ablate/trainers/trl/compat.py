"""Spares the CPU the vocabulary projection at positions that have no loss."""

from collections.abc import Iterator
from contextlib import contextmanager

import trl.trainer.utils


@contextmanager
def labelled_positions_only() -> Iterator[None]:
    """TRL skips prompts and padding only on GPUs, for the sake of devices that compile for each shape.

    The same test picks its kernel, but through another module's name for it, which stays as it is.
    """
    original = trl.trainer.utils._use_triton
    trl.trainer.utils._use_triton = lambda device: device.type == "cpu" or original(device)
    try:
        yield
    finally:
        trl.trainer.utils._use_triton = original
