"""`ablate retriever [KEY=VALUE ...]`"""

import os
from pathlib import Path
from typing import Any

from ablate.arguments import Arguments, Parser
from ablate.launch.devices import visible_gpus
from ablate.launch.environment import SETTINGS
from ablate.retrieval.config import RetrieverConfig
from ablate.retrieval.factory import index_of, open_retriever
from ablate.retrieval.indexes import holding
from ablate.retrieval.remote import Remote
from ablate.retrieval.server import MAX_BODY_BYTES, MAX_QUERIES, RetrievalServer
from ablate.spec.errors import ServiceError, UserError
from ablate.spec.ids import identity, input_key, map_inputs
from ablate.spec.launcher import LOOPBACK
from ablate.spec.nvidia import VISIBLE
from ablate.spec.schema import Role, validate
from ablate.store.inputs import Inputs
from ablate.store.root import Store


def add_arguments(parser: Parser) -> None:
    parser.epilog = f"A request holds at most {MAX_QUERIES} queries and {MAX_BODY_BYTES >> 20} MiB."
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="the keys of task.retriever, such as corpus=FILE"
    )
    parser.add_argument("--host", default=LOOPBACK, help="where to listen; there is no authentication")
    parser.add_argument("--port", type=int, default=8000, help="the port to listen on; 0 picks a free one")
    parser.add_argument("--index_only", action="store_true", help="build the index under the root, and exit")
    parser.add_root()


def main(arguments: Arguments) -> int:
    os.environ.update(SETTINGS)  # our own lines of progress are enough
    config, store = _config(arguments.settings), Store(arguments.root)
    store.create(for_studies=False)
    if config.kind == "dense":
        from ablate.rollout.cuda import take_gpu

        take_gpu("cuda" if visible_gpus() else "auto", otherwise=f"set {VISIBLE}= to run on the CPU")
    config, holds = _on_disk(config, store)
    if config.kind == "remote":
        return _serve(config, holds, store, arguments)
    with holding(index_of(Path(config.corpus) if config.corpus else None, store).serve()):  # against `gc`
        return _serve(config, holds, store, arguments)


def _serve(config: RetrieverConfig, holds: dict[str, Any], store: Store, arguments: Arguments) -> int:
    try:
        retriever = open_retriever(config, store, _say)
        if isinstance(retriever, Remote):
            holds |= {"relays": retriever.holds()}
    except ServiceError as error:
        raise UserError(str(error)) from None
    if arguments.index_only:
        _say(f"The index is ready for every run under {arguments.root}.")
        return 0
    try:
        server = RetrievalServer(arguments.host, arguments.port, retriever, config.top_k, holds)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"cannot listen on {arguments.host}:{arguments.port}: {error}; choose another --host or --port"
        ) from None
    with server:
        _say(f"Serving http://{arguments.host}:{server.server_port}/retrieve")
        server.serve_forever()
    return 0


def _config(settings: list[str]) -> RetrieverConfig:
    for word in settings:
        if "=" not in word:
            raise UserError(f"{word}: expected KEY=VALUE, as in corpus={word}")
    values = dict(word.removeprefix("task.retriever.").split("=", 1) for word in settings)
    return validate(RetrieverConfig, values)


def _on_disk(config: RetrieverConfig, store: Store) -> tuple[RetrieverConfig, dict[str, Any]]:
    """Return the config with its files on disk, and what identifies its index wherever those lie."""
    inputs, pinned = Inputs(store, Path.cwd()), {}

    def pin(role: Role, reference: str, key: str) -> str:
        reference = inputs.anchor(role, reference, key)
        pinned[input_key(role, reference)] = inputs.fingerprint(role, reference)
        return reference

    config = map_inputs(config, pin)
    holds = identity(config, pinned)
    holds.pop("top_k", None)  # each request brings its own
    if config.kind != "remote" and not config.corpus:
        holds["corpus"] = index_of(None, store).path.name
    return inputs.localize(config, pinned, weights=True), holds


def _say(line: str) -> None:
    print(line, flush=True)
