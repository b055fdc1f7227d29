"""Fetching images, from a TLS server on loopback."""

import json
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from certificates import make_certificate
from cluster import CHAT, TINY, Cluster, user, wait_for
from command import baton
from pictures import WIDE, image, lone_router, refusal


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self, status: int, body: bytes = b"", **headers: object):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.paths.append(self.path)
        action, _, argument = self.path[1:].partition("?")
        if action == "wide.png":
            self.answer(200, WIDE)
        elif action == "redirect":
            self.answer(302, b"moved", Location=argument)
        elif action == "silent":
            self.rfile.read()
            self.server.paths.append("hung up")
        elif action == "endless":
            self.answer(200, **{"Content-Length": 1 << 40})
            while True:
                self.wfile.write(bytes(1 << 20))
        else:
            self.answer(404)


class Site(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, certificate: os.PathLike, key: os.PathLike) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.certificate, self.paths, self.host = certificate, [], f"localhost:{self.server_port}"

    def request(self, *paths: str):
        return user([image(f"https://{self.host}{path}") for path in paths])

    def router(self, *flags: object) -> AbstractContextManager[Cluster]:
        """It may also fetch from 127.0.0.1, which the certificate does not name."""
        hosts = f"{self.host},127.0.0.1:{self.server_port}"
        return lone_router(
            "--image-hosts", hosts, *flags, env={"SSL_CERT_FILE": str(self.certificate), "no_proxy": "*"}
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    with Site(*make_certificate(tmp_path_factory.mktemp("site"), "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def router(site: Site) -> Iterator[Cluster]:
    with site.router("--max-body-mib", 1, "--image-timeout", 600) as launched:
        yield launched


def test_a_url_gives_the_same_prompt_as_its_file(site: Site, router: Cluster) -> None:
    wanted = router.json("/tokenize", user([image(WIDE)] * 2))
    assert router.json("/tokenize", site.request("/wide.png", "/redirect?" * 3 + "/wide.png")) == wanted
    block = {"type": "image", "source": {"type": "url", "url": f"https://{site.host}/wide.png?sign=a%2Fb+c"}}
    assert router.json("/v1/messages/count_tokens", user([block] * 2))["input_tokens"] == wanted["count"]
    assert site.paths[-1] == "/wide.png?sign=a%2Fb+c"
    assert refusal(router, CHAT, site.request("/wide.png"), 503)["code"] == "no_worker"


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/absent?secret", "status 404"),
        ("/endless?secret", "--max-body-mib"),
        ("/redirect?" * 4 + "/wide.png", "more than 3 times"),
        ("/redirect?http://localhost:{port}/wide.png", "redirects: only well-formed https"),
        ("/redirect?https://127.0.0.1:{port}/wide.png", "certificate"),
    ],
)
def test_a_fetch_that_fails_names_the_image(site: Site, router: Cluster, path: str, words: str) -> None:
    error = refusal(router, CHAT, site.request("/wide.png", path.format(port=site.server_port)))
    assert error["param"] == "messages[0].content[1]" and words in error["message"]
    assert "secret" not in error["message"] + router.log


def test_an_unlisted_host_is_never_dialled(site: Site, router: Cluster) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        url = f"https://localhost:{unlisted.getsockname()[1]}/wide.png"
        for request in (user([image(url)]), site.request(f"/redirect?{url}")):
            assert "not among this server's --image-hosts" in refusal(router, CHAT, request)["message"]
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()


def test_silent_hosts_hold_nobody_up_and_are_left_when_their_clients_leave(site: Site, router: Cluster) -> None:
    body, n_clients = json.dumps(site.request("/silent")), 20
    site.paths.clear()
    with ExitStack() as clients:
        for _ in range(n_clients):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", router.port)))
            client.sendall(
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        wait_for(lambda: site.paths.count("/silent") == n_clients, "the fetches")
        assert router.json("/tokenize", site.request("/wide.png"))["count"] > 10
    wait_for(lambda: site.paths.count("hung up") == n_clients, "the router to hang up")


def test_time_and_memory_are_bounded(site: Site) -> None:
    with site.router("--image-timeout", 1) as router:
        assert "--image-timeout" in refusal(router, CHAT, site.request("/silent"))["message"]
    with site.router("--image-memory-mib", 64, "--max-body-mib", 65, "--image-timeout", 600) as router:
        assert refusal(router, CHAT, site.request("/endless"), 503)["code"] == "overloaded"
        assert refusal(router, CHAT, site.request("/wide.png"), 503)["code"] == "no_worker"


def test_a_bad_list_of_hosts_stops_the_start() -> None:
    result = baton("up", "--model", TINY, "--prefill", 0, "--port", 0, "--image-hosts", "https://localhost/")
    assert result.returncode == 1 and '--image-hosts: "https://localhost/" is not HOST' in result.stderr
