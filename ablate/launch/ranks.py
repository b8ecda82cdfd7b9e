"""`accelerate launch`, with a rendezvous through files.

torchrun's own store asks for no password, and listens on every interface whatever address it is given.
Neither torchrun nor accelerate takes another, so it is replaced where torch creates it.
"""

import importlib
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import FileStore


def meet_in(folder: Path) -> None:
    """Make `init_process_group` find the other ranks through a file in `folder`."""

    def store(host: str, port: int, rank: int, world_size: int, timeout: timedelta, *_: Any) -> FileStore:
        return _file_store(folder / "ranks", timeout)

    # `torch.distributed.rendezvous` is also the name of a function.
    vars(importlib.import_module("torch.distributed.rendezvous"))["_create_c10d_store"] = store


def launch(folder: Path) -> None:
    """Start this node's ranks. The nodes find each other through a file in `folder`."""
    from accelerate.commands import launch
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    def store(host: str, port: int, nodes: int, is_master: bool, timeout: timedelta, **_: Any) -> FileStore:
        return _file_store(folder / "nodes", timeout)

    vars(static_tcp_rendezvous)["TCPStore"] = store
    launch.main()


def _file_store(path: Path, timeout: timedelta) -> FileStore:
    store = FileStore(str(path), -1)  # with no count of its users, none of them deletes the file
    store.set_timeout(timeout)
    return store


if __name__ == "__main__":
    launch(Path(sys.argv.pop(1)))
