"""DeepSeek V4 Flash's part of the table: real widths, random weights, and as many layers as fit the GPU."""

import shlex
from argparse import Namespace

import table
from cluster import BIN, COMPLETIONS, Cluster
from gpu import against_floor, output_of, reference, serving
from shapes import SHAPES, Shape, read_shape
from timing import REPLY_TOKENS, step_of

NEAR, FAR = 8192, 131072
FLAGS = f"--prefill 0 --kv-dtype fp8 --kv-tokens {12 * FAR} --max-context {FAR + 2 * REPLY_TOKENS}"
SPARE_BYTES = 14e9  # for the pool, the embedding and head, and scratch memory
ROW_BYTES, KEY_BYTES, FP4_BYTES = 584, 132, 17 / 32


class WindowShape(Shape):
    """In bytes: FP8 products and KV, FP4 experts, BF16 compressors, gates and head, and F32 stream weights."""

    def __post_init__(self) -> None:
        c = self.config
        self.layers, self.experts, self.chosen = c["num_hidden_layers"], c["n_routed_experts"], c["num_experts_per_tok"]
        self.expert = 3 * c["hidden_size"] * c["moe_intermediate_size"]

    def layer_bytes(self, ratio: int) -> float:
        """Without routed experts."""
        c = self.config
        width, dim, rank, streams = c["hidden_size"], c["head_dim"], c["q_lora_rank"], c["hc_mult"]
        coded = width * (rank + dim) + c["num_attention_heads"] * dim * (rank + c["o_lora_rank"])
        coded += c["o_groups"] * c["o_lora_rank"] * width + c["n_shared_experts"] * self.expert
        plain_rows = self.experts + (2 * dim if ratio else 0)
        if ratio == 4:
            coded += rank * c["index_n_heads"] * c["index_head_dim"]
            plain_rows += 2 * dim + 4 * c["index_head_dim"] + c["index_n_heads"]
        return coded + 2 * plain_rows * width + 2 * 4 * streams * (2 + streams) * streams * width

    def kv_bytes(self, ratio: int, context: float) -> float:
        window, compressed = self.config["sliding_window"], context / ratio if ratio else 0
        if ratio == 4 and compressed > self.config["index_topk"]:
            return (window + self.config["index_topk"]) * ROW_BYTES + compressed * KEY_BYTES
        return (window + compressed) * ROW_BYTES

    def decode_bytes(self, batch: int, context: float) -> float:
        experts = self.touched_experts(batch) * self.expert * FP4_BYTES
        ratios = self.config["compress_ratios"][: self.layers]
        layers = sum(self.layer_bytes(ratio) + experts + batch * self.kv_bytes(ratio, context) for ratio in ratios)
        return layers + 2 * self.config["hidden_size"] * self.config["vocab_size"]


def fitting_shape(memory_bytes: float) -> Shape:
    """Layers come in pairs, one of each kind."""
    whole = read_shape("DeepSeek-V4-Flash", SHAPES / "deepseek-v4-flash", WindowShape)
    each = whole.layer_bytes(4) + whole.experts * whole.expert * FP4_BYTES
    layers = min(whole.layers, int((memory_bytes - SPARE_BYTES) / each) // 2 * 2)
    assert layers >= 4, "the GPU has no room for a layer of each kind"
    return whole.changed(f"{layers} layers", num_hidden_layers=layers, num_nextn_predict_layers=0)


def step_seconds(cluster: Cluster, shape: Shape, batch: int, length: int) -> float:
    """Caches the prompts one by one, since a million tokens in one call may outlast the client's patience."""
    requests = [{"prompt": prompt, "temperature": 0, "ignore_eos": True} for prompt in shape.prompts(batch, length)]
    for request in requests:
        cluster.json(COMPLETIONS, request | {"max_tokens": 1})
    return step_of(cluster, requests).seconds


def model(_: Namespace) -> None:
    shape = fitting_shape(reference("ceilings")["memory_bytes"])
    with serving(shape, FLAGS) as cluster:
        against_floor(cluster, shape, 1, 0.4)
        against_floor(cluster, shape, 64, 0.6)
        for batch in 1, 4:
            near, far = (step_seconds(cluster, shape, batch, length) for length in (NEAR, FAR))
            table.speed(f"{shape.name}: decode step, batch {batch}, context {FAR:,}", far, f"{NEAR:,}", near, 1 / 1.3)


def sparse(options: Namespace) -> None:
    theirs = output_of(*shlex.split(options.peer_sparse)) if options.peer_sparse else {}
    for batch, us in output_of(BIN.parent / "tests/bench_window", "--json").items():
        measure = f"Sparse decode kernel: 64 heads × 2, batch {batch}, 128 + 512 FP8 rows"
        table.speed(measure, us / 1e6, "Peer", theirs[batch] / 1e6 if theirs else None, 0.7)
