"""Times cuBLASLt's block-scaled FP8 product through PyTorch, and prints as deepgemm_peer.py does.

Its inputs are quantised already. It takes rows only in fours, so there is no time for a single one.
"""

import json
from functools import partial

import torch
from graph_timing import microseconds

ROWS, BLOCK, CACHE_BYTES = (64, 1024, 8192), 128, 256 << 20
SIZES = (12288, 4096), (4096, 12288), (2048, 4096)


def codes(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)


def product_us(n_out: int, n_in: int, rows: int) -> float:
    weights = [codes(n_out, n_in).T for _ in range(CACHE_BYTES // (n_out * n_in) + 1)]
    x, n_blocks = codes(rows, n_in), n_in // BLOCK
    scales = torch.ones(n_blocks, rows, device="cuda").T, torch.ones(n_out // BLOCK, n_blocks, device="cuda").T
    return microseconds([partial(torch._scaled_mm, x, w, *scales, out_dtype=torch.bfloat16) for w in weights])


times = {f"FP8 {n_out} x {n_in}": {rows: product_us(n_out, n_in, rows) for rows in ROWS} for n_out, n_in in SIZES}
print(json.dumps(times))
