"""The longest gap in a stream's tokens while another request's 53 MB of pixels go to a prefill worker.

Usage: BATON_BUILD=build python tests/bench/image_stall.py
"""

import http.client
import json
import shutil
import statistics
import struct
import sys
import tempfile
import time
import zlib
from contextlib import closing
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))
from cluster import CHAT, COMPLETIONS, Cluster, Json, events, start, user
from pictures import MODEL, image

ROUNDS, WATCHED_S, SIDE, N_IMAGES = 5, 1.5, 512, 68


def enlarge(folder: Path) -> Path:
    """The test model with a longer context, and with Qwen3-VL's own bounds on pixels."""
    model = shutil.copytree(MODEL, folder / "model", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 65536
    (model / "config.json").write_text(json.dumps(config))
    return model


def grey_png(level: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">II5B", SIDE, SIDE, 8, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress((b"\0" + bytes([level]) * SIDE) * SIDE)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))


def longest_gap_ms(cluster: Cluster, request: Json) -> float:
    stream = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True, "stream": True, "return_token_ids": True}
    other = http.client.HTTPConnection("127.0.0.1", cluster.port)
    times: list[float] = []
    with closing(other), cluster.open(COMPLETIONS, stream) as response:
        for _ in events(response):
            if not times:
                other.request("POST", CHAT, json.dumps(request), {"Content-Type": "application/json"})
            times.append(time.monotonic())
            if times[-1] - times[0] > WATCHED_S:
                break
    cluster.wait_until_clean()
    return 1000 * max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    flags = "--split always --prefix-cache off --kv-tokens 65536 --threads 1"
    requests = {
        "text": user("a " * 10000),
        "images": user([image(grey_png(level)) for level in range(N_IMAGES)]),
    }
    with tempfile.TemporaryDirectory() as folder, start(flags, enlarge(Path(folder))) as cluster:
        for name, request in requests.items():
            gaps = [longest_gap_ms(cluster, request) for _ in range(ROUNDS)]
            print(f"beside {name}: median {statistics.median(gaps):.0f} ms, {min(gaps):.0f} to {max(gaps):.0f}")


if __name__ == "__main__":
    main()
