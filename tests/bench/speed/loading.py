"""The time from `baton up` until it serves a checkpoint that lies on disk."""

import tempfile
import time
from argparse import Namespace
from pathlib import Path

import table
from checkpoint import write_checkpoint
from cluster import start
from disk_rate import evict, read_seconds
from mask_inputs import write_tokenizer
from shapes import QWEN3

LIMIT_S = 10


def ready_seconds(folder: Path) -> float:
    begin = time.perf_counter()
    with start("--device cuda --prefill 0 --kv-tokens 0", model=folder) as cluster:
        seconds = time.perf_counter() - begin
        assert len(cluster.ask({"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}).ids) == 4
    return seconds


def ready(options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.checkpoint or Path(scratch)
        if not (folder / "config.json").exists():
            write_checkpoint(folder)
        write_tokenizer(folder, QWEN3.config)
        shards = list(folder.glob("*.safetensors"))
        gigabytes = sum(shard.stat().st_size for shard in shards) / 1e9
        what = f"{QWEN3.name}: ready to serve, from {gigabytes:.1f} GB"
        if options.cold:
            evict(shards)
            own = read_seconds(shards)
            table.speed(f"{what} on disk", ready_seconds(folder), f"Reading it at {gigabytes / own:.1f} GB/s", own, 0.8)
        table.speed(f"{what} in the page cache", ready_seconds(folder), "Limit", LIMIT_S, 1)
