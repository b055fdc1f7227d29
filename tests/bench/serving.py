"""Measures whole models through HTTP on a GPU, beside that GPU's ceilings and transformers, in one run.

Needs PyTorch and transformers. Weights are random, so only config.json is read. BATON_BUILD names the build folder.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import COMPLETIONS, DATA, Answer, Cluster, at_once, start
from mask_inputs import new_schema, wandering, write_model

PROMPT_TOKENS, LONG_PROMPT_TOKENS, REPLY_TOKENS = 1024, 8192, 256
PREFILL_BATCHES, DECODE_BATCHES = (1, 16, 64), (1, 8, 64)


@dataclass
class Shape:
    """What a model must read and multiply, from its config."""

    path: Path

    def __post_init__(self) -> None:
        c = self.config = json.loads((self.path / "config.json").read_text())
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
        self.always = self.layers * attention + (self.layers - self.moe_layers) * 3 * width * c["intermediate_size"]
        self.always += self.moe_layers * (c.get("n_shared_experts", 0) * self.expert + width * self.experts)
        self.head = width * c["vocab_size"]

    def decode_bytes(self, batch: int, context: float) -> float:
        """Experts are counted as if routing were uniform, which overstates the floor when it is skewed."""
        touched = self.experts * (1 - (1 - self.chosen / self.experts) ** batch) if self.experts else 0
        weights = self.always + self.head + self.moe_layers * touched * self.expert
        return 2 * (weights + batch * context * self.layers * self.kv_row)

    def prefill_flops(self, batch: int, length: int) -> float:
        weights = self.always + self.moe_layers * self.chosen * self.expert
        return batch * (2 * weights * length + self.layers * self.attention_width * length**2 + 2 * self.head)

    def prompts(self, batch: int, length: int) -> list[list[int]]:
        """New ones each time, so that none is cached."""
        return [random.choices(range(self.config["vocab_size"]), k=length) for _ in range(batch)]


def median_seconds(job, repeats: int) -> float:
    """`job` returns the work to time, so that making its input is left out. The first run warms up."""
    times = []
    for _ in range(1 + repeats):
        work, begin = job(), time.perf_counter()
        work()
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:])


def measure_references(shape: Shape, with_peer: bool) -> dict:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def repeated(work, count: int):
        def run() -> None:
            for _ in range(count):
                work()
            torch.cuda.synchronize()

        return lambda: run

    source = torch.randn(1 << 30, device="cuda", dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[: 8192 * 8192].view(8192, 8192)
    found = {
        "gpu": torch.cuda.get_device_name(),
        "bytes_per_s": 20 * 2 * source.nbytes / median_seconds(repeated(lambda: target.copy_(source), 20), 3),
        "flops": 200 * 2 * 8192**3 / median_seconds(repeated(lambda: square @ square.T, 200), 3),
        "prefill_s": {},
    }
    if with_peer:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape.path), dtype=torch.bfloat16)
        for batch in PREFILL_BATCHES:
            ids = torch.tensor(shape.prompts(batch, PROMPT_TOKENS), device="cuda")
            first_token = repeated(
                lambda ids=ids: model.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, pad_token_id=0
                ),
                1,
            )
            found["prefill_s"][batch] = median_seconds(first_token, 3)
    return found


def references(shape: Shape, with_peer: bool) -> dict:
    """In a process of its own, so that PyTorch has left the GPU before Baton starts."""
    command = [sys.executable, __file__, str(shape.path), "--references-only", *([] if with_peer else ["--no-peer"])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def prefill_seconds(cluster: Cluster, shape: Shape, batch: int, length: int) -> float:
    def job():
        body = json.dumps({"prompt": shape.prompts(batch, length), "max_tokens": 1, "temperature": 0}).encode()

        def work() -> None:
            status, reply = cluster.call(COMPLETIONS, body)
            assert status == 200, reply

        return work

    return median_seconds(job, 3 if batch > 1 else 7)


def decode_step(cluster: Cluster, shape: Shape, batch: int) -> tuple[float, float]:
    """Seconds between a stream's tokens and the mean context, over the time in which all streams are decoding."""

    def arrivals(prompt: list[int]) -> list[float]:
        body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
        with cluster.open(COMPLETIONS, body) as response:
            assert response.status == 200, response.read()
            return [time.perf_counter() for line in response if line.startswith(b"data: {")]

    # With their prompts cached, the streams start together.
    prompts = shape.prompts(batch, PROMPT_TOKENS)
    cluster.json(COMPLETIONS, {"prompt": prompts, "max_tokens": 1})
    return overlapping_step(at_once(arrivals, prompts))


def overlapping_step(streams: list[list[float]]) -> tuple[float, float]:
    begin, end = max(times[2] for times in streams), min(times[-2] for times in streams)
    steps, contexts = [], []
    for times in streams:
        inside = [i for i, at in enumerate(times) if begin <= at <= end]
        assert len(inside) >= 32, "the streams did not overlap for long enough"
        steps.append((times[inside[-1]] - times[inside[0]]) / (len(inside) - 1))
        contexts.append(PROMPT_TOKENS + statistics.mean(inside))
    return statistics.median(steps), statistics.mean(contexts)


def measure_route(shape: Shape, flags: str, limits: dict) -> None:
    begin = time.perf_counter()
    with start(f"--load-format random --device cuda --kv-tokens 131072 {flags}", model=shape.path) as cluster:
        transport = cluster.workers("decode")[0]["transport"]
        print(f"\n{flags}: ready in {time.perf_counter() - begin:.1f} s; {transport}")
        for batch in DECODE_BATCHES:
            seconds, context = decode_step(cluster, shape, batch)
            floor = shape.decode_bytes(batch, context) / limits["bytes_per_s"]
            print(
                f"  decode, batch {batch:<3}      {seconds * 1e3:8.2f} ms a step  {floor / seconds:6.1%} of the floor"
            )
        for batch, length in [*((batch, PROMPT_TOKENS) for batch in PREFILL_BATCHES), (1, LONG_PROMPT_TOKENS)]:
            seconds = prefill_seconds(cluster, shape, batch, length)
            share = shape.prefill_flops(batch, length) / seconds / limits["flops"]
            peer = limits["prefill_s"].get(str(batch)) if length == PROMPT_TOKENS else None
            against = f", {peer / seconds:.2f}x transformers" if peer else ""
            print(
                f"  prefill, {batch:>2} x {length:<5}    {seconds * 1e3:8.1f} ms         {share:6.1%} of the ceiling{against}"
            )
        sys.stdout.flush()


def sampled_step(cluster: Cluster, prompts: list[list[int]], requests: list[dict]) -> tuple[float, float]:
    """Seconds between a stream's tokens, and the keys in a mean reply."""

    def receive(index: int) -> list[tuple[float, bytes]]:
        body = {"prompt": prompts[index], "max_tokens": REPLY_TOKENS, "seed": index, "return_token_ids": True}
        with cluster.open(COMPLETIONS, body | requests[index] | {"stream": True}) as response:
            assert response.status == 200, response.read()
            return [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]

    streams, n_keys = [], 0
    for lines in at_once(receive, range(len(prompts))):
        answer, times = Answer(), []
        for at, line in lines:
            answer.add(json.loads(line[5:]))
            times += [at] * (len(answer.ids) - len(times))
        assert len(times) == REPLY_TOKENS, answer.text
        streams.append(times)
        n_keys += answer.text.count('":')
    return overlapping_step(streams)[0], n_keys / len(prompts)


def measure_masks(shape: Shape, flags: str) -> None:
    batch, sampling = DECODE_BATCHES[-1], wandering(shape.config["vocab_size"])
    workloads = {
        "unconstrained": [{"ignore_eos": True}] * batch,
        "one schema": [new_schema()] * batch,
        "a new schema each": [new_schema() for _ in range(batch)],
        "the same, with maxLength": [new_schema(maxLength=200) for _ in range(batch)],
    }
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), shape.config)
        with start(f"--load-format random --device cuda --kv-tokens 131072 {flags}", model=folder) as cluster:
            print(f"{shape.path.name} on {cluster.workers('decode')[0]['device']}, {flags}: decode at batch {batch}")
            # This caches the prompts, and waits for the worker to index its vocabulary.
            prompts, free_seconds = shape.prompts(batch, PROMPT_TOKENS), None
            cluster.json(COMPLETIONS, {"prompt": prompts, "max_tokens": 1} | new_schema())
            for name, requests in workloads.items():
                seconds, n_keys = sampled_step(cluster, prompts, [sampling | request for request in requests])
                against = f"  {seconds / free_seconds:.3f}x, {n_keys:.0f} keys a reply" if free_seconds else ""
                print(f"  {name:<26}{seconds * 1e3:8.2f} ms a step{against}", flush=True)
                free_seconds = free_seconds or seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shape", nargs="?", type=Path, default=DATA / "shapes/qwen3-8b", help="a folder with config.json"
    )
    parser.add_argument("--route", action="append", help="flags of baton up; by default, split and then unsplit")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--references-only", action="store_true", help="print the ceilings and the peer as JSON")
    parser.add_argument("--masks", action="store_true", help="measure only what schemas add to a decode step")
    options = parser.parse_args()
    shape = Shape(options.shape)
    if options.references_only:
        print(json.dumps(measure_references(shape, not options.no_peer)))
        return
    if options.masks:
        for flags in options.route or ["--prefill 0"]:
            measure_masks(shape, flags)
        return
    limits = references(shape, not options.no_peer)
    print(f"{shape.path.name} on {limits['gpu']}: copy {limits['bytes_per_s'] / 1e9:.0f} GB/s, ", end="")
    print(f"matrix product {limits['flops'] / 1e12:.0f} TFLOP/s")
    for batch, seconds in limits["prefill_s"].items():
        print(f"  transformers prefills {batch} x {PROMPT_TOKENS} in {seconds * 1e3:.1f} ms")
    for flags in options.route or ["--split always", "--prefill 0"]:
        measure_route(shape, flags, limits)


if __name__ == "__main__":
    main()
