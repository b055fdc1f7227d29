"""Starts a real cluster with `baton up`, and talks to it over HTTP.

BATON_BUILD names the build folder (build/ by default). BATON_TEST_FLAGS is added to every `baton up`, as in
BATON_TEST_FLAGS='--device cuda'.
"""

import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from namespaces import Host

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("BATON_BUILD", ROOT / "build")).resolve() / "bin"
DATA = ROOT / "tests/data"
TINY = DATA / "tiny-v3"
PAGE = 64
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# One worker with every optimisation off: what all other routes must equal, bit for bit.
PLAIN = "--prefill 0 --prefix-cache off --graphs off --draft-tokens 0 --threads 1"
PATIENCE_S = 120
# Below the ports that Linux hands out, and apart from those of tests in other processes, so none is taken before use.
FIRST_PORT = 10000 + os.getpid() % 100 * 200
OWN_PORTS = cycle(range(FIRST_PORT, FIRST_PORT + 200))

Json = dict[str, Any]


def free_port() -> int:
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(OWN_PORTS))):
            return port


def wait_for(condition: Callable[[], Any], what: str, pause_s: float = 0.02) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return result


def at_once(job: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(job, items))


def user(text: str, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], **fields}


def golden(*kinds: str) -> list[Json]:
    """tiny-v3's cases, as transformers answered them, whose names start with one of `kinds`."""
    return [case for case in json.loads((TINY / "golden.json").read_text()) if case["name"].startswith(kinds or "")]


@dataclass
class Answer:
    """The first choice of a reply, streamed or not. Equal answers have the same tokens, scores, text and ending."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    text: str = ""
    finish: str | None = None
    prompt_ids: list[int] = field(default_factory=list, compare=False)
    usage: Json = field(default_factory=dict, compare=False)
    prefill: str | None = field(default=None, compare=False)
    decode: str | None = field(default=None, compare=False)

    def add(self, body: Json) -> None:
        assert "error" not in body, body
        self.usage = body.get("usage") or self.usage
        self.prompt_ids = body.get("prompt_token_ids") or self.prompt_ids
        for choice in (c for c in body["choices"] if c["index"] == 0):
            self.ids += choice.get("token_ids") or []
            self.text += choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
            self.finish = choice.get("finish_reason") or self.finish
            scores = choice.get("logprobs") or {}
            self.logprobs += scores.get("token_logprobs") or []
            self.top_logprobs += [sorted(top.values(), reverse=True) for top in scores.get("top_logprobs") or [] if top]
            for entry in scores.get("content") or []:
                self.logprobs.append(entry["logprob"])
                self.top_logprobs.append([top["logprob"] for top in entry["top_logprobs"]])

    @property
    def cached(self) -> int:
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def drafts(self) -> tuple[int, int]:
        """Accepted and rejected."""
        details = self.usage["completion_tokens_details"]
        return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def events(response: http.client.HTTPResponse) -> Iterator[Json]:
    for line in response:
        if line.strip() == b"data: [DONE]":
            return
        if line.startswith(b"data:"):
            yield json.loads(line[5:])
    raise AssertionError("the stream ended without [DONE]")


@dataclass
class Cluster:
    port: int
    process: subprocess.Popen
    log_path: Path
    host: Host | None = None  # where it runs, and is called from

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @contextmanager
    def open(self, path: str, body: Json | bytes | None = None, **headers: str) -> Iterator[http.client.HTTPResponse]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        try:
            with self.host.entered() if self.host else nullcontext():
                connection.connect()
            connection.request(
                "GET" if data is None else "POST", path, data, {"Content-Type": "application/json"} | headers
            )
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()

    def call(self, path: str, body: Json | bytes | None = None, **headers: str) -> tuple[int, bytes]:
        with self.open(path, body, **headers) as response:
            return response.status, response.read()

    def json(self, path: str, body: Json | None = None) -> Json:
        status, data = self.call(path, body, **self.credentials)
        assert status == 200, data
        return json.loads(data)

    @property
    def credentials(self) -> dict[str, str]:
        words = self.process.args
        return {"Authorization": f"Bearer {words[words.index('--api-key') + 1]}"} if "--api-key" in words else {}

    def ask(self, request: Json, on_chunk: Callable[[Answer], None] = lambda _: None, **fields: Any) -> Answer:
        """A chat or completion request, greedy unless it says otherwise."""
        body = {"temperature": 0, "max_tokens": 1024, "return_token_ids": True} | request | fields
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        with self.open(CHAT if "messages" in body else COMPLETIONS, body, **self.credentials) as response:
            assert response.status == 200, response.read()
            answer = Answer(prefill=response.getheader("x-baton-prefill"), decode=response.getheader("x-baton-decode"))
            for chunk in events(response) if body.get("stream") else [json.load(response)]:
                answer.add(chunk)
                on_chunk(answer)
        return answer

    def workers(self, role: str = "") -> list[Json]:
        return [w for w in self.json("/cluster")["workers"] if w["state"] == "ready" and role in ("", w["role"])]

    def is_ready(self, n_workers: int) -> bool:
        assert self.process.poll() is None, f"exited with {self.process.returncode}"
        with suppress(ConnectionError):
            return self.call("/ready")[0] == 200 and len(self.workers()) == n_workers
        return False

    def wait_until_clean(self) -> None:
        def idle(worker: Json) -> bool:
            pages = worker["pages"]
            return not worker["requests"] and not pages["held"] and pages["free"] + pages["cached"] == pages["total"]

        wait_for(lambda: all(map(idle, self.workers())), "workers with no requests and no held pages")


@contextmanager
def launch(
    program: str, *arguments: object, port: int = 0, env: dict[str, str] | None = None, host: Host | None = None
) -> Iterator[Cluster]:
    """Runs one of the four programs, and afterwards kills it and its children. A failure gets the end of its log."""
    with tempfile.NamedTemporaryFile() as log:
        command = [str(word) for word in (*(host.prefix if host else ()), BIN / program, *arguments)]
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (env or {}), start_new_session=True
        )
        cluster = Cluster(port, process, Path(log.name), host)
        try:
            yield cluster
        except Exception as error:
            error.add_note(f"{' '.join(command)}\n{cluster.log[-3000:]}")
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def start(flags: str = "", model: Path | str = TINY, env: dict[str, str] | None = None) -> Iterator[Cluster]:
    """A ready cluster. Afterwards it must hold no request or page, and must exit cleanly on SIGTERM."""
    port = free_port()
    words = f"--prefill 1 --decode 1 --kv-tokens 32768 {os.environ.get('BATON_TEST_FLAGS', '')} {flags}".split()
    last = dict(pairwise(words))
    with launch("baton", "up", "--model", model, "--port", port, *words, port=port, env=env) as cluster:
        dp = last.get("--dp", 1)
        n_workers = int(last["--prefill"]) * int(last.get("--prefill-dp", dp)) + int(last["--decode"]) * int(dp)
        wait_for(lambda: cluster.is_ready(n_workers), "the cluster")
        yield cluster
        if cluster.process.poll() is None:
            cluster.wait_until_clean()
            cluster.process.terminate()
        assert cluster.process.wait(PATIENCE_S) == 0
