"""An OpenAI-compatible server on loopback, whose replies a test writes."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cluster import Json

CUT = object()  # in a stream: drop the connection here

# Given a request's number and body: a status with its JSON, or a stream's pieces (JSON for an event, or raw bytes).
Script = Callable[[int, Json], tuple[int, Json] | Iterable[object]]


@dataclass
class Seen:
    path: str
    body: Json
    authorization: str | None


@dataclass
class Server:
    script: Script
    url: str = ""
    models: list[str] = field(default_factory=lambda: ["first", "second"])
    seen: list[Seen] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    closing: threading.Event = field(default_factory=threading.Event)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_json(self, status: int, body: Json):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_stream(self, pieces: Iterable[object]):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            if piece is CUT:
                self.close_connection = True
                return
            data = piece if isinstance(piece, bytes) else f"data: {json.dumps(piece)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.send_json(200, {"data": [{"id": name} for name in self.server.mock.models]})

    def do_POST(self):
        mock, body = self.server.mock, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock.lock:
            number = len(mock.seen)
            mock.seen.append(Seen(self.path, body, self.headers["Authorization"]))
        answer = mock.script(number, body)
        if isinstance(answer, tuple):
            self.send_json(*answer)
        else:
            self.send_stream(answer)


class Listener(ThreadingHTTPServer):
    request_queue_size = 4096


@contextmanager
def serve(script: Script) -> Iterator[Server]:
    with Listener(("127.0.0.1", 0), Handler) as listener:
        listener.mock = Server(script, f"http://127.0.0.1:{listener.server_port}")
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield listener.mock
        finally:
            listener.mock.closing.set()
            listener.shutdown()
