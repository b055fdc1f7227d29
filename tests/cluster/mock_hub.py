"""A model hub on loopback, with one repository and the faults that real ones have."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

NAME, COMMIT = "owner/model", "a" * 40
PAGE_SIZE = 4


@dataclass
class Seen:
    path: str
    range: str | None
    authorization: str | None


@dataclass
class Hub:
    files: dict[str, bytes]
    url: str = ""
    commit: str = COMMIT
    branch: str = "main"  # the one that names it
    seen: list[Seen] = field(default_factory=list)
    # For each file, what goes wrong with its next requests: a status, a RateLimit, or a word that `send_file` knows.
    faults: dict[str, list[str | int]] = field(default_factory=dict)
    token: str | None = None  # makes the repository gated
    redirects: dict[str, str] = field(default_factory=dict)  # from a file's name to a URL
    listed_sizes: dict[str, int] = field(default_factory=dict)
    paused: threading.Event = field(default_factory=threading.Event)
    go_on: threading.Event = field(default_factory=threading.Event)

    def requests_for(self, name: str) -> list[Seen]:
        return [request for request in self.seen if request.path.endswith("/" + name)]

    def describe(self, name: str) -> dict:
        data = self.files[name]
        entry = {"type": "file", "path": name, "size": self.listed_sizes.get(name, len(data))}
        if name.endswith(".safetensors"):
            return entry | {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status: int, body: bytes = b"", headers: dict | None = None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        hub.seen.append(Seen(url.path, self.headers["Range"], self.headers["Authorization"]))
        name = url.path.removeprefix(f"/{NAME}/resolve/{hub.commit}/")
        folder, _, revision = url.path.rpartition("/")
        if folder == f"/api/models/{NAME}/revision" and unquote(revision) in (hub.branch, hub.commit):
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif folder == f"/api/models/{NAME}/revision":
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif url.path == f"/api/models/{NAME}/tree/{hub.commit}":
            self.send_listing(hub, dict(parse_qsl(url.query)))
        elif name not in hub.files:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        elif name in hub.redirects:
            self.reply(302, headers={"Location": hub.redirects[name]})
        else:
            with suppress(ConnectionError):
                self.send_file(hub, hub.files[name], hub.faults[name].pop(0) if hub.faults.get(name) else None)

    def send_listing(self, hub: Hub, query: dict[str, str]):
        names = sorted(name for name in hub.files if "/" not in name or query.get("recursive") == "true")
        start = int(query.get("cursor", 0))
        end = start + PAGE_SIZE
        more = {"Link": f'<{hub.url}{urlsplit(self.path).path}?{urlencode(query | {"cursor": end})}>; rel="next"'}
        page = [hub.describe(name) for name in names[start:end]]
        self.reply(200, json.dumps(page).encode(), more if end < len(names) else {})

    def send_file(self, hub: Hub, data: bytes, fault: str | int | None):
        if isinstance(fault, str) and ";" in fault:
            return self.reply(429, b"too many requests", {"RateLimit": fault})
        if isinstance(fault, int):
            return self.reply(fault, b"an error page", {"Retry-After": 0})
        start = 0 if fault == "no ranges" else int((self.headers["Range"] or "bytes=0-")[6:-1])
        body = data[start:] + (b"more" if fault == "long" else b"")
        if fault == "damaged":
            body = body[:-1] + bytes([body[-1] ^ 1])
        headers = {"Content-Length": len(body), "Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        self.reply(206 if start else 200, body[: len(body) // 2], headers)
        if fault == "pause":
            hub.paused.set()
            hub.go_on.wait()
        if fault != "cut":
            self.wfile.write(body[len(body) // 2 :])


@contextmanager
def serve(files: dict[str, bytes]) -> Iterator[Hub]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = Hub(files, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.hub
        finally:
            server.hub.go_on.set()
            server.shutdown()
