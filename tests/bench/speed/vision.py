"""The image encoder's part of the table: Qwen3-VL-8B's tower with random weights, on images of mixed sizes."""

from argparse import Namespace

import table
from cluster import BIN, DATA
from gpu import output_of, reference

FOLDER = DATA / "shapes" / "qwen3-vl-8b"
# Rows and columns of tokens, each 32 pixels square: 1024 × 1024, 640 × 480, 720p, 448 × 448, 1080p, and so on.
SIZES = [(32, 32), (15, 20), (22, 40), (14, 14), (34, 60), (24, 24), (8, 8), (24, 32)]
BATCHES = [SIZES[:1], SIZES, SIZES * 4]


def encoder(_: Namespace) -> None:
    for kind in ("auto", "cudnn"):
        for cells, theirs in zip(BATCHES, reference("vision"), strict=True):
            sizes = [f"{n_rows}x{n_columns}" for n_rows, n_columns in cells]
            ours = output_of(BIN.parent / "tests/bench_vision", FOLDER, "cuda", kind, *sizes)
            what = f"Qwen3-VL-8B, batch {len(cells)}, {kind} ({ours['name']})"
            table.speed(f"{what}: encoder", ours["encoder"], "transformers", theirs["encoder"], 1.3)
            table.speed(f"{what}: attention", ours["attention"], "FlashAttention 2", theirs["attention"], 1.1)
