"""The time from `baton up` until it serves a checkpoint that lies on disk."""

import os
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import table
from checkpoint import write_checkpoint
from cluster import start
from mask_inputs import write_tokenizer
from shapes import QWEN3

LIMIT_S = 10


def evict(path: Path) -> None:
    """From the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ready(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.checkpoint or Path(scratch)
        if not (folder / "config.json").exists():
            write_checkpoint(folder)
        write_tokenizer(folder, QWEN3.config)
        shards = list(folder.glob("*.safetensors"))
        for shard in shards if options.cold else []:
            evict(shard)
        begin = time.perf_counter()
        with start("--device cuda --prefill 0 --kv-tokens 0", model=folder) as cluster:
            seconds = time.perf_counter() - begin
            assert len(cluster.ask({"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}).ids) == 4
        where = f"{sum(shard.stat().st_size for shard in shards) / 1e9:.1f} GB {'on disk' if options.cold else 'in the page cache'}"
    table.speed(f"{QWEN3.name}: ready to serve, from {where}", seconds, "Limit", LIMIT_S, 1)
