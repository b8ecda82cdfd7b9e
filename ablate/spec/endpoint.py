"""JSON over HTTP, for servers that a job needs. A fault is retried, and never passes for an answer."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from ablate.spec.address import LOOPBACK, resolve
from ablate.spec.config import EndpointConfig
from ablate.spec.errors import ServiceError, UserError

FIRST_PAUSE_SECONDS = 1.0  # doubled for each further attempt
LONGEST_PAUSE_SECONDS = 30.0
_PASSING_STATUSES = (408, 429)

T = TypeVar("T")


class Refused(ServiceError):
    """The server understood the request and will not serve it, so asking again would not help."""


class Endpoint:
    def __init__(self, what: str, config: EndpointConfig) -> None:
        """`what` names the server in messages, as in "the retriever"."""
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
        """POST `body`, or GET if it is None. `read` raises `ValueError` for a reply that is wrong."""
        attempts = self._config.retries + 1
        for attempt in range(attempts):
            if attempt:
                time.sleep(min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)))
            try:
                reply = self._client.request("GET" if body is None else "POST", url, json=body)
                if reply.is_success:
                    return read(reply.json())
                fault = f"answered {reply.status_code} {self._shown(reply.text)}"
                if reply.status_code < 500 and reply.status_code not in _PASSING_STATUSES:
                    raise Refused(f"{self._what} at {url} {fault}; check its address and settings")
            except httpx.TimeoutException:
                fault = f"gave no answer in {self._config.timeout:g} s"
            except httpx.HTTPError as error:
                fault = f"cannot be reached ({self._shown(error)})"
            except ValidationError as error:
                first = error.errors()[0]
                fault = f"answered wrongly ({'.'.join(map(str, first['loc'])) or 'reply'}: {first['msg']})"
            except ValueError as error:
                fault = f"answered wrongly ({self._shown(error)})"
        times = f", {attempts} times" if attempts > 1 else ""
        raise ServiceError(f"{self._what} at {url} {fault}{times}; once it works, run the command again")

    def _shown(self, text: object) -> str:
        """Some servers quote the key that they reject."""
        line = " ".join(str(text).split())
        return (line.replace(self._key, "***") if self._key else line)[:200]
