"""What a model must read and multiply, from its config: the floor of a decode step, and the work of a prefill."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SHAPES = Path(__file__).resolve().parents[2] / "data/shapes"


@dataclass
class Shape:
    name: str
    config: dict

    def __post_init__(self) -> None:
        c = self.config
        width, heads, self.layers = c["hidden_size"], c["num_attention_heads"], c["num_hidden_layers"]
        if rank := c.get("kv_lora_rank"):
            nope, rope, v_dim = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
            q_width = heads * (nope + rope)
            query = c["q_lora_rank"] * (width + q_width) if c.get("q_lora_rank") else width * q_width
            attention = query + width * (rank + rope) + rank * heads * (nope + v_dim) + heads * v_dim * width
            self.kv_row, self.attention_width = rank + rope, q_width + heads * v_dim
        else:
            dim = c.get("head_dim") or width // heads
            self.kv_row, self.attention_width = 2 * c["num_key_value_heads"] * dim, 2 * heads * dim
            attention = width * (self.attention_width + self.kv_row)
        self.experts, self.chosen = c.get("n_routed_experts", 0), c.get("num_experts_per_tok", 0)
        self.moe_layers = self.layers - c["first_k_dense_replace"] if self.experts else 0
        self.expert = 3 * width * c.get("moe_intermediate_size", 0)
        moe_layer = attention + c.get("n_shared_experts", 0) * self.expert + width * self.experts
        dense_layer = attention + 3 * width * c["intermediate_size"]
        self.always = self.moe_layers * moe_layer + (self.layers - self.moe_layers) * dense_layer
        self.head = width * c["vocab_size"]
        self.n_drafts = c.get("num_nextn_predict_layers", 0)
        self.draft_always = moe_layer + 2 * width * width

    def changed(self, suffix: str, **fields: object) -> "Shape":
        return type(self)(f"{self.name}, {suffix}", self.config | fields)

    def touched_experts(self, rows: int) -> float:
        """In a layer, as if routing were uniform."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** rows) if self.experts else 0

    def decode_bytes(self, batch: int, context: float) -> float:
        """Of a BF16 step, with one draft if there is an MTP layer."""
        touched = self.touched_experts(batch * (1 + self.n_drafts))
        weights = self.always + self.head + self.n_drafts * (self.draft_always + self.head)
        weights += (self.moe_layers + self.n_drafts) * touched * self.expert
        return 2 * (weights + batch * context * (self.layers + self.n_drafts) * self.kv_row)

    def prefill_flops(self, batch: int, length: int) -> float:
        weights = self.always + self.moe_layers * self.chosen * self.expert
        return batch * (2 * weights * length + self.layers * self.attention_width * length**2 + 2 * self.head)

    def prompts(self, batch: int, length: int) -> list[list[int]]:
        """New ones each time, so that none is cached."""
        return [random.choices(range(self.config["vocab_size"]), k=length) for _ in range(batch)]

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as name:
            Path(name, "config.json").write_text(json.dumps(self.config))
            yield Path(name)


def read_shape(name: str, folder: Path, kind: type[Shape] = Shape) -> Shape:
    return kind(name, json.loads((folder / "config.json").read_text()))


QWEN3 = read_shape("Qwen3-8B", SHAPES / "qwen3-8b")
QWEN3_FP8 = QWEN3.changed(
    "FP8 weights",
    quantization_config={
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
)
V2_LITE = read_shape("DeepSeek-V2-Lite", SHAPES / "deepseek-v2-lite")
V2_LITE_MTP = V2_LITE.changed(
    "one draft",
    architectures=["DeepseekV3ForCausalLM"],
    model_type="deepseek_v3",
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    num_nextn_predict_layers=1,
)
