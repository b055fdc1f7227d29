"""Measures Baton, the hardware's ceilings and its peers in one run, and prints tables.

The GPU's parts need PyTorch. BATON_BUILD names the build folder.
"""

import argparse
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "cluster"))

import agents
import cpu
import gpu
import loading
import models
import plot
import products
import stalls
import tiers
import v4
import vision


def succeeds(job: Callable[[], None]) -> bool:
    """A part that fails does not cost the rest of a run on rented hardware."""
    try:
        job()
    except (AssertionError, OSError, ValueError, subprocess.CalledProcessError):
        traceback.print_exc()
        return False
    return True


def main() -> None:
    serving = {"stall": stalls.stall, "failover": stalls.failover, "ready": loading.ready}
    groups = {"models": list(models.PARTS), "serving": list(serving), "tiers": list(tiers.PARTS)}
    parts = models.PARTS | serving | tiers.PARTS | gpu.PARTS | {"products": products.products, "agents": agents.agents}
    parts |= {"v4-long": v4.long_context, "sparse": v4.sparse, "vision": vision.encoder, "cpu": cpu.default_model}
    parser = argparse.ArgumentParser(prog="tests/bench/speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(groups | parts)}; by default, all")
    parser.add_argument("--peer", metavar="COMMAND", help="serves random weights for the config in {model} on {port}")
    parser.add_argument(
        "--peer-mla", metavar="COMMAND", help="prints MLA decode times as `bench_attention --json` does"
    )
    parser.add_argument("--peer-sparse", metavar="COMMAND", help="prints times as `bench_window --json` does")
    parser.add_argument("--peer-products", metavar="COMMAND", help="prints times as deepgemm_peer.py does")
    parser.add_argument("--peer-recurrence", metavar="COMMAND", help="prints times as `bench_recurrence --json` does")
    parser.add_argument("--sessions", metavar="FILE", type=Path, help="recorded turns for `agents`, as for baton bench")
    parser.add_argument("--gguf", metavar="FILE", help="the default model in 16 bits, for llama-cpp-python")
    parser.add_argument("--checkpoint", metavar="DIR", type=Path, help="where `ready` keeps its 16 GB between runs")
    parser.add_argument("--cold", action="store_true", help="`ready` also loads from the disk itself, beside its rate")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="also draw throughput against time per token")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(groups | parts):
        parser.error(f"there is no part called {min(unknown)}")
    names = [name for word in options.parts for name in groups.get(word, [word])] or list(parts)
    if set(names) - {"cpu", *serving, *tiers.PARTS}:
        print(gpu.describe())
    if "cpu" in names:
        print(cpu.describe())
    jobs = [partial(parts[name], options) for name in names]
    if options.plot:
        jobs.append(partial(plot.draw, options.plot))
    sys.exit(sum(not succeeds(job) for job in jobs))


main()
