"""Measures how soon `baton up` serves a model that is already downloaded, and what the idle cluster then uses.

Usage: startup.py [MODEL]. BATON_BUILD names the build folder.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import free_port, launch, wait_for

STARTS, IDLE_S = 5, 10


def cpu_seconds(parent: int) -> float:
    """Of every thread of a process and its children."""
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    threads = [path for pid in (parent, *children) for path in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def main() -> None:
    model, times = ["--model", *sys.argv[1:]] if sys.argv[1:] else [], []
    for turn in range(STARTS):
        port, begin = free_port(), time.perf_counter()
        with launch("baton", "up", "--port", port, *model, port=port) as cluster:
            wait_for(lambda: "Baton is ready" in cluster.log, "the cluster")
            times.append(time.perf_counter() - begin)
            if turn == STARTS - 1:
                cluster.ask({"prompt": [1, 2, 3], "max_tokens": 8})
                before = cpu_seconds(cluster.process.pid)
                time.sleep(IDLE_S)
                share = (cpu_seconds(cluster.process.pid) - before) / IDLE_S
    print(
        f"ready in {statistics.median(times):.2f} s (at most {max(times):.2f} s); idle, it uses {share:.2%} of a core"
    )


if __name__ == "__main__":
    main()
