"""Measures what FP8 weights and activations cost a real model, through the CPU's twin of a GPU's arithmetic.

It needs torch, transformers, safetensors and pytest. The scored text is Python's reference manual.
"""

import argparse
import functools
import json
import os
import pydoc
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))
import cluster

cluster.PATIENCE_S = 1200  # A window takes minutes on a few cores.

SCORED_TOKENS, BLOCK, LARGEST_CODE = 32768, 128, 448
CALIBRATION_MODULES = (
    "argparse asyncio collections decimal difflib email.message logging pathlib tarfile turtle".split()
)
CALIBRATION_WINDOW, CALIBRATION_TOKENS = 1024, 32768
DAMPING = 0.05


def block_scales(weight: torch.Tensor) -> torch.Tensor:
    """A scale for each block, as DeepSeek and Qwen publish them."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0]
    return largest.clamp(min=1e-12) / LARGEST_CODE


def nearest(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (values / scales).clamp(-LARGEST_CODE, LARGEST_CODE).to(torch.float8_e4m3fn).float() * scales


@functools.lru_cache(maxsize=1)  # Q, K and V read one tensor, and so do the gate and the up projection.
def factored_moments(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns from idlest to busiest, and the L of their second moments in that order."""
    rows = inputs.flatten(0, 1)
    order = rows.square().sum(0).argsort()
    rows, moments = rows[:, order], torch.zeros(len(order), len(order))
    for first in range(0, len(order), 4 * BLOCK):  # Cholesky reads the lower triangle alone.
        moments[first:, first : first + 4 * BLOCK] = rows[:, first:].T @ rows[:, first : first + 4 * BLOCK]
    moments.diagonal().add_(DAMPING * moments.diagonal().median())
    factor = torch.linalg.cholesky(moments.double())
    return order, (factor / factor.diagonal()).float()


def with_feedback(weight: torch.Tensor, scales: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """GPTQ in its LDL form: the busiest columns are rounded first, and the others make up for their errors."""
    order, factor = factored_moments(inputs)
    columns, scales = weight.T[order].contiguous(), scales.T[order].contiguous()
    rounded, errors = torch.empty_like(columns), torch.zeros_like(columns)
    for end in range(len(columns), 0, -BLOCK):
        first = max(0, end - BLOCK)
        wanted = columns[first:end] + factor[end:, first:end].T @ errors[end:]
        for k in reversed(range(first, end)):
            rounded[k] = nearest(wanted[k - first] + factor[k + 1 : end, k] @ errors[k + 1 : end], scales[k])
            errors[k] = columns[k] - rounded[k]
    return rounded[order.argsort()].T


def windows_of(source: Path, text: str, window: int, n_tokens: int) -> torch.Tensor:
    tokens = torch.tensor(Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids)
    windows = tokens[: len(tokens) // window * window].view(-1, window)
    return windows[torch.randperm(len(windows), generator=torch.manual_seed(0))[: n_tokens // window]]


@torch.no_grad()
def quantise(source: Path, rounding: str) -> dict[str, torch.Tensor]:
    """Each matrix is rounded as the calibration text reaches it, so it sees the earlier ones' errors."""
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    tensors = {f"model.{name}": tensor.bfloat16() for name, tensor in model.state_dict().items()}
    names = {layer: f"model.{name}.weight" for name, layer in model.named_modules() if name.endswith("_proj")}

    def round_layer(layer: torch.nn.Linear, arguments: tuple[torch.Tensor]) -> None:
        weight, by_block = layer.weight, block_scales(layer.weight)
        scales = by_block.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
        weight.copy_(with_feedback(weight, scales, arguments[0]) if rounding == "gptq" else nearest(weight, scales))
        tensors[names[layer]] = (weight / scales).to(torch.float8_e4m3fn)
        tensors[f"{names[layer]}_scale_inv"] = by_block

    for layer in names:
        layer.register_forward_pre_hook(round_layer)
    text = "\n".join(pydoc.plain(pydoc.render_doc(module)) for module in CALIBRATION_MODULES)
    n_tokens = CALIBRATION_TOKENS if rounding == "gptq" else CALIBRATION_WINDOW
    model(windows_of(source, text, CALIBRATION_WINDOW, n_tokens), use_cache=False)
    return tensors


def write_quantised(source: Path, rounding: str, folder: Path) -> None:
    save_file(quantise(source, rounding), folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", folder)


def scores(folder: Path, activations: str, windows: torch.Tensor) -> torch.Tensor:
    os.environ["BATON_CPU_ACTIVATIONS"] = activations
    with cluster.start(f"--prefill 0 --device cpu --kv-tokens {2 * windows.shape[1] + 512}", str(folder)) as server:
        answers = [server.ask({"prompt": w.tolist()}, echo=True, max_tokens=0, logprobs=0) for w in windows]
    return torch.tensor([answer.logprobs[1:] for answer in answers])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B", help="a Llama with a tied head")
    parser.add_argument("--rounding", choices=("gptq", "nearest"), default="gptq")
    parser.add_argument("--activations", choices=("fp8", "bf16"), nargs="+", default=["fp8"])
    parser.add_argument("--window", type=int, default=2048, help="tokens that are scored together")
    options = parser.parse_args()
    files = ["model*.safetensors*", "config.json", "tokenizer.json"]
    source = Path(snapshot_download(options.model, allow_patterns=files))
    windows = windows_of(source, "\n".join(topics.values()), options.window, SCORED_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        write_quantised(source, options.rounding, Path(folder))
        right = scores(source, "bf16", windows)
        print(
            f"{options.model} in BF16: perplexity {(-right.mean()).exp():.3f} over {right.numel()} tokens", flush=True
        )
        for activations in options.activations:
            loss = right - scores(Path(folder), activations, windows)
            change, error = 100 * loss.mean().expm1(), 100 * loss.std() / loss.numel() ** 0.5
            of_first = 100 * loss[:, 0].sum() / loss.numel()
            print(f"FP8 weights, {activations} activations: {change:+.2f}% ± {error:.2f},", end=" ")
            print(f"of which {of_first:.2f} is from the windows' first tokens", flush=True)


main()
