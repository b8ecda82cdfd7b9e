"""Decides whether a run checkpoints its activations, which saves memory and costs a further forward pass.

The result is the same either way, bit for bit. Planning says what the loss needs without it, and the job
compares that with the machine that it is on.
"""

import ctypes
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ablate.spec.config import Config
from ablate.spec.launcher import cpu_cores
from ablate.store.jobs import JobRecord

KEY = "activation_checkpointing"  # in `train.trl`, and in a run's numerics
_FIELDS = (KEY, "gradient_checkpointing")
# Of the run's memory, what the estimate may take. The rest is for its error, and for what it does not count.
ROOM = 0.75
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def asked_for(config: Config) -> bool | None:
    """Return the user's choice, or None if the memory decides. Options for checkpointing ask for it."""
    trl = config.train.trl
    chosen = [bool(trl[name]) for name in _FIELDS if trl.get(name) is not None]
    if chosen:
        return chosen[0]
    return True if any(trl.get(f"{name}_kwargs") for name in _FIELDS) else None


def kind_of_device(is_gpu: bool, has_bf16: bool) -> str:
    """Return the key of such a device in `Setup.loss_bytes`."""
    return f"{'gpu' if is_gpu else 'cpu'}{'_bf16' if is_gpu and has_bf16 else ''}"


def recomputes(
    config: Config, job: JobRecord, began: Mapping[str, Any], needed: int | None, available: int
) -> bool:
    """Return whether this attempt checkpoints its activations.

    Args:
        config: The run's settings.
        job: Tells how earlier attempts ended. A process on a CPU that is out of memory is just killed.
        began: The numerics of a run that is resumed, and empty for a new one.
        needed: The bytes of the loss without checkpointing, or None if there is no estimate.
        available: The bytes that the run has for its loss.
    """
    asked = asked_for(config)
    if asked is not None:
        return asked
    if job.activation_checkpointing or began.get(KEY):
        return True
    if config.model.scratch:
        return False
    return bool(job.crashes) or needed is None or needed > ROOM * available


def keep_freed_memory() -> None:
    """Let glibc keep what a pass frees for the next one. Taking it from the system again costs a tenth."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, -1)
        library.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # its largest; the call above stops it from growing


def share_of_main_memory(threads: int) -> int:
    """Return the bytes that go with `threads` cores, of the machine or of the container or allocation."""
    shares = [psutil.virtual_memory().total * threads // max(threads, os.cpu_count() or 1)]
    shares += [limit * threads // max(threads, cpu_cores()) for limit in _cgroup_limits()]
    return min(shares)


def _cgroup_limits(
    groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the limits on memory of this process's control groups and of those above them."""
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # it is not there, or says "max"
                yield int((root / controllers / folder / name).read_text())
