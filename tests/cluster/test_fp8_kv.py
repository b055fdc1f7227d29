"""--kv-dtype fp8 stays near transformers, keeps the promise, and falls back to BF16 where it must."""

import json
import statistics

import pytest
from cluster import DATA, PAGE, PLAIN, Answer, Cluster, at_once, golden, start
from test_engine import SCORED, ask_shuffled, close_calls

FP8 = "--kv-dtype fp8"


def kv_types(cluster: Cluster) -> set[str]:
    return {worker["layout"]["KV type"] for worker in cluster.workers()}


def page_bytes(cluster: Cluster) -> int:
    return int(cluster.workers()[0]["layout"]["page"].split()[-2])


@pytest.fixture(scope="module")
def plain_answers() -> list[Answer]:
    with start(f"{PLAIN} {FP8}") as cluster:
        return [cluster.ask(request) for request in close_calls()]


def test_latent_rows_give_transformers_replies() -> None:
    cases = [case for case in golden() if case["name"].endswith("-1")]
    with start(FP8) as cluster:
        answers = at_once(lambda case: cluster.ask(case["request"] | SCORED), cases)
    for answer, case in zip(answers, cases, strict=True):
        assert answer.ids == case["reply_ids"]
        pairs = zip(answer.top_logprobs, case["runner_up_logprobs"], strict=True)
        assert statistics.median(abs(top[1] - wanted) for top, wanted in pairs) < 0.25


@pytest.mark.parametrize(
    "flags",
    [
        "--split always --draft-tokens 4 --chunk-tokens 50",
        f"--split never --draft-tokens 1 --chunk-tokens 7 --kv-tokens {5 * PAGE}",
    ],
)
def test_every_route_gives_the_same_bits_cold_and_warm(flags: str, plain_answers: list[Answer]) -> None:
    with start(f"{flags} {FP8}") as cluster:
        for seed in range(2):
            assert ask_shuffled(cluster, close_calls(), seed) == plain_answers


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_grouped_heads_stay_near_transformers_with_the_same_bits_when_split(family: str) -> None:
    model = DATA / "families" / family
    cases = json.loads((model / "reference.json").read_text())["cases"]
    requests = [{"prompt": case["prompt"], "max_tokens": 8, "ignore_eos": True, "logprobs": 5} for case in cases]
    with start(f"{PLAIN} {FP8}", model=model) as cluster:
        wanted = [cluster.ask(request) for request in requests]
    # These weights are random, so a reply may take another turn: only scores up to the first one compare.
    errors = []
    for answer, case in zip(wanted, cases, strict=True):
        for step, (token, reference) in enumerate(zip(answer.ids, case["reply"], strict=False)):
            errors.append(abs(answer.top_logprobs[step][0] - case["top_logprobs"][step][0]))
            if token != reference:
                break
    assert len(errors) > 2 * len(cases)
    assert statistics.mean(errors) < 0.2

    with start(f"--split always --chunk-tokens 37 {FP8}", model=model) as cluster:
        assert at_once(cluster.ask, requests) == wanted


def test_only_fp8_on_a_device_that_has_it_changes_pages_and_bits() -> None:
    request = close_calls()[-1] | {"max_tokens": 16}
    with start(f"{PLAIN} --kv-dtype auto") as cluster:
        assert kv_types(cluster) == {"bf16"}
        wide_bytes, wanted = page_bytes(cluster), cluster.ask(request)
    with start(f"{PLAIN} {FP8}", env={"BATON_NO_FP8": "1"}) as cluster:
        assert "--kv-dtype fp8 falls back to bf16" in cluster.log
        assert (kv_types(cluster), page_bytes(cluster), cluster.ask(request)) == ({"bf16"}, wide_bytes, wanted)
    with start(f"{PLAIN} {FP8}") as cluster:
        if "falls back" in cluster.log:
            pytest.skip("this GPU has no FP8")
        assert kv_types(cluster) == {"fp8"}
        assert page_bytes(cluster) < wide_bytes
        assert cluster.ask(request).logprobs != wanted.logprobs
