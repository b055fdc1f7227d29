"""What costly requests do to a neighbouring stream and to probes, with the router's address space capped at 4 GiB.

Usage: BATON_BUILD=build python tests/bench/budgets.py [PART OF A NAME]
"""

import http.client
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))
import costly
from cluster import CHAT, COMPLETIONS, Cluster, Json, at_once, start, user

FLAGS = "--prefill 0 --threads 1 --kv-tokens 400000 --max-batch 256"
Request = tuple[str, Json]

CASES = {
    "12 MB of dropped bytes, `echo`, `n` 256": lambda: [costly.dropped_bytes(12_000_000, n=256)],
    "33 MB of `{}` in `metadata`": lambda: [costly.empty_objects(11_000_000)],
    "A 10,000-value enum, `n` 256": lambda: [costly.large_enum(256)],
    "`n` 256, 1,000 tokens, 20 `top_logprobs`": lambda: [costly.scored_choices(256, 1000)],
    "400 refused strict tools": lambda: [costly.slow_tools(400)],
    "A streamed echo of 40,000 tokens, `logprobs` 20": lambda: [costly.streamed_echo(40_000)],
    "64 different enums at once, `n` 8": lambda: [costly.large_enum(8, str(i)) for i in range(64)],
    "8 bodies of 32 MB of text at once": lambda: [
        ("/tokenize", {"prompt": word * (32_000_000 // len(word))}) for word in ("a", "a.", "fox ", " ") * 2
    ],
    "8 chats of 100,000 messages at once": lambda: [(CHAT, {"messages": user("a")["messages"] * 100_000})] * 8,
}


def watch(port: int, stream: bool, worst_s, begun) -> None:
    """Keeps the longest wait for a stream's next chunk, or for a probe. It runs in a process of its own."""
    endless = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    if stream:
        connection.request("POST", COMPLETIONS, json.dumps(endless))
        response = connection.getresponse()
    while True:
        before = time.monotonic()
        if stream:
            assert response.readline(), "the stream ended"
        else:
            connection.request("GET", "/health")
            connection.getresponse().read()
        worst_s.value = max(worst_s.value, time.monotonic() - before)
        begun.set()
        time.sleep(0 if stream else 0.01)


def send(cluster: Cluster, path: str, body: bytes) -> tuple[str, int]:
    try:
        with cluster.open(path, body) as response:
            data = response.read()
    except (OSError, http.client.HTTPException):
        return "dropped", 0
    return "200" if response.status == 200 else f"{response.status} `{json.loads(data)['error']['code']}`", len(data)


def measure(model: Path, requests: list[Request]) -> str:
    bodies = [(path, json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()) for path, body in requests]
    with start(FLAGS, model) as cluster:
        router = costly.cap_router(cluster, 4 << 30)
        pause_s, probe_s = multiprocessing.Value("d"), multiprocessing.Value("d")
        watchers = []
        for stream, worst_s in ((True, pause_s), (False, probe_s)):
            begun = multiprocessing.Event()
            watchers.append(
                multiprocessing.Process(target=watch, args=(cluster.port, stream, worst_s, begun), daemon=True)
            )
            watchers[-1].start()
            begun.wait()
        began = time.monotonic()
        answers = at_once(lambda request: send(cluster, *request), bodies)
        seconds = time.monotonic() - began
        time.sleep(0.5)
        is_unharmed = (
            all(watcher.is_alive() for watcher in watchers) and not cluster.json("/cluster")["departed_workers"]
        )
        for watcher in watchers:
            watcher.terminate()
        assert is_unharmed, "a neighbour or a worker was lost"
        outcomes, n_bytes = ", ".join(sorted({outcome for outcome, _ in answers})), sum(n for _, n in answers)
        return (
            f"{outcomes} | {n_bytes >> 20} | {seconds:.1f} | {costly.status_mib(router, 'VmHWM')} | "
            f"{1000 * pause_s.value:.0f} | {1000 * probe_s.value:.0f}"
        )


def main() -> None:
    print("| Request | Answer | Reply, MiB | Seconds | Router's peak, MiB | Longest pause, ms | Slowest probe, ms |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model = costly.model_that_drops_a_byte(Path(folder))
        for name, make in CASES.items():
            if "".join(sys.argv[1:]) in name:
                print(f"| {name} | {measure(model, make())} |", flush=True)


if __name__ == "__main__":
    main()
