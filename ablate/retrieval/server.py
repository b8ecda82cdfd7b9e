"""Serves any retriever through Search-R1's `POST /retrieve`."""

import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ablate.retrieval import config
from ablate.spec.errors import UserError, one_line
from ablate.spec.schema import validate

MAX_BODY_BYTES = 16 << 20
MAX_QUERIES = 4096
SILENT_CLIENT_SECONDS = 60


class _Request(BaseModel):
    queries: list[Annotated[str, Field(max_length=config.MAX_QUERY_CHARACTERS)]] = Field(
        max_length=MAX_QUERIES
    )
    topk: config.TopK | None = None
    return_scores: bool = False


class RetrievalServer(ThreadingHTTPServer):
    request_queue_size = 256  # every rank of every run may connect at once

    def __init__(
        self, host: str, port: int, retriever: config.Retriever, top_k: int, holds: Any = None
    ) -> None:
        """Bind the port. `holds` is the answer to `GET /identity`, and enters the ids of clients' results."""
        super().__init__((host, port), _Handler)
        self.holds = holds
        self._retriever, self._top_k = retriever, top_k
        self._searching = threading.Lock()  # neither a tokenizer nor a GPU is shared well

    def answer(self, request: _Request) -> dict[str, Any]:
        with self._searching:
            results = self._retriever.search(request.queries, request.topk or self._top_k)
        return {"result": [[_as_json(p, request.return_scores) for p in found] for found in results]}


class _Handler(BaseHTTPRequestHandler):
    server: RetrievalServer
    timeout = SILENT_CLIENT_SECONDS

    def do_GET(self) -> None:
        if self.path == "/health":
            self._send(HTTPStatus.OK, {"status": "ok"})
        elif self.path == config.IDENTITY_PATH:
            self._send(HTTPStatus.OK, {config.IDENTITY_FIELD: self.server.holds})
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "use POST /retrieve or GET /health")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self._refuse(HTTPStatus.LENGTH_REQUIRED, "give a Content-Length")
        if len(length) > 18 or int(length) > MAX_BODY_BYTES:
            return self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {MAX_BODY_BYTES} bytes")
        body = self.rfile.read(int(length))
        if self.path != "/retrieve":
            return self._refuse(HTTPStatus.NOT_FOUND, "use POST /retrieve or GET /health")
        try:
            request = validate(_Request, json.loads(body))
        except (ValueError, RecursionError, UserError) as error:
            message = one_line(error)  # it may quote a value of any length, and ends in the reason
            shown = message if len(message) < 200 else f"{message[:60]} ... {message[-120:]}"
            return self._refuse(HTTPStatus.BAD_REQUEST, shown)
        try:
            answer = self.server.answer(request)
        except Exception as error:
            return self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, one_line(error))
        return self._send(HTTPStatus.OK, answer)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing but faults: a study sends millions of requests."""

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self.log_error("%d %s", status, reason)
        self._send(status, {"error": reason})

    def _send(self, status: HTTPStatus, content: Any) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _as_json(passage: config.Passage, scored: bool) -> dict[str, Any]:
    document = {"id": passage.id, "contents": passage.contents}
    return {"document": document, "score": passage.score} if scored else document
