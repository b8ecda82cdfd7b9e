"""JSON over HTTP, for servers that a job needs. A fault is retried, and never passes for an answer."""

import os
import re
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity
from pydantic import ValidationError

from ablate.spec.config import EndpointConfig
from ablate.spec.errors import ServiceError, UserError
from ablate.spec.launcher import LOOPBACK, resolve

FIRST_PAUSE_SECONDS = 1.0  # doubled for each further attempt
LONGEST_PAUSE_SECONDS = 30.0
LOOK_SECONDS = 3.0
LONGEST_ASKED_WAIT_SECONDS = 600.0  # for one request, over all of a server's `Retry-After`
_PASSING_STATUSES = (408, 429)
_LOCKED_STATUSES = (401, 403, 407)
# What /v1/models says of the weights. Fields such as `created` change with each start of the server.
_MODEL_FIELDS = ("id", "root", "parent", "meta", "quantization", "revision", "version", "digest", "sha")

T = TypeVar("T")


class Refused(ServiceError):
    """The server understood the request and will not serve it, so asking again would not help."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST, reply: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reply = reply  # whole, and so not to be shown: it may quote the key


class Endpoint:
    def __init__(self, what: str, config: EndpointConfig) -> None:
        """Prepare a client. `what` names the server in messages, as in "the retriever"."""
        assert config.url
        self.url, self._what, self._config = resolve(config.url), what, config
        self._key = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else ""
        if config.api_key_env and not self._key:
            raise UserError(f"the key for {what} is missing; set the variable {config.api_key_env}")
        self._client = httpx.Client(
            timeout=config.timeout,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            limits=httpx.Limits(max_connections=None),
            trust_env=httpx.URL(self.url).host not in (LOOPBACK, "localhost", "::1"),  # a site's proxy
        )

    def ask(self, url: str, body: Any, read: Callable[[Any], T]) -> T:
        """POST `body`, or GET if it is None, and return `read(reply)`. A `ValueError` in it is retried."""
        attempts = self._config.retries + 1
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(attempts),
            wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS),
            retry=tenacity.retry_if_exception_type((httpx.HTTPError, ValueError)),
            reraise=True,
        )
        try:
            return retrying(lambda: read(self._request(url, body)))
        except httpx.TimeoutException:
            fault = f"gave no answer in {self._config.timeout:g} s"
        except httpx.HTTPStatusError as error:
            fault = str(error)
        except httpx.HTTPError as error:
            fault = f"cannot be reached ({self._shown(error)})"
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"answered wrongly ({'.'.join(map(str, first['loc'])) or 'reply'}: {first['msg']})"
        except ValueError as error:
            fault = f"answered wrongly ({self._shown(error)})"
        times = f", {attempts} times" if attempts > 1 else ""
        raise ServiceError(f"{self._what} at {url} {fault}{times}; once it works, run the command again")

    def _request(self, url: str, body: Any) -> Any:
        """Return the reply's JSON. Waiting for as long as the server asks uses up no attempt."""
        waited = 0.0
        while True:
            reply = self._client.request("GET" if body is None else "POST", url, json=body)
            if reply.is_success:
                return reply.json()
            status = reply.status_code
            fault = f"answered {status} {self._shown(reply.text)}"
            if status < 500 and status not in _PASSING_STATUSES:
                message = f"{self._what} at {url} {fault}; check its address and settings"
                raise Refused(message, status, reply.text)
            pause = _asked_pause(reply.headers) if self._config.retries else None
            if pause is None:
                raise httpx.HTTPStatusError(fault, request=reply.request, response=reply)
            waited += pause
            if waited > LONGEST_ASKED_WAIT_SECONDS:
                raise ServiceError(
                    f"{self._what} at {url} {fault}, and asks to wait {waited:,.0f} s in all, which is over "
                    f"{LONGEST_ASKED_WAIT_SECONDS:g} s; run the command again later, or raise its rate limit"
                )
            time.sleep(pause)

    def look(self, url: str) -> Any:
        """GET `url` once and briefly. Return its JSON, or None if the server has no such page.

        Raises `ServiceError` if the server is down, busy or locked, and so may answer another time.
        """
        try:
            reply = self._client.get(url, timeout=min(LOOK_SECONDS, self._config.timeout))
        except httpx.HTTPError as error:
            raise ServiceError(f"{self._what} at {url} cannot be reached ({self._shown(error)})") from None
        status = reply.status_code
        failing = reply.is_server_error and status != HTTPStatus.NOT_IMPLEMENTED
        if failing or status in (*_PASSING_STATUSES, *_LOCKED_STATUSES):
            raise ServiceError(f"{self._what} at {url} answered {status}")
        try:
            return reply.json() if reply.is_success else None
        except ValueError:
            return None

    def _shown(self, text: object) -> str:
        """Return `text` as one short line without the key, which some servers quote."""
        line = " ".join(str(text).split())
        return (line.replace(self._key, "***") if self._key else line)[:200]


def _asked_pause(headers: httpx.Headers) -> float | None:
    """Return the seconds that `Retry-After` asks for, as a number or as a date. None if it asks nothing."""
    asked = headers.get("Retry-After", "")
    if re.fullmatch(r"\d+(\.\d+)?", asked):
        return max(1.0, float(asked))
    until, now = parsedate_tz(asked), parsedate_tz(headers.get("Date", ""))
    try:
        # The server's own clock is used where it tells it, since ours may differ.
        return max(1.0, mktime_tz(until) - (mktime_tz(now) if now else time.time())) if until else None
    except (ValueError, OverflowError):  # no such year
        return None


def openai_base(url: str) -> str:
    """Return the URL below which an OpenAI-compatible server has `/models` and `/chat/completions`."""
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if urlsplit(base).path else f"{base}/v1"


def served_models(listing: Any, name: str | None = None) -> list[dict[str, Any]] | None:
    """Return what a reply of `/v1/models` says of the model `name`, or of all. None if it says nothing."""
    entries = listing.get("data") if isinstance(listing, dict) else None
    if not isinstance(entries, list):
        return None
    models = [
        {field: entry[field] for field in _MODEL_FIELDS if entry.get(field) is not None}
        for entry in entries
        if isinstance(entry, dict) and "id" in entry
    ]
    # A server of one model, such as llama.cpp's, answers to any name.
    if name is not None and len(models) > 1:
        models = [model for model in models if model["id"] == name]
    return sorted(models, key=lambda model: str(model["id"])) or None
