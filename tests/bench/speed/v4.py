"""DeepSeek V4 Flash's part of the table: very long contexts, and its attention kernel."""

import shlex
from argparse import Namespace

import table
from cluster import BIN, Cluster
from gpu import output_of, serving
from shapes import V4
from timing import batch_step, first_tokens_seconds

NEAR, FAR, BATCH = 8192, 131072, 4


def step_seconds(cluster: Cluster, length: int) -> list[float]:
    """Caches the prompts one by one, since all in one call may outlast the client's patience."""
    prompts = V4.prompts(BATCH, length)
    for prompt in prompts:
        first_tokens_seconds(cluster, [prompt])
    return [batch_step(cluster, prompts[:batch]).seconds for batch in (1, BATCH)]


def long_context(_: Namespace) -> None:
    with serving(V4, f"--prefill 0 --kv-tokens {12 * FAR} --max-context {2 * FAR}") as cluster:
        for batch, near, far in zip((1, BATCH), step_seconds(cluster, NEAR), step_seconds(cluster, FAR), strict=True):
            table.speed(f"{V4.name}: decode step, batch {batch}, context {FAR:,}", far, f"{NEAR:,}", near, 1 / 1.3)


def sparse(options: Namespace) -> None:
    theirs = output_of(*shlex.split(options.peer_sparse)) if options.peer_sparse else {}
    for batch, us in output_of(BIN.parent / "tests/bench_window", "--json").items():
        measure = f"Sparse decode kernel: 64 heads × 2, batch {batch}, 128 + 512 FP8 rows"
        table.speed(measure, us / 1e6, "Peer", theirs[batch] / 1e6 if theirs else None, 0.7)
