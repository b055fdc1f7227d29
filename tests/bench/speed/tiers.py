"""The prefix cache below the pool: how soon a prompt comes back, and what keeping it costs."""

import statistics
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import table
from cluster import PAGE, Cluster, wait_for
from disk_rate import read_seconds
from gpu import serving
from shapes import QWEN3
from stalls import LONG_TOKENS, SHORT_TOKENS, WARM_TOKENS, Streams
from timing import first_tokens_seconds

ONE_PROMPT = f"--prefill 0 --kv-tokens {LONG_TOKENS + 5 * 1024}"
N_CONVERSATIONS, CONVERSATION_TOKENS, TURN_TOKENS = 24, 20000, 200


def tier(cluster: Cluster, name: str) -> dict:
    return cluster.workers()[0][name]


def host(_: Namespace) -> None:
    """The pool holds one prompt. The first warms up, and host memory grows during all of them."""
    prompts = QWEN3.prompts(3, LONG_TOKENS)
    with serving(QWEN3, f"{ONE_PROMPT} --host-cache-mib 0") as cluster:
        without = min(first_tokens_seconds(cluster, [prompt]) for prompt in prompts[:2])
    with serving(QWEN3, f"{ONE_PROMPT} --host-cache-mib 20000") as cluster:
        cold = statistics.mean([first_tokens_seconds(cluster, [prompt]) for prompt in prompts][1:])
        warm = statistics.median(first_tokens_seconds(cluster, [prompt]) for prompt in prompts)
        with Streams(cluster, QWEN3.prompts(1, SHORT_TOKENS)) as stream:
            stream.wait_until_all_have(WARM_TOKENS)
            begin = time.perf_counter()
            first_tokens_seconds(cluster, prompts[:1])
            gap = stream.longest_gap(begin)
    table.speed(f"{QWEN3.name}: first token of {LONG_TOKENS:,} from host memory", warm, "Cold", without, 10)
    table.speed("That prompt cold, while host memory grows and is written", cold, "Without it", without, 0.98)
    table.speed("The longest gap in a stream while it is loaded", gap, "Limit", 0.05, 1)


def disk(_: Namespace) -> None:
    """After a restart. TMPDIR chooses the disk. One that is slower than computing is given up, so in a second run
    tiny chunks slow the computing."""
    prompts = QWEN3.prompts(1, LONG_TOKENS)

    def restarted(more_flags: str) -> tuple[float, int]:
        with serving(QWEN3, f"{flags} {more_flags}") as cluster:
            first_tokens_seconds(cluster, QWEN3.prompts(1, SHORT_TOKENS))
            begin = time.perf_counter()
            n_cached = cluster.ask({"prompt": prompts[0]}, max_tokens=1).cached
            return time.perf_counter() - begin, n_cached

    with tempfile.TemporaryDirectory() as folder:
        flags, n_pages = f"{ONE_PROMPT} --disk-cache {folder}", (LONG_TOKENS - 1) // PAGE
        with serving(QWEN3, flags) as cluster:
            first_tokens_seconds(cluster, prompts)
            wait_for(lambda: tier(cluster, "disk_cache")["used"] == n_pages, "the writes")
        runs = {"": restarted(""), ", with prefill slowed": restarted("--chunk-tokens 32")}
        files = list(Path(folder).glob("*/*/*"))
        own = read_seconds(files)
        other = f"Reading its files at {sum(file.stat().st_size for file in files) / own / 1e9:.1f} GB/s"
    for how, (seconds, n_cached) in runs.items():
        what = f"{QWEN3.name}: first token of {LONG_TOKENS:,}, {n_cached:,} of them from disk{how}"
        table.speed(what, seconds, other, own, 0.8)


def turns(_: Namespace) -> None:
    """The pool holds a quarter of the conversations, and host memory all."""
    prompts, n_tokens = QWEN3.prompts(N_CONVERSATIONS, CONVERSATION_TOKENS), N_CONVERSATIONS * CONVERSATION_TOKENS
    with serving(QWEN3, f"--prefill 0 --kv-tokens {n_tokens // 4} --host-cache-mib 72000") as cluster:
        with Streams(cluster, QWEN3.prompts(1, SHORT_TOKENS)) as stream:
            stream.wait_until_all_have(WARM_TOKENS)
            begin = time.perf_counter()
            first_tokens_seconds(cluster, QWEN3.prompts(1, PAGE + 6))  # Its page starts the growth.
            stream.wait_until_all_have(10 * WARM_TOKENS)
            gap = stream.longest_gap(begin)
        for prompt in prompts:
            first_tokens_seconds(cluster, [prompt])
        longer = [prompt + QWEN3.prompts(1, TURN_TOKENS)[0] for prompt in prompts]
        again = max(CONVERSATION_TOKENS - cluster.ask({"prompt": prompt}, max_tokens=1).cached for prompt in longer)
    what = f"{QWEN3.name}: most tokens computed again in {N_CONVERSATIONS} conversations of {CONVERSATION_TOKENS:,}"
    table.row(what, str(again), "", "", table.goal(f"At most {PAGE}", again <= PAGE))
    table.speed("The longest gap in a stream while host memory grows", gap, "Limit", 0.05, 1)


def peer(_: Namespace) -> None:
    """Two workers take turns, so the second borrows each prompt. The first prompt connects them."""
    with serving(QWEN3, f"{ONE_PROMPT} --decode 2 --placement round-robin --host-cache-mib 0") as cluster:
        for length in (4096, LONG_TOKENS):
            prompts = QWEN3.prompts(1, length)
            cold, warm = (first_tokens_seconds(cluster, prompts) for _ in range(2))
    table.speed(f"{QWEN3.name}: first token of {LONG_TOKENS:,} from a peer's pool", warm, "Cold", cold, 10)


PARTS = {"host-cache": host, "disk-cache": disk, "turns": turns, "peer-cache": peer}
