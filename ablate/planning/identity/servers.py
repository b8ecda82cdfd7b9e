"""Checks and describes the servers that decide a config's results: a retriever, a judge, a model server."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ablate.planning.preflight.client import Facts
from ablate.retrieval.config import RetrieverConfig
from ablate.spec.config import Config, EndpointConfig, ModelServerConfig
from ablate.spec.errors import ServiceError, UserError, suggest
from ablate.spec.launcher import service_name
from ablate.spec.plan import Notice, Stage, Trait
from ablate.spec.schema import flatten
from ablate.store.inputs import describe_command, identity_of
from ablate.store.root import Store
from ablate.tasks.search_qa.config import SearchQAConfig
from ablate.tasks.verify.config import JudgeConfig


def describe_services(config: Config, store: Store, project: Path) -> list[Trait]:
    """Return a trait for each server that the config names. Its value is what the server holds."""
    traits = []
    for key, endpoint, stages in endpoints_of(config):
        started = service_name(endpoint.url)
        if started is None:
            value = _describe_running(endpoint, store)
            reason = f"the server at {endpoint.url} ({key}) may not be the one that was used before"
        elif started in config.launcher.services:
            value = describe_command(config.launcher.services[started].command, store, project)
            reason = (
                f"launcher.services.{started}.command, or a file that it names, is not what was used before"
            )
        else:
            continue  # `check_servers` refuses it
        if value is not None:
            traits.append(Trait(name=key, stages=stages, reason=reason, value=value))
    return traits


def endpoints_of(config: Config) -> Iterator[tuple[str, EndpointConfig, list[Stage]]]:
    """Yield the key of each URL that is used, its section, and the stages that use it."""
    task = config.task
    retrievers: dict[str, tuple[EndpointConfig, list[Stage]]] = {}
    if isinstance(task, SearchQAConfig):
        stages: dict[Stage, str] = {"train": "train", "evaluate": "test"}
        for stage, split in stages.items():
            used = task.retriever_for(split)
            if used.kind == "remote":
                section = "retriever" if used == task.retriever else "eval_retriever"
                retrievers.setdefault(f"task.{section}.url", (used, []))[1].append(stage)
    for key, (endpoint, users) in retrievers.items():
        yield key, endpoint, users
    for key, endpoint in _sections(task, "task"):
        if not (isinstance(task, SearchQAConfig) and endpoint is task.retriever):
            yield key, endpoint, ["train", "evaluate"]
    if config.eval.server.url:
        yield "eval.server.url", config.eval.server, ["evaluate"]


def _sections(section: BaseModel, prefix: str) -> Iterator[tuple[str, EndpointConfig]]:
    if isinstance(section, EndpointConfig) and section.url:
        yield f"{prefix}.url", section
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _sections(value, f"{prefix}.{name}")


def _describe_running(endpoint: EndpointConfig, store: Store) -> Any:
    # httpx takes a while to import, and most configs name no server.
    from ablate.retrieval.remote import held_index, identity_url
    from ablate.spec.endpoint import openai_base, served_models

    assert endpoint.url
    otherwise: str | None = endpoint.url
    model = None
    read: Callable[[Any], Any] = served_models
    if isinstance(endpoint, RetrieverConfig):
        url, read = identity_url(endpoint.url), held_index
        if endpoint.label or endpoint.corpus:
            otherwise = None  # the user has said what it holds, and that is in the id already
    elif isinstance(endpoint, JudgeConfig):
        url, model = f"{openai_base(endpoint.url)}/models", endpoint.model
        read = partial(served_models, name=model)
    elif isinstance(endpoint, ModelServerConfig):
        url = f"{endpoint.url.removesuffix('/v1')}/v1/models"
    else:
        return otherwise

    def ask() -> Any:
        reply = _look(store, url, endpoint.api_key_env)
        if isinstance(reply, Exception):
            raise ServiceError(str(reply))
        return read(reply)

    return identity_of(store, [url, model], ask, otherwise)


@lru_cache(maxsize=256)
def _look(store: Store, url: str, api_key_env: str | None) -> Any:
    """Return the reply, or the error. Each command has its own `store`, and so asks each URL once."""
    from ablate.spec.endpoint import Endpoint

    try:
        return Endpoint("the server", EndpointConfig(url=url, api_key_env=api_key_env)).look(url)
    except (ServiceError, UserError) as error:  # without its key, a server is as good as down
        return error


def check_servers(config: Config, trains: bool) -> None:
    """Refuse a `service:NAME` that the launcher lacks, and a model server that cannot be used."""
    services = config.launcher.services
    for key, address in flatten(config.model_dump(include={"task", "eval"})).items():
        name = service_name(address) if key.endswith("url") and isinstance(address, str) else None
        if name is not None and name not in services:
            raise UserError(f"{key}={address}: launcher.services has no {name}; {suggest(name, services)}")

    url = config.eval.server.url
    serving = services.get(service_name(url) or "")
    if url and config.model.keep_special_tokens:
        raise UserError(
            "model.keep_special_tokens: a server returns text without special tokens; leave out "
            "eval.server.url"
        )
    if url and trains and not (serving and serving.serves_model):
        raise UserError(
            f"eval.server.url={url} holds one model, and each checkpoint needs its own server; declare a "
            "service with {model} in its command, and set eval.server.url=service:NAME"
        )
    for name, service in services.items():
        if service.serves_model and not url:
            raise UserError(f"nothing would use the model server {name}; set eval.server.url=service:{name}")


def with_passage_counts(facts: Facts, config: Config, store: Store) -> Facts:
    """Return `facts` with a warning for each remote retriever that gives fewer passages than `top_k`."""
    warnings, traits = list(facts.warnings), list(facts.traits)
    for key, retriever, stages in endpoints_of(config):
        if not isinstance(retriever, RetrieverConfig):
            continue
        from ablate.retrieval.remote import counted, shortfall  # httpx takes a while to import

        counts = counted(retriever, store)
        if counts and counts.given < retriever.top_k:
            warnings.append(Notice(code="few_passages", message=shortfall(retriever, counts)))
        if counts and counts.by_topk_alone < counts.given:
            reason = f"the reranking server gave {counts.by_topk_alone} passages, and not {retriever.top_k}"
            traits.append(Trait(name=f"{key.removesuffix('url')}topk_rerank", stages=stages, reason=reason))
    return facts.model_copy(update={"warnings": warnings, "traits": traits})
