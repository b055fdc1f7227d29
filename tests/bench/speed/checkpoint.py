"""Writes a 16 GB checkpoint of Qwen3-8B's shape, with random weights.

Usage: checkpoint.py FOLDER
"""

import json
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shapes import QWEN3, Shape

N_SHARDS, BLOCK_BYTES = 5, 16 << 20


def tensor_sizes(c: dict) -> dict[str, list[int]]:
    width, inner, dim = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * dim, c["num_key_value_heads"] * dim
    layer = {
        "input_layernorm": [width],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.q_norm": [dim],
        "self_attn.k_norm": [dim],
        "self_attn.o_proj": [width, queries],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    sizes = {"model.embed_tokens": [c["vocab_size"], width], "lm_head": [c["vocab_size"], width], "model.norm": [width]}
    sizes |= {f"model.layers.{i}.{name}": size for i in range(c["num_hidden_layers"]) for name, size in layer.items()}
    return {f"{name}.weight": size for name, size in sizes.items()}


def noise() -> bytes:
    """BF16 numbers of either sign, from 2⁻⁷ to 2⁻⁵."""
    block = bytearray(random.Random(1).randbytes(BLOCK_BYTES))
    block[1::2] = block[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    return bytes(block)


def write_shard(path: Path, sizes: dict[str, list[int]], block: bytes) -> None:
    header, end = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [end, end := end + 2 * math.prod(size)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for written in range(0, end, len(block)):
            file.write(block[: end - written])


def write_checkpoint(folder: Path, shape: Shape = QWEN3) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors, block = list(tensor_sizes(shape.config).items()), noise()
    shards = {f"model-{1 + i:05}-of-{N_SHARDS:05}.safetensors": dict(tensors[i::N_SHARDS]) for i in range(N_SHARDS)}
    with ThreadPoolExecutor(N_SHARDS) as pool:
        list(pool.map(lambda name: write_shard(folder / name, shards[name], block), shards))
    index = {"weight_map": {tensor: name for name, sizes in shards.items() for tensor in sizes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(shape.config))


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
