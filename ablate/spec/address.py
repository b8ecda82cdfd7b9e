"""Where a server is: a URL, or `service:NAME` for one that the launcher starts beside the job."""

import os
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from ablate.spec.errors import SecretInConfig, UserError

LOOPBACK = "127.0.0.1"
SERVICE = "service:"


def service_variable(name: str) -> str:
    """Return the environment variable in which a job and its children find a service's URL."""
    return f"ABLATE_{name.upper()}_URL"


def command_variable(name: str) -> str:
    """Return the environment variable in which a job finds the command that started a service."""
    return f"ABLATE_{name.upper()}_COMMAND"


def service_name(address: str | None) -> str | None:
    return address.removeprefix(SERVICE) if address and address.startswith(SERVICE) else None


def resolve(address: str) -> str:
    if (name := service_name(address)) is None:
        return address
    if url := os.environ.get(service_variable(name)):
        return url
    raise UserError(f"{address} is not running beside this job; see launcher.services.{name}.stages")


def _checked(address: str) -> str:
    if service_name(address):
        return address
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected http://HOST:PORT, or service:NAME")
    if parts.username or parts.password or parts.query:
        raise SecretInConfig("configs are saved, so a URL may hold no password or query; use api_key_env")
    return address.rstrip("/")


Address = Annotated[str, AfterValidator(_checked)]
