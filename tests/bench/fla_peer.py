"""Times flash-linear-attention's Gated DeltaNet, and prints microseconds as `bench_recurrence --json` does.

It needs PyTorch and the package fla-core. Hand it to tests/bench/speed with `--peer-recurrence`. Its kernels get
queries, keys, values and gates ready made and leave out the gated norm, all of which Baton's times include.
"""

import json
import statistics
from collections.abc import Callable

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

KEY_HEADS, VALUE_HEADS, DIM = 16, 32, 128


def microseconds(rule: Callable, n_sequences: int, n_tokens: int, n_calls: int) -> float:
    """In a graph. Each step of decoding has a state of its own, so that it comes from memory."""

    def noise(*size: int) -> torch.Tensor:
        return torch.randn(n_sequences, n_tokens, *size, device="cuda", dtype=torch.bfloat16)

    q, k = (torch.nn.functional.normalize(noise(KEY_HEADS, DIM), dim=-1) for _ in range(2))
    v, g, beta = noise(VALUE_HEADS, DIM), -0.1 * noise(VALUE_HEADS).float().abs(), noise(VALUE_HEADS).sigmoid()
    size = n_calls, n_sequences, VALUE_HEADS, DIM, DIM
    states = torch.randn(size, device="cuda") if n_tokens == 1 else [None] * n_calls

    def run() -> list:
        return [rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True) for state in states]

    run()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(7):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * begin.elapsed_time(end) / n_calls)
    return round(statistics.median(times), 1)


@torch.inference_mode()
def main() -> None:
    times = {f"decode_{n}x1": microseconds(fused_recurrent_gated_delta_rule, n, 1, 32) for n in (1, 64)}
    for n, length in (1, 8192), (8, 1024):
        times[f"prefill_{n}x{length}"] = microseconds(chunk_gated_delta_rule, n, length, 4)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
