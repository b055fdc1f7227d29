"""Costly requests, on a router whose address space is capped. tests/bench/budgets.py times the full-sized ones."""

import json
import random
from collections.abc import Iterator

import costly
import pytest
from cluster import COMPLETIONS, Cluster, Json, at_once, events, start, user, wait_for


@pytest.fixture(scope="module")
def capped(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    model = costly.model_that_drops_a_byte(tmp_path_factory.mktemp("dropping"))
    with start("--prefill 0 --threads 1", model) as cluster:
        costly.cap_router(cluster, 4 << 30)
        yield cluster
        assert not cluster.json("/cluster")["departed_workers"]
        assert b'baton_http_dropped_total{model_name="%b"} 0\n' % bytes(model) in cluster.call("/metrics")[1]


def send(cluster: Cluster, request: tuple[str, Json]) -> tuple[int, bytes]:
    return cluster.call(request[0], json.dumps(request[1], separators=(",", ":"), ensure_ascii=False).encode())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: costly.dropped_bytes(1_000_000, n=256), "would repeat 244 MiB"),
        (lambda: costly.empty_objects(2_000_000), "256 MiB to be read"),
        (lambda: costly.scored_choices(256, 30_000), "until it is sent"),
        (lambda: costly.slow_tools(400), "budget of work"),
    ],
)
def test_a_request_over_its_budget_is_refused(capped: Cluster, make, words: str) -> None:
    status, data = send(capped, make())
    error = json.loads(data)["error"]
    assert (status, error["code"]) == (400, "over_budget") and words in error["message"]


def test_every_choice_follows_a_grammar_that_was_sent_once(capped: Cluster) -> None:
    requests = [costly.large_enum(256, salt) for salt in "abc"]
    for (_, body), (status, data) in zip(requests, at_once(lambda r: send(capped, r), requests), strict=True):
        assert status == 200, data
        values = json.dumps(body["response_format"]["json_schema"]["schema"]["enum"])
        texts = [choice["message"]["content"].strip() for choice in json.loads(data)["choices"]]
        assert len(texts) == body["n"] and all(text in values for text in set(texts))


def test_a_reply_of_many_slices_is_whole_and_the_same_streamed_or_not(capped: Cluster) -> None:
    path, body = costly.dropped_bytes(6_000_000, n=3, seed=1, max_tokens=300, ignore_eos=True, logprobs=20)
    whole = json.loads(send(capped, (path, body))[1])["choices"]
    assert all(choice["text"].startswith(body["prompt"]) for choice in whole)
    texts, scores = [[], [], []], [[], [], []]
    with capped.open(path, json.dumps(body | {"stream": True}, ensure_ascii=False).encode()) as response:
        wait_for(lambda: not capped.workers()[0]["requests"], "the choices to end, with megabytes unread")
        for (choice,) in (chunk["choices"] for chunk in events(response)):
            texts[choice["index"]].append(choice["text"])
            scores[choice["index"]] += choice["logprobs"]["top_logprobs"]
    assert ["".join(text) for text in texts] == [choice["text"] for choice in whole]
    assert scores == [choice["logprobs"]["top_logprobs"] for choice in whole]


def test_products_of_sizes_are_served_or_refused_beside_an_unharmed_stream(capped: Cluster) -> None:
    rng = random.Random(1)

    def any_request() -> tuple[str, Json]:
        n_prompts = rng.choice((1, 4))
        body = {
            "prompt": ["a" + costly.DROPPED * rng.choice((0, 3000, 300_000))] * n_prompts,
            "n": rng.choice((1, 8, 256 // n_prompts)),
            "metadata": [{}] * rng.choice((0, 1000, 400_000)),
            "stop": [chr(0x4E00 + i) * 1000 for i in range(rng.choice((0, 64)))],
            "logit_bias": dict.fromkeys(map(str, range(rng.choice((0, 700)))), 1),
            "logprobs": rng.choice((None, 20)),
            "max_tokens": rng.choice((1, 4)),
        }
        body |= {flag: rng.random() < 0.6 for flag in ("echo", "stream", "return_token_ids")}
        return COMPLETIONS, body | rng.choice(({}, {"response_format": enum}))

    enum = costly.large_enum(1)[1]["response_format"]
    story = user("Tell a story about the fox.", max_tokens=300, ignore_eos=True, stream=True)
    wanted = capped.ask(story)
    requests = [any_request() for _ in range(16)]
    *answers, got = at_once(lambda r: send(capped, r) if r else capped.ask(story), [*requests, None])
    assert got == wanted
    for (_, body), (status, data) in zip(requests, answers, strict=True):
        if status != 200:
            assert json.loads(data)["error"]["code"] == "over_budget", data
        elif body["stream"]:
            assert data.endswith(b"data: [DONE]\n\n")
        else:
            assert len(json.loads(data)["choices"]) == len(body["prompt"]) * body["n"]
    assert {200, 400} <= {status for status, _ in answers}
