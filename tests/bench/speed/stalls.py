"""How long streams wait: beside a long prompt, and when their worker dies."""

import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from threading import Event
from typing import Self

import table
from cluster import Cluster, free_port, launch, wait_for
from gpu import serving
from shapes import QWEN3
from timing import arrivals, first_tokens_seconds

LONG_TOKENS, SHORT_TOKENS, WARM_TOKENS = 32768, 32, 20
N_STREAMS, FAILOVER_TOKENS, OWN_LEAD_TOKENS = 32, 1200, 40
WORKER = f"--load-format random --device cuda --kv-tokens {3 * N_STREAMS * FAILOVER_TOKENS}"


class Streams:
    """Reads a request's choices on a thread, until the block ends."""

    def __init__(self, server: Cluster, prompts: list[list[int]]) -> None:
        self.times, self.ended, self.thread = [[]], Event(), ThreadPoolExecutor(1)
        self.reading = self.thread.submit(self.read, server, prompts)

    def read(self, server: Cluster, prompts: list[list[int]]) -> None:
        with closing(arrivals(server, prompts, max_tokens=4 * FAILOVER_TOKENS)) as stream:
            for times in stream:
                self.times = times
                if self.ended.is_set():
                    return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ended.set()
        self.thread.shutdown()

    def wait_until_all_have(self, count: int) -> None:
        wait_for(lambda: self.reading.done() or min(map(len, self.times)) >= count, "tokens")
        assert not self.reading.done(), self.reading.result()

    def longest_gap(self, since: float) -> float:
        self.wait_until_all_have(max(map(len, self.times)) + 2)
        return max(after - before for times in self.times for before, after in pairwise(times[:]) if after > since)


def stall(_: Namespace) -> None:
    first, second = QWEN3.prompts(2, LONG_TOKENS)
    with serving(QWEN3) as cluster:
        with Streams(cluster, QWEN3.prompts(1, SHORT_TOKENS)) as stream:
            stream.wait_until_all_have(WARM_TOKENS)
            begin, beside = time.perf_counter(), first_tokens_seconds(cluster, [first])
            gap = stream.longest_gap(begin)
        alone = first_tokens_seconds(cluster, [second])
    table.speed(f"{QWEN3.name}: longest gap in a stream beside a prompt of {LONG_TOKENS:,}", gap, "Limit", 0.05, 1)
    table.speed("That prompt's first token", beside, "Without the stream", alone, 0.7)


def failover(_: Namespace) -> None:
    """Two workers share the GPU. The survivor's own streams come through a second router, and start out long."""
    with QWEN3.folder() as folder, ExitStack() as running, ExitStack() as reading:

        def router() -> tuple[Cluster, str]:
            port, control = free_port(), free_port()
            flags = ("--model", folder, "--load-format", "random", "--port", port, "--control-port", control)
            return running.enter_context(launch("baton-router", *flags, port=port)), f"127.0.0.1:{control}"

        def worker(routers: str) -> Cluster:
            return running.enter_context(
                launch("baton-decode", "--model", folder, "--router", routers, *WORKER.split())
            )

        (front, front_address), (side, side_address) = router(), router()
        victim = worker(front_address)
        wait_for(lambda: front.is_ready(1), "the first worker")
        moved = reading.enter_context(Streams(front, QWEN3.prompts(N_STREAMS, SHORT_TOKENS)))
        moved.wait_until_all_have(1)
        worker(f"{front_address},{side_address}")
        wait_for(lambda: front.is_ready(2) and side.is_ready(1), "the second worker")
        prompts = QWEN3.prompts(N_STREAMS, FAILOVER_TOKENS - OWN_LEAD_TOKENS)
        first_tokens_seconds(side, prompts)
        moved.wait_until_all_have(FAILOVER_TOKENS - OWN_LEAD_TOKENS)
        own = reading.enter_context(Streams(side, prompts))
        own.wait_until_all_have(WARM_TOKENS)
        moved.wait_until_all_have(FAILOVER_TOKENS)
        victim.process.kill()
        begin, n_tokens = time.perf_counter(), max(map(len, moved.times))
        moved.wait_until_all_have(n_tokens + WARM_TOKENS)
        pause, own_gap = moved.longest_gap(begin), own.longest_gap(begin)
    what = f"{N_STREAMS} replies fail over at {n_tokens:,} tokens to a worker with {N_STREAMS} of its own"
    table.speed(f"{QWEN3.name}: longest pause when {what}", pause, "Limit", 2, 1)
    table.speed("The longest gap in that worker's own streams", own_gap, "Limit", 0.05, 1)
