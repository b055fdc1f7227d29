"""Seeded request traces in Mooncake's format, of kinds that stress placement differently.

Run it to write one: traces.py KIND FILE [REQUESTS]. Each offers about 40,000 prompt tokens a second.
"""

import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

BLOCK = 512
TOKENS_PER_S = 40_000
Prompts = Iterator[list[int]]  # block ids


def fresh(rng: random.Random, n_blocks: int) -> list[int]:
    return [rng.getrandbits(48) for _ in range(n_blocks)]


def by_popularity(rng: random.Random, items: list[list[int]]) -> list[int]:
    return rng.choices(items, [1 / (rank + 1) for rank in range(len(items))])[0]


def chats(rng: random.Random) -> Prompts:
    """Sixty conversations at a time, each growing for about six turns after one of four system prompts."""
    systems = [fresh(rng, 2) for _ in range(4)]
    histories = [by_popularity(rng, systems) for _ in range(60)]
    while True:
        who = rng.randrange(len(histories))
        histories[who] = histories[who] + fresh(rng, rng.randint(1, 6))
        yield histories[who]
        if rng.random() < 1 / 6 or len(histories[who]) > 48:
            histories[who] = by_popularity(rng, systems)


def documents(rng: random.Random) -> Prompts:
    """A short question about one of 500 documents, a few of which are popular."""
    library = [fresh(rng, rng.randint(4, 48)) for _ in range(500)]
    while True:
        yield by_popularity(rng, library) + fresh(rng, 1)


def one_prefix(rng: random.Random) -> Prompts:
    """One long system prompt before every request."""
    system = fresh(rng, 8)
    while True:
        yield system + fresh(rng, rng.randint(1, 12))


def unshared(rng: random.Random) -> Prompts:
    """Nothing in common, and lengths with a long tail."""
    while True:
        yield fresh(rng, min(128, 1 + int(rng.lognormvariate(2, 1))))


KINDS = {kind.__name__: kind for kind in (chats, documents, one_prefix, unshared)}


def write(kind: str, path: Path, n_requests: int = 3000) -> Path:
    rng = random.Random(1)
    prompts = list(itertools.islice(KINDS[kind](rng), n_requests))
    mean_gap_ms = 1000 * BLOCK * sum(map(len, prompts)) / len(prompts) / TOKENS_PER_S
    time_ms = 0.0
    with path.open("w") as out:
        for ids in prompts:
            time_ms += rng.expovariate(1 / mean_gap_ms)
            line = {"timestamp": int(time_ms), "input_length": BLOCK * len(ids), "output_length": rng.randint(50, 500)}
            print(json.dumps(line | {"hash_ids": ids}), file=out)
    return path


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
