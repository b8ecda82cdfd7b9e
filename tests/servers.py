"""Servers on loopback, in threads of the test's own process."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def scripted(answer):
    """`answer(path, body, headers)` gives JSON, bytes, or a status, one of these and perhaps headers.

    Yields the URL.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            reply = answer(self.path, body, self.headers)
            status, content, *headers = reply if isinstance(reply, tuple) else (200, reply)
            with suppress(OSError):  # the client may have stopped waiting
                self.send_response_only(status)
                for name, value in dict(*headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        do_GET = do_HEAD = do_POST

        def log_message(self, *_):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url
