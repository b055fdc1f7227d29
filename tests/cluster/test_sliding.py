"""Models with sliding layers: what they hold, prefix hits, full pools, drains, ranks and FP8 rows."""

import signal
import statistics

import pytest
from cluster import DATA, PAGE, PLAIN, at_once, start
from references import assert_match, cases_of, request_for, sampled
from strikes import assert_survives, assert_survives_preemption

GEMMA4, GPT_OSS = DATA / "families/gemma4-moe", DATA / "families/gpt-oss"


def test_passed_pages_are_given_back_and_next_turns_and_shared_prefixes_still_hit() -> None:
    first = sampled(1, 7 * PAGE + 9, 4)
    next_turn = first | {"prompt": first["prompt"] + [7] * 20}
    branches = [first | {"prompt": first["prompt"][: 3 * PAGE + 1] + [token] * PAGE} for token in (8, 9)]
    requests = [first, next_turn, *branches]
    with start(f"{PLAIN} --kv-tokens {6 * PAGE}", model=GPT_OSS) as cluster:
        assert cluster.workers()[0]["pages"]["total"] == 12  # where both layers of `first` would take 16
        wanted = [cluster.ask(request) for request in requests]
    # With little room, the window at the branch is gone until a second prompt has parted there.
    for flags, has_room in (("--split always", True), (f"--prefill 0 --kv-tokens {6 * PAGE}", False)):
        with start(f"{flags} --threads 1 --chunk-tokens {PAGE}", model=GPT_OSS) as cluster:
            answers = [cluster.ask(request) for request in requests]
        assert answers == wanted
        cold, turn, branch, later_branch = (answer.cached for answer in answers)
        assert (cold, turn, branch == 3 * PAGE, later_branch) == (0, 7 * PAGE, has_room, 3 * PAGE)


def test_preempted_replies_are_computed_again_and_drained_ones_move_with_the_same_bits() -> None:
    requests = [sampled(seed, 60, 1500) for seed in range(2)]
    flags = '--threads 1 --hf-overrides {"max_position_embeddings":2048}'
    with start(f"{flags} --prefill 0 --kv-tokens {16 * PAGE}", model=GPT_OSS) as cluster:
        wanted = [cluster.ask(request) for request in requests]
        assert_survives_preemption(cluster, requests, wanted)
    with start(f"{flags} --split always --decode 2", model=GPT_OSS) as cluster:
        assert_survives(cluster, requests[0], wanted[0], signal.SIGTERM, metric="moved_replies")
        assert "failed a request" not in cluster.log


@pytest.mark.parametrize(
    ("family", "prefill_tp", "tp"),
    [("gpt-oss", 2, 1), ("gemma4-moe", 2, 1), ("gemma4-moe", 1, 2), ("gemma4-text", 1, 2)],
)
def test_heads_with_sinks_or_of_two_sizes_are_shared_out_anew_between_ranks(
    family: str, prefill_tp: int, tp: int
) -> None:
    model = DATA / "families" / family
    cases = cases_of(model)
    flags = f"--split always --tp {tp} --prefill-tp {prefill_tp} --kv-dtype bf16 --threads 1 --chunk-tokens {PAGE}"
    with start(flags, model=model) as cluster:
        cold, warm = (at_once(cluster.ask, map(request_for, cases)) for _ in range(2))
        assert "failed" not in cluster.log
    assert all(answer.prefill for answer in cold + warm) and any(answer.cached for answer in warm)
    assert warm == cold
    assert_match(cold, cases)


@pytest.mark.parametrize("ranks", ["--tp 2", "--tp 2 --prefill-tp 1"])
def test_ranks_pack_rows_of_two_sizes_in_fp8_and_images_are_refused_by_name(ranks: str) -> None:
    cases = cases_of(GEMMA4)
    flags = f"{ranks} --split always --kv-dtype fp8 --chunk-tokens 50 --chat-template {DATA}/chat-templates/plain.jinja"
    with start(f"{flags} --threads 1", model=GEMMA4) as cluster:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        status, body = cluster.call("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
        assert status == 400 and b"only the text of gemma4" in body
        cold, warm = (at_once(cluster.ask, map(request_for, cases)) for _ in range(2))
    assert warm == cold
    assert all(answer.prefill for answer in cold) and any(answer.cached for answer in warm)
    errors = [abs(a.logprobs[0] - case["top_logprobs"][0][0]) for a, case in zip(cold, cases, strict=True)]
    assert 0 < statistics.mean(errors) < 0.15
