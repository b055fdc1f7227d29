"""Times DeepGEMM on the FP8 cases of bench_products, and prints {name: {rows: microseconds}}.

It needs PyTorch and DeepGEMM. Hand it to tests/bench/speed with `--peer-products`. Arguments, if any, are words that a
name must have one of. Its kernels get inputs that are quantised and sorted by expert already, and leave out the
activation and the sum of the experts' results, all of which Baton's times include.
"""

import json
import sys
from collections.abc import Callable
from functools import partial

import deep_gemm
import torch
from graph_timing import microseconds

ROWS, BLOCK, CACHE_BYTES = (1, 64, 1024, 8192), 128, 256 << 20
Coded = tuple[torch.Tensor, torch.Tensor]


def codes(*size: int) -> torch.Tensor:
    out = torch.empty(size, device="cuda", dtype=torch.float8_e4m3fn)
    for part in out.view(-1).split(1 << 26):
        part.copy_(torch.randn(part.shape, device="cuda", dtype=torch.bfloat16))
    return out


def inputs(*size: int) -> Coded:
    scales = torch.ones(*size[:-1], size[-1] // BLOCK, device="cuda")
    return codes(*size), deep_gemm.get_mn_major_tma_aligned_tensor(scales)


def weights(*size: int) -> Coded:
    return codes(*size), torch.ones(*size[:-2], size[-2] // BLOCK, size[-1] // BLOCK, device="cuda")


def outputs(*size: int) -> torch.Tensor:
    return torch.empty(size, device="cuda", dtype=torch.bfloat16)


def dense(n_out: int, n_in: int) -> dict[int, float]:
    sets = [weights(n_out, n_in) for _ in range(CACHE_BYTES // (n_out * n_in) + 1)]

    def at(rows: int) -> float:
        x, out = inputs(rows, n_in), outputs(rows, n_out)
        return microseconds([partial(deep_gemm.fp8_gemm_nt, x, w, out) for w in sets])

    return {rows: at(rows) for rows in ROWS}


def experts(n_experts: int, n_chosen: int, width: int, inner: int) -> dict[int, float]:
    """The faster of its two layouts."""
    stacks = weights(n_experts, 2 * inner, width), weights(n_experts, width, inner)

    def masked(counts: list[torch.Tensor], stack: Coded) -> list[Callable]:
        room, (_, n_out, n_in) = deep_gemm.align(int(max(map(max, counts))), BLOCK), stack[0].shape
        x, out = inputs(n_experts, room, n_in), outputs(n_experts, room, n_out)
        expected = deep_gemm.ceil_div(int(counts[0].sum()), n_experts)
        return [partial(deep_gemm.fp8_m_grouped_gemm_nt_masked, x, stack, out, each, expected) for each in counts]

    def contiguous(counts: list[torch.Tensor], stack: Coded) -> list[Callable]:
        calls, (_, n_out, n_in) = [], stack[0].shape
        for each in counts:
            ids = torch.repeat_interleave((each + BLOCK - 1) // BLOCK * BLOCK).int()
            x, out = inputs(len(ids), n_in), outputs(len(ids), n_out)
            calls.append(partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, x, stack, out, ids))
        return calls

    def at(rows: int) -> float:
        routes = torch.rand(16 if rows == 1 else 1, rows, n_experts, device="cuda").topk(n_chosen).indices
        counts = [route.flatten().bincount(minlength=n_experts).int() for route in routes]
        return min(sum(microseconds(layout(counts, stack)) for stack in stacks) for layout in (masked, contiguous))

    return {rows: at(rows) for rows in ROWS}


CASES = {
    "FP8 12288 x 4096": partial(dense, 12288, 4096),
    "FP8 4096 x 12288": partial(dense, 4096, 12288),
    "Qwen3-30B-A3B FP8 experts": partial(experts, 128, 8, 2048, 768),
    "Qwen3.5-35B-A3B FP8 experts": partial(experts, 256, 8, 2048, 512),
    "V4-Flash FP8 experts": partial(experts, 256, 6, 4096, 2048),
}

if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    print(json.dumps({name: case() for name, case in CASES.items() if any(word in name for word in words)}))
