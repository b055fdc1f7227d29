"""Measures how soon `baton up` serves a model that is already downloaded, and what the idle cluster then uses.

With --cold, it times loading from the disk instead, beside the disk's own rate. Other flags go to `baton up`.
BATON_BUILD names the build folder.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import Cluster, free_port, launch, wait_for
from speed.disk_rate import evict, read_seconds

STARTS, IDLE_S = 5, 10


def cpu_seconds(parent: int) -> float:
    """Of every thread of a process and its children."""
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    threads = [path for pid in (parent, *children) for path in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


@contextmanager
def timed_start(flags: list[str]) -> Iterator[tuple[Cluster, float]]:
    port, begin = free_port(), time.perf_counter()
    with launch("baton", "up", "--port", port, *flags, port=port) as cluster:
        wait_for(lambda: "Baton is ready" in cluster.log, "the cluster")
        yield cluster, time.perf_counter() - begin


def ready_seconds(flags: list[str]) -> float:
    with timed_start(flags) as (cluster, seconds):
        cluster.process.terminate()
        cluster.process.wait()  # for its workers, whose memory the next start needs
    return seconds


def report_loading(folder: Path, flags: list[str]) -> None:
    files, turns = sorted(folder.glob("*.safetensors")), []
    if not files:
        sys.exit(f"--cold needs a checkpoint's folder, and {folder} has no .safetensors files")
    for _ in range(STARTS):
        evict(files)
        turns.append((read_seconds(files), ready_seconds(flags), ready_seconds(flags)))
    gigabytes = sum(path.stat().st_size for path in files) / 1e9
    for what, times in zip(("direct reads", "ready, from the disk", "ready, from the page cache"), zip(*turns)):
        middle = statistics.median(times)
        print(f"{what}: {middle:.2f} s ({min(times):.2f} to {max(times):.2f}), {gigabytes / middle:.2f} GB/s")


def report_start(flags: list[str]) -> None:
    times = [ready_seconds(flags) for _ in range(STARTS - 1)]
    with timed_start(flags) as (cluster, seconds):
        times.append(seconds)
        cluster.ask({"prompt": [1, 2, 3], "max_tokens": 8})
        before = cpu_seconds(cluster.process.pid)
        time.sleep(IDLE_S)
        share = (cpu_seconds(cluster.process.pid) - before) / IDLE_S
    print(
        f"ready in {statistics.median(times):.2f} s (at most {max(times):.2f} s); idle, it uses {share:.2%} of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="as for `baton up`")
    parser.add_argument("--cold", action="store_true", help="evicts the files of --model, which must be a folder")
    options, flags = parser.parse_known_args()
    flags += ["--model", options.model] if options.model else []
    if options.cold:
        report_loading(Path(options.model or "."), flags)
    else:
        report_start(flags)


if __name__ == "__main__":
    main()
