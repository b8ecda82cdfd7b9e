"""Refuses addresses and services that cannot work together, before any job starts."""

from ablate.spec.address import service_name
from ablate.spec.config import Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import flatten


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
