"""Checks addresses and services, and what a retriever gives, before any job starts."""

from ablate.retrieval.config import RetrieverConfig
from ablate.spec.address import service_name
from ablate.spec.config import Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import Notice, Trait
from ablate.spec.schema import flatten
from ablate.store.root import Store
from ablate.study.facts import Facts
from ablate.study.service_identity import endpoints_of


def check_servers(config: Config, trains: bool) -> None:
    services = config.launcher.services
    for key, address in flatten(config.model_dump(include={"task", "eval"})).items():
        name = service_name(address) if key.endswith("url") and isinstance(address, str) else None
        if name is not None and name not in services:
            raise UserError(f"{key}={address}: launcher.services has no {name}; {suggest(name, services)}")

    url = config.eval.server.url
    serving = services.get(service_name(url) or "")
    if url and trains and not (serving and serving.serves_model):
        raise UserError(
            f"eval.server.url={url} holds one model, and each checkpoint needs its own server; declare a "
            "service with {model} in its command, and set eval.server.url=service:NAME"
        )
    if not url and (idle := next((name for name, s in services.items() if s.serves_model), None)):
        raise UserError(f"nothing would use the model server {idle}; set eval.server.url=service:{idle}")


def with_passage_counts(facts: Facts, config: Config, store: Store) -> Facts:
    """Return `facts` with a warning for each remote retriever that gives fewer passages than `top_k`."""
    warnings, traits = list(facts.warnings), list(facts.traits)
    for key, retriever, stages in endpoints_of(config):
        if not isinstance(retriever, RetrieverConfig):
            continue
        from ablate.retrieval.counting import counted, shortfall  # httpx takes a while to import

        counts = counted(retriever, store)
        if counts and counts.given < retriever.top_k:
            warnings.append(Notice(code="few_passages", message=shortfall(retriever, counts)))
        if counts and counts.by_topk_alone < counts.given:
            reason = f"the reranking server gave {counts.by_topk_alone} passages, and not {retriever.top_k}"
            traits.append(Trait(name=f"{key.removesuffix('url')}topk_rerank", stages=stages, reason=reason))
    return facts.model_copy(update={"warnings": warnings, "traits": traits})
