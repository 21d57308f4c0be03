"""A scripted HTTP server on 127.0.0.1, for injecting latency and faults."""

import json
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import sleep
from typing import Any

# With REPLY_JITTER set, requests and replies are each delayed by up to that many seconds. This finds the tests that
# depend on the order in which concurrent requests arrive.
_JITTER_SECONDS = float(os.environ.get("REPLY_JITTER", 0))
# The global generator would not do, since the code under test seeds it.
_random = random.Random()


def _jitter() -> None:
    sleep(_JITTER_SECONDS * _random.random() ** 2)


@dataclass(frozen=True)
class Received:
    path: str
    headers: Mapping[str, str]
    body: Any


@dataclass(frozen=True)
class Answer:
    # Bytes are sent as they are, and anything else as JSON.
    body: Any
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def serve(respond: Callable[[Received], Answer | None]) -> Iterator[str]:
    """Start a server and yield its URL. If `respond` returns None, the connection is dropped."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            _jitter()
            answer = respond(Received(self.path, {name.lower(): value for name, value in self.headers.items()}, body))
            _jitter()
            if answer is None:
                self.close_connection = True
                return
            content = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            headers = {"Content-Type": "application/json", "Content-Length": str(len(content)), **answer.headers}
            with suppress(ConnectionError):  # the client has timed out
                self.send_response(answer.status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
