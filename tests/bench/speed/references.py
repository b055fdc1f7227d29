"""Prints, as JSON, what PyTorch measures on this GPU. It runs as a process of its own, to leave the GPU afterwards.

Usage: references.py ceilings|cudnn|transformers|vision
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "cluster"))

import torch
from shapes import QWEN3
from timing import PROMPT_TOKENS, median_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from vision import BATCHES, FOLDER


def seconds_each(work: Callable[[], object], count: int) -> float:
    def run() -> None:
        for _ in range(count):
            work()
        torch.cuda.synchronize()

    return median_seconds(lambda: run, 3) / count


def noise(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16)


def ceilings() -> dict:
    """Products run for long enough to reach the power limit. A GPU without FP8 is held to its BF16 rate."""
    source, square = noise(1 << 30), noise(8192, 8192)
    target, pinned = torch.empty_like(source), torch.empty(1 << 28, dtype=source.dtype, pin_memory=True)
    found = {
        "gpu": torch.cuda.get_device_name(),
        "bytes_per_s": 2 * source.nbytes / seconds_each(lambda: target.copy_(source), 20),
        "upload_bytes_per_s": pinned.nbytes / seconds_each(lambda: target[: len(pinned)].copy_(pinned), 4),
        "flops": 2 * 8192**3 / seconds_each(lambda: square @ square.T, 200),
    }
    if torch.cuda.get_device_capability() < (8, 9):
        return found | {"fp8_flops": found["flops"]}
    codes, one = square.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    seconds = seconds_each(lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16), 300)
    return found | {"fp8_flops": 2 * 8192**3 / seconds}


def cudnn() -> dict:
    """Microseconds of causal attention over 8,192 tokens, under the names that bench_attention uses."""

    def microseconds(heads: int, kv_heads: int, qk_dim: int) -> float:
        q, k, v = noise(1, heads, 8192, qk_dim), noise(1, kv_heads, 8192, qk_dim), noise(1, kv_heads, 8192, 128)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return 1e6 * seconds_each(
                lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != kv_heads), 20
            )

    return {"gqa_prefill": microseconds(32, 8, 128), "mla_prefill": microseconds(16, 16, 192)}


def transformers() -> float:
    """Seconds to the first tokens of 16 prompts."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with QWEN3.folder() as folder, torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    ids = torch.tensor(QWEN3.prompts(16, PROMPT_TOKENS), device="cuda")
    mask = torch.ones_like(ids)
    return seconds_each(lambda: model.generate(ids, attention_mask=mask, max_new_tokens=1, pad_token_id=0), 1)


def vision() -> list[dict]:
    """For each batch, the seconds of transformers' encoder, and of one block's attention in FlashAttention 2."""
    from transformers import AutoConfig
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

    config = AutoConfig.from_pretrained(FOLDER).vision_config
    with torch.device("cuda"):
        tower = Qwen3VLVisionModel._from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")

    @torch.inference_mode()
    def measure(cells: list[tuple[int, int]]) -> dict:
        side = config.spatial_merge_size
        grids = torch.tensor([(1, side * n_rows, side * n_columns) for n_rows, n_columns in cells], device="cuda")
        lengths = grids.prod(1)
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        total, longest = int(lengths.sum()), int(lengths.max())
        patches = noise(total, 3 * config.temporal_patch_size * config.patch_size**2)
        q, k, v = noise(total, 3, config.num_heads, config.hidden_size // config.num_heads).unbind(1)
        flash = torch.ops.aten._flash_attention_forward  # the packed form, which takes one launch
        return {
            "encoder": seconds_each(lambda: tower(patches, grids), 3),
            "attention": seconds_each(lambda: flash(q, k, v, starts, starts, longest, longest, 0, False, False), 27),
        }

    return [measure(cells) for cells in BATCHES]


if __name__ == "__main__":
    print(json.dumps({job.__name__: job for job in (ceilings, cudnn, transformers, vision)}[sys.argv[1]]()))
