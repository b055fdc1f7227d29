"""Measures what FP8 weights and activations cost a real model, through the CPU's twin of a GPU's arithmetic.

fp8_perplexity.py [MODEL]     It needs torch, safetensors and pytest. The text is Python's reference manual.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))
from cluster import start

WINDOW, N_WINDOWS, BLOCK, LARGEST_CODE = 256, 128, 128, 448


def quantise(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale for each block, as DeepSeek and Qwen publish them."""
    n_rows, n_cols = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -n_cols % BLOCK, 0, -n_rows % BLOCK))
    blocks = padded.view(len(padded) // BLOCK, BLOCK, -1, BLOCK)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / LARGEST_CODE
    codes = (blocks / scales).view_as(padded)[:n_rows, :n_cols].to(torch.float8_e4m3fn)
    return codes.contiguous(), scales[:, 0, :, 0].contiguous()


def write_quantised(source: Path, folder: Path) -> None:
    tensors = {name: tensor for shard in source.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = quantise(tensors[name])
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", folder)


def scores(folder: Path, activations: str, windows: torch.Tensor) -> torch.Tensor:
    os.environ["BATON_CPU_ACTIVATIONS"] = activations
    with start("--prefill 0 --device cpu --kv-tokens 1024", str(folder)) as cluster:
        answers = [cluster.ask({"prompt": w.tolist()}, echo=True, max_tokens=0, logprobs=0) for w in windows]
    return torch.tensor([answer.logprobs[1:] for answer in answers]).flatten()


def measure(name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    source = Path(snapshot_download(name, allow_patterns=["model*.safetensors", "config.json", "tokenizer.json"]))
    tokens = torch.tensor(Tokenizer.from_file(str(source / "tokenizer.json")).encode("\n".join(topics.values())).ids)
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[torch.randperm(len(windows), generator=torch.manual_seed(0))[:N_WINDOWS]]
    right = scores(source, "bf16", windows)
    print(f"{name} in BF16: perplexity {(-right.mean()).exp():.3f} over {len(right)} tokens", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_quantised(source, Path(folder))
        for activations in ("fp8", "bf16"):
            loss = right - scores(Path(folder), activations, windows)
            change, error = 100 * loss.mean().expm1(), 100 * loss.std() / len(loss) ** 0.5
            print(f"FP8 weights, {activations} activations: {change:+.2f}% ± {error:.2f}", flush=True)


measure(*sys.argv[1:])
