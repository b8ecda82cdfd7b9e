"""`accelerate launch` for a run on one node.

torchrun's store asks for no password, and listens on every interface whatever address it is given.
"""

import socket
from typing import Any

from accelerate.commands import launch
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def store_at(host: str, port: int, *arguments: Any, **options: Any) -> TCPStore:
    options["master_listen_fd"] = socket.create_server((host, port)).detach()
    return TCPStore(host, port, *arguments, **options)


if __name__ == "__main__":
    vars(static_tcp_rendezvous)["TCPStore"] = store_at
    launch.main()
