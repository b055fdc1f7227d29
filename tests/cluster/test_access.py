"""Keys, TLS, CORS, request ids and the limits on clients, on real routers."""

import http.client
import json
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from certificates import make_certificate
from cluster import CHAT, PAGE, PATIENCE_S, TINY, Cluster, Json, free_port, launch, start, user, wait_for
from command import baton

ALICE, BOB, BOB_NEW, CAROL = (f"sk-{name}-0123456789abcdef" for name in ("alice", "bob", "bob-new", "carol"))
KEYS = f"# Tenants\n{ALICE}\n{BOB} salt=bob\n{BOB_NEW} salt=bob\n{CAROL} max-requests=1\n"
OPERATOR = "operator-key"
PAGE_ORIGIN = "https://app.example"
ENDLESS = user("Tell a story about the fox.", ignore_eos=True, n=8)


@pytest.fixture(scope="module")
def key_file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def guarded(key_file: Path) -> Iterator[Cluster]:
    flags = f"--api-key {OPERATOR} --api-key-file {key_file} --cors-origins http://other.example:3000,{PAGE_ORIGIN}"
    with start(f"{flags} --max-body-mib 1 --split always") as cluster:
        yield cluster
        assert "0123456789abcdef" not in cluster.log and OPERATOR not in cluster.log and "fox" not in cluster.log


@pytest.fixture(scope="module")
def keyless() -> Iterator[Cluster]:
    with start(f"--prefill 0 --cors-origins http://other.example:3000,{PAGE_ORIGIN}") as cluster:
        yield cluster


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def send(connection: socket.socket, line: str, headers: dict[str, object], body: bytes = b"") -> None:
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"{line} HTTP/1.1\r\n{fields}\r\n".encode() + body)


def post(connection: socket.socket, body: Json, key: str) -> None:
    data = json.dumps(body).encode()
    send(connection, f"POST {CHAT}", bearer(key) | {"Content-Length": len(data)}, data)


def receive(connection: socket.socket) -> tuple[int, http.client.HTTPMessage, Json]:
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read() or "{}")


def dial(port: int) -> socket.socket:
    return socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_S)


def exchange(cluster: Cluster, *request) -> tuple[int, http.client.HTTPMessage, Json]:
    with dial(cluster.port) as connection:
        send(connection, *request)
        return receive(connection)


def test_tenants_share_pages_only_with_themselves(guarded: Cluster) -> None:
    def cached(key: str, **fields: str) -> int:
        status, data = guarded.call(CHAT, user("Repeat: " + "fox owl " * PAGE, max_tokens=1, **fields), **bearer(key))
        assert status == 200, data
        return json.loads(data)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (ALICE, BOB, OPERATOR)] == [0, 0, 0]
    assert cached(ALICE) >= PAGE and cached(BOB_NEW) >= PAGE
    assert cached(ALICE, cache_salt="bob") == cached(BOB, cache_salt="bob") == cached(CAROL, cache_salt="bob") == 0
    assert cached(ALICE, cache_salt="bob") >= PAGE


def test_a_key_at_its_limit_holds_up_no_other(guarded: Cluster) -> None:
    short = user("Repeat: fox", max_tokens=1)
    with guarded.open(CHAT, ENDLESS | {"stream": True}, **bearer(CAROL)):
        with guarded.open(CHAT, short, **bearer(CAROL)) as refused:
            assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
            assert "this API key is at its limit of 1" in json.load(refused)["error"]["message"]
        assert guarded.call(CHAT, short, **{"x-api-key": ALICE})[0] == 200
        for announcement in ({"Content-Length": 10**6}, {"Content-Length": 9, "Expect": "100-continue"}):
            assert exchange(guarded, f"POST {CHAT}", bearer(CAROL) | announcement)[0] == 429
        status, fields, _ = exchange(guarded, f"POST {CHAT}", bearer(CAROL) | {"Content-Length": 8}, b"not JSON")
        assert (status, fields["Connection"]) == (429, None)
    wait_for(lambda: guarded.call(CHAT, short, **bearer(CAROL))[0] == 200, "the key to have room again")


@pytest.mark.parametrize(
    ("headers", "status", "words"),
    [
        ({"Content-Length": 1000}, 401, "API key"),
        ({"Content-Length": 1000} | bearer(ALICE[:-1]), 401, "API key"),
        ({"Content-Length": 2**20 + 1} | bearer(ALICE), 413, "limit of 1 MiB"),
        ({"Content-Length": 1000, "Content-Encoding": "gzip"} | bearer(ALICE), 415, "Content-Encoding"),
        ({"Content-Length": "many"} | bearer(ALICE), 400, "Content-Length"),
        ({"Cookie": "x" * 70_000}, 431, "limit of 64 KiB"),
    ],
)
def test_a_refusal_does_not_wait_for_the_body(guarded: Cluster, headers: Json, status: int, words: str) -> None:
    got, fields, body = exchange(guarded, f"POST {CHAT}", headers)
    assert got == status and words in body["error"]["message"]
    assert len(fields.get_all("x-request-id")) == 1 and fields["Connection"] == "close"


def test_a_client_that_sends_a_whole_refused_body_still_reads_the_refusal(guarded: Cluster) -> None:
    assert guarded.call(CHAT, b" " * 2**24)[0] == 401
    assert guarded.call(CHAT, b" " * 2**24, **bearer(ALICE))[0] == 413


def test_a_chunked_body_is_read_and_bounded(guarded: Cluster) -> None:
    pieces = [b'{"prompt":', b' "fox"}']
    assert guarded.call("/tokenize", iter(pieces), **bearer(ALICE))[0] == 200
    assert guarded.call("/tokenize", iter([*pieces, *[b" " * 2**16] * 16]), **bearer(ALICE))[0] == 413


def test_a_harmless_request_id_is_echoed_and_any_other_replaced(guarded: Cluster) -> None:
    def id_for(headers: Json) -> str:
        return exchange(guarded, "GET /v1/models", headers)[1]["x-request-id"]

    assert id_for({"X-Request-Id": "trace-1.a_b"}) == "trace-1.a_b"
    minted = [id_for({"X-Request-Id": bad}) for bad in ("", "a b", "<b>", "é", "a" * 129)] + [id_for({})]
    assert all(name.startswith("req_") for name in minted) and len(set(minted)) == len(minted)
    with guarded.open(CHAT, user("Repeat: fox", stream=True), **bearer(ALICE), **{"x-request-id": "s"}) as response:
        assert response.getheader("x-request-id") == "s"


def test_only_listed_origins_pass_a_preflight_and_read_replies(guarded: Cluster) -> None:
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    status, fields, _ = exchange(guarded, f"OPTIONS {CHAT}", {"Origin": PAGE_ORIGIN} | asking)
    assert (status, fields["Access-Control-Allow-Origin"], fields["Vary"]) == (204, PAGE_ORIGIN, "Origin")
    assert fields["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    assert "POST" in fields["Access-Control-Allow-Methods"]
    for key, expected in ((ALICE, 200), ("wrong", 401)):
        status, fields, _ = exchange(guarded, "GET /v1/models", {"Origin": PAGE_ORIGIN} | bearer(key))
        assert (status, fields["Access-Control-Allow-Origin"]) == (expected, PAGE_ORIGIN)
        assert "x-request-id" in fields["Access-Control-Expose-Headers"]
    for foreign in (PAGE_ORIGIN + ".example", PAGE_ORIGIN[:-1], "null"):
        status, fields, body = exchange(guarded, f"OPTIONS {CHAT}", {"Origin": foreign} | asking)
        assert status == 403 and "--cors-origins" in body["error"]["message"]
        assert "Access-Control-Allow-Origin" not in fields


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://foreign.example", "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, "origin_not_allowed"),
        ({"Origin": "http://localhost", "Host": "localhost", "Sec-Fetch-Site": "cross-site"}, "origin_not_allowed"),
        ({"Origin": "http://foreign.example", "Host": "foreign.example"}, "host_not_allowed"),
        ({"Host": "localhost.foreign.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.foreign.example:8000"}, "host_not_allowed"),
        ({"Host": "notlocalhost"}, "host_not_allowed"),
        ({"Origin": "http://LOCALHOST:8000", "Host": "localhost:8000"}, None),
        ({"Origin": "http://[::1]:8000", "Host": "[::1]:8000"}, None),
        ({"Origin": "https://proxy.example", "Host": "127.0.0.1", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "cross-site"}, None),
        ({"Host": "app.example:443"}, None),
        ({"Host": "baton.localhost"}, None),
    ],
)
def test_a_server_without_a_key_refuses_foreign_pages(keyless: Cluster, headers: dict[str, str], code: str) -> None:
    for path, body in (("/tokenize", {"prompt": "fox"}), ("/cluster", None), ("/", None)):
        status, data = keyless.call(path, body, **headers)
        assert status == (403 if code else 200)
        assert not code or json.loads(data)["error"]["code"] == code


def test_a_key_admits_any_host_but_no_foreign_origin(guarded: Cluster) -> None:
    assert guarded.call("/v1/models", Host="llm.example", **bearer(ALICE))[0] == 200
    assert guarded.call("/v1/models", Origin="https://foreign.example", **bearer(ALICE))[0] == 403


@pytest.mark.parametrize("program", ["baton up", "baton-router"])
@pytest.mark.parametrize("variable", ["BATON_API_KEY", "BATON_API_KEY_FILE"])
def test_an_empty_key_is_an_error(program: str, variable: str) -> None:
    with launch(*program.split(), "--model", TINY, "--port", 0, env={variable: ""}) as refused:
        assert refused.process.wait(PATIENCE_S) == 2 and f"{variable}: the value is empty" in refused.log


def test_ten_thousand_open_requests_fit_by_default(guarded: Cluster) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < 12_000:
        pytest.skip(f"a process may open only {most} files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    body = b'{"prompt": "fox"}'
    with ExitStack() as stack:
        connections = [stack.enter_context(dial(guarded.port)) for _ in range(10_000)]
        for connection in connections:
            send(connection, "POST /tokenize", bearer(ALICE) | {"Content-Length": len(body)}, body[:-1])
        assert guarded.ask(user("Repeat: fox")).text == "fox"
        for first in range(0, len(connections), 500):  # all at once would pass --max-requests
            for connection in connections[first : first + 500]:
                connection.sendall(body[-1:])
            assert all(c.recv(4096).startswith(b"HTTP/1.1 200") for c in connections[first : first + 500])


def test_a_cluster_with_tls_and_a_key_file_serves_only_https(key_file: Path, tmp_path: Path) -> None:
    certificate, key = make_certificate(tmp_path, "server")
    port, trust = free_port(), ssl.create_default_context(cafile=certificate)
    url = f"https://localhost:{port}"
    flags = ["--port", port, "--prefill", 0, "--kv-tokens", 32768, "--api-key-file", key_file]
    with launch("baton", "up", "--model", TINY, *flags, "--tls-cert", certificate, "--tls-key", key) as cluster:
        wait_for(lambda: "ready at https://" in cluster.log, "the cluster")
        secure = openai.DefaultHttpxClient(verify=trust, trust_env=False)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=ALICE, max_retries=0, http_client=secure)
        chunks = client.chat.completions.create(model=str(TINY), stream=True, temperature=0, **user("Repeat: fox owl"))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "fox owl"
        large = secure.post(f"{url}/tokenize", json={"prompt": "fox " * 100_000}, headers=bearer(BOB)).json()
        assert len(large["tokens"]) == large["count"] >= 100_000
        assert secure.post(url + CHAT, content=b" " * 2**23).status_code == 401

        def n_requests() -> int:
            return secure.get(f"{url}/cluster", headers=bearer(BOB)).json()["requests"]

        for stream in (False, True):
            with trust.wrap_socket(dial(port), server_hostname="localhost") as leaving:
                post(leaving, ENDLESS | {"stream": stream, "n": 64}, ALICE)
                wait_for(n_requests, "the request")
            wait_for(lambda: not n_requests(), "the router to notice that the client left")
        with pytest.raises((ConnectionError, http.client.BadStatusLine)):
            exchange(Cluster(port, cluster.process, cluster.log_path), "GET /health", {})

        asking = ["--url", url, "--api-key", BOB]
        trusting = {"SSL_CERT_FILE": str(certificate)}
        assert "decode" in baton("status", *asking, env=trusting).stdout
        assert "owl" in baton("chat", *asking, input="Repeat: owl\n", env=trusting).stdout
        assert "certificate" in baton("status", *asking, env={}).stderr
        cluster.process.terminate()
        assert cluster.process.wait(PATIENCE_S) == 0


def test_a_cluster_does_not_start_with_access_half_set_up(tmp_path: Path) -> None:
    certificate, key = make_certificate(tmp_path, "server")
    _, other_key = make_certificate(tmp_path, "other")
    locked_certificate, locked_key = make_certificate(tmp_path, "locked", "-passout", "pass:secret")
    for flags, words in [
        (["--tls-cert", certificate], "--tls-cert and --tls-key go together"),
        (["--tls-cert", tmp_path / "absent", "--tls-key", key], "absent: No such file"),
        (["--tls-cert", key, "--tls-key", certificate], "cannot read a PEM certificate"),
        (["--tls-cert", certificate, "--tls-key", other_key], "does not belong to"),
        (["--tls-cert", locked_certificate, "--tls-key", locked_key], "passphrase"),
        (["--api-key-file", tmp_path / "absent"], "absent"),
        (["--api-key-file", certificate], "line 1"),
        (["--cors-origins", PAGE_ORIGIN + "/"], "without a path"),
    ]:
        result = baton("up", "--model", TINY, "--port", 0, "--prefill", 0, "--kv-tokens", 4096, *flags)
        assert result.returncode != 0 and words in result.stderr, result.stderr
