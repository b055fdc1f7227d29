"""Real workers are killed, frozen and drained in the middle of replies, which must not change."""

import json
import os
import signal
from collections.abc import Callable, Iterator

import pytest
from cluster import CHAT, PLAIN, Answer, Cluster, at_once, events, start, user, wait_for
from strikes import ask_and_signal, count, pids_of

STORY = user("Tell a story about the fox.", ignore_eos=True, max_tokens=600, logprobs=True, top_logprobs=2)
SAMPLED = {"temperature": 1, "seed": 3, "presence_penalty": 0.5}
ANIMALS = {"type": "array", "minItems": 80, "maxItems": 80, "items": {"enum": ["fox", "owl", "hare"]}}
LIST = {"type": "object", "properties": {"seen": ANIMALS}, "required": ["seen"], "additionalProperties": False}
REQUESTS = {
    "greedy": STORY,
    "sampled": STORY | SAMPLED,
    "schema": user("Repeat: fox", response_format={"type": "json_schema", "json_schema": {"name": "l", "schema": LIST}})
    | SAMPLED,
}
TOOL_CALLS = user(
    "Repeat: fox",
    tools=[{"type": "function", "function": {"name": "log", "strict": True, "parameters": LIST}}],
    tool_choice={"type": "function", "function": {"name": "log"}},
    n=3,
    max_tokens=1500,
    stream=True,
    **SAMPLED,
)
N_WORKERS = 3


def arguments_of(cluster: Cluster, on_route: Callable[[str], None] = lambda _: None) -> list[str]:
    """Each choice's tool call. `on_route` is told the decode worker once a call is half written."""
    texts, told = [""] * TOOL_CALLS["n"], False
    with cluster.open(CHAT, TOOL_CALLS) as response:
        for choice in (choice for chunk in events(response) for choice in chunk["choices"]):
            for call in choice["delta"].get("tool_calls") or []:
                texts[choice["index"]] += call["function"].get("arguments") or ""
            if len(texts[0]) > 20 and not told:
                on_route(response.getheader("x-baton-decode"))
                told = True
    return texts


@pytest.fixture(scope="module")
def expected() -> dict[str, Answer | list[str]]:
    with start(PLAIN) as plain:
        return {name: plain.ask(request) for name, request in REQUESTS.items()} | {"tools": arguments_of(plain)}


@pytest.fixture(scope="module")
def shared() -> Iterator[Cluster]:
    with start("--decode 2 --split always --draft-tokens 2 --threads 1") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared: Cluster) -> Iterator[Cluster]:
    yield shared
    wait_for(lambda: shared.is_ready(N_WORKERS), "the workers to be back")
    shared.wait_until_clean()


@pytest.mark.parametrize("name", REQUESTS)
def test_a_killed_workers_reply_goes_on_with_the_same_bits(cluster: Cluster, expected: dict, name: str) -> None:
    assert ask_and_signal(cluster, REQUESTS[name], signal.SIGKILL)[0] == expected[name]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_half_written_tool_calls_go_on(cluster: Cluster, expected: dict, number: signal.Signals) -> None:
    pids = pids_of(cluster)
    assert arguments_of(cluster, lambda worker: os.kill(pids[worker], number)) == expected["tools"]
    assert [len(json.loads(text)["seen"]) for text in expected["tools"]] == [80] * 3


def test_a_frozen_worker_is_left_and_comes_back_empty(cluster: Cluster, expected: dict) -> None:
    n_lost = count(cluster, "lost_workers")
    answer, pid = ask_and_signal(cluster, REQUESTS["sampled"], signal.SIGSTOP)
    os.kill(pid, signal.SIGCONT)
    assert answer == expected["sampled"]
    assert count(cluster, "lost_workers") > n_lost


def test_a_draining_worker_hands_over_its_replies_with_their_kv(cluster: Cluster, expected: dict) -> None:
    names = ["greedy", "sampled"] * 4
    n_moved, n_lost = count(cluster, "moved_replies"), count(cluster, "lost_workers")

    def ask(index: int) -> Answer:
        request = REQUESTS[names[index]]
        return cluster.ask(request) if index else ask_and_signal(cluster, request, signal.SIGTERM)[0]

    assert at_once(ask, range(len(names))) == [expected[name] for name in names]
    assert count(cluster, "moved_replies") > n_moved
    assert count(cluster, "lost_workers") == n_lost


def test_a_draining_worker_without_a_peer_finishes_its_replies(expected: dict) -> None:
    with start("--prefill 0 --threads 1") as alone:
        assert ask_and_signal(alone, REQUESTS["sampled"], signal.SIGTERM)[0] == expected["sampled"]
        assert count(alone, "moved_replies") == count(alone, "lost_workers") == 0
        wait_for(lambda: alone.is_ready(1), "the worker to be back")
