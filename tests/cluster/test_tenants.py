"""What keys share, and what each may see, on a real cluster."""

import json
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path

import pytest
from cluster import CHAT, COMPLETIONS, PAGE, PATIENCE_S, Cluster, Json, events, start, user, wait_for
from pictures import MODEL, WIDE, claiming, image, lone_router
from scrape import Scrape

QUIET, GREEDY, LIMITED, ADMIN = (f"sk-{name}-0123456789abcdef" for name in ("quiet", "greedy", "limited", "admin"))
KEYS = f"{QUIET}\n{GREEDY} name=greedy\n{LIMITED} name=limited max-requests=2\n{ADMIN} operator\n"
MAX_REQUESTS, MAX_BATCH = 32, 4
STORY = {"prompt": "Tell a story", "seed": 1, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_text(KEYS)
    limits = f"--max-requests {MAX_REQUESTS} --max-batch {MAX_BATCH} --kv-tokens {128 * PAGE} --max-buffered-mib 64"
    with start(f"--api-key flag-key --api-key-file {path} {limits} --split always --threads 1") as cluster:
        yield cluster
        assert "0123456789abcdef" not in cluster.log and "flag-key" not in cluster.log


def read(cluster: Cluster, key: str, path: str, body: Json | None = None, **headers: str) -> Json:
    status, data = cluster.call(path, body, **{"x-api-key": key}, **headers)
    assert status == 200, data
    return json.loads(data)


@contextmanager
def flooding(cluster: Cluster) -> Iterator[Iterator[Json]]:
    """More choices than the router has places, none of which ends for a long time."""
    flood = STORY | {"n": 2 * MAX_REQUESTS, "max_tokens": 7000, "stream": True, "priority": -1000}
    with cluster.open(COMPLETIONS, flood, **{"x-api-key": GREEDY, "x-request-id": "flood"}) as response:
        assert response.status == 200
        yield events(response)
    cluster.wait_until_clean()


def test_a_flood_neither_shuts_out_nor_holds_up_another_key(shared: Cluster) -> None:
    wanted = read(shared, QUIET, COMPLETIONS, STORY | {"max_tokens": 8, "n": 3})["choices"]
    with flooding(shared) as chunks:
        assert shared.workers("decode")[0]["requests"] == MAX_REQUESTS
        assert shared.call(COMPLETIONS, STORY, **{"x-api-key": GREEDY})[0] == 429
        assert read(shared, QUIET, COMPLETIONS, STORY | {"max_tokens": 8, "n": 3})["choices"] == wanted
        (flood,) = read(shared, GREEDY, "/activity")["running"]
        assert flood["completion_tokens"] < 7000, "it waited for one of the flood's choices to end"
        assert next(chunks)["choices"]
        wait_for(lambda: shared.workers("decode")[0]["preemptions"], "a preemption to be reported")


def test_what_a_key_keeps_of_its_json_counts_and_leaves_memory_for_others(shared: Cluster) -> None:
    """Each body has 0.4 MB, and keeps 29 MiB of the router's 64."""
    tool = {"function": {"name": "f", "parameters": {"examples": [{}] * 110_000}}}
    heavy = user("Repeat: fox", tools=[tool], ignore_eos=True, stream=True, n=8)
    with shared.open(CHAT, heavy, **{"x-api-key": GREEDY}) as first:
        assert first.status == 200, first.read()
        status, data = shared.call(CHAT, heavy, **{"x-api-key": GREEDY})
        assert (status, json.loads(data)["error"]["code"]) == (503, "overloaded")
        assert read(shared, QUIET, CHAT, heavy | {"stream": False, "n": 1, "max_tokens": 1})["choices"]
    shared.wait_until_clean()


def test_choices_that_wait_for_a_place_count_as_memory(shared: Cluster) -> None:
    """A body of 100 bytes keeps megabytes, so a burst of them would otherwise have no bound."""
    request = STORY | {"n": 4096, "max_tokens": 7000, "stream": True}
    with shared.open(COMPLETIONS, request, **{"x-api-key": LIMITED}) as response:
        assert response.status == 200
        assert Scrape(shared)("baton_http_body_bytes") > 4096 * 1000
    shared.wait_until_clean()


def test_a_key_leaves_connections_for_others(tmp_path: Path) -> None:
    def begin_request(key: str) -> bytes:
        """The first line of the answer to a head whose body never comes."""
        connection = held.enter_context(socket.create_connection(("127.0.0.1", router.port), PATIENCE_S))
        head = f"POST /tokenize HTTP/1.1\r\nHost: h\r\nx-api-key: {key}\r\nContent-Length: 9\r\nExpect: 100-continue"
        connection.sendall(f"{head}\r\n\r\n".encode())
        return held.enter_context(connection.makefile("rb")).readline().split()[1]

    (tmp_path / "keys").write_text(KEYS)
    with lone_router("--api-key-file", tmp_path / "keys", "--max-connections", 20) as router, ExitStack() as held:
        assert [begin_request(GREEDY) for _ in range(20)].count(b"100") in (16, 17)
        assert begin_request(QUIET) == b"100"


def test_a_key_leaves_image_memory_for_others(tmp_path: Path) -> None:
    """The photos claim 52 of the 64 MiB. They are refused as damaged only once they have got their memory."""
    model = shutil.copytree(MODEL, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 32000
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "keys").write_text(KEYS)
    endless = user([image(WIDE)], ignore_eos=True, stream=True)
    photos = user([image(claiming(4032, 3024)), image(claiming(3072, 2048))], max_tokens=1)
    flags = f"--prefill 0 --threads 1 --image-memory-mib 64 --api-key flag-key --api-key-file {tmp_path}/keys"
    with start(flags, model) as cluster, cluster.open(CHAT, endless, **{"x-api-key": GREEDY}) as first:
        assert first.status == 200, first.read()
        assert [cluster.call(CHAT, photos, **{"x-api-key": key})[0] for key in (GREEDY, QUIET)] == [503, 400]


def test_a_request_past_its_keys_limit_is_served_in_parts(shared: Cluster) -> None:
    request = STORY | {"n": 7, "max_tokens": 20}
    whole = read(shared, LIMITED, COMPLETIONS, request)["choices"]
    assert whole == read(shared, QUIET, COMPLETIONS, request)["choices"]
    running: set[int] = set()
    with shared.open(COMPLETIONS, request | {"stream": True}, **{"x-api-key": LIMITED}) as response:
        for choice in (chunk["choices"][0] for chunk in events(response)):
            running.add(choice["index"])
            assert len(running) <= 2
            if choice["finish_reason"]:
                running.remove(choice["index"])


def test_a_key_sees_only_its_own_requests_and_the_log_names_its_tenant(shared: Cluster) -> None:
    def seen_by(key: str) -> set[str]:
        activity = read(shared, key, "/activity")
        return {request["tenant"] for name in ("running", "recent", "slowest") for request in activity[name]}

    quiet = f"key-{sha256(QUIET.encode()).hexdigest()[:8]}"
    read(shared, QUIET, COMPLETIONS, STORY, **{"x-request-id": "mine"})
    with flooding(shared):
        assert (seen_by(QUIET), seen_by(GREEDY)) == ({quiet}, {"greedy"})
        assert seen_by(ADMIN) >= {quiet, "greedy"}
    wait_for(lambda: f'"id":"mine","tenant":"{quiet}"' in shared.log, "the request's line")


def test_worker_addresses_need_an_operators_key(shared: Cluster) -> None:
    for key, is_operator in ((QUIET, False), ("", False), (ADMIN, True), ("flag-key", True)):
        for path in ("/cluster", "/metrics"):
            status, data = shared.call(path, **{"x-api-key": key})
            assert status == (200 if key or path == "/metrics" else 401)
            assert (b"127.0.0.1:" in data) == is_operator, (key, path)
