"""The GPU's parts of the table. Weights are random, but for tiny-v3's."""

import json
import shlex
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import table
from cluster import BIN, Cluster, at_once, free_port, golden, launch, start, wait_for
from mask_inputs import new_schema, wandering, write_tokenizer
from shapes import QWEN3, Shape
from timing import PROMPT_TOKENS, decode_step, median_seconds, prefill_seconds, step_of

UNSPLIT = "--prefill 0 --kv-tokens 180224"
LONG_PROMPT_TOKENS = 8192


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


@cache
def reference(name: str) -> Any:
    return output_of(sys.executable, Path(__file__).with_name("references.py"), name)


def describe() -> str:
    found = reference("ceilings")
    products = f"{found['flops'] / 1e12:.0f} TFLOP/s in BF16, {found['fp8_flops'] / 1e12:.0f} for FP8 weights"
    copies = f"copy {found['bytes_per_s'] / 1e9:.0f} GB/s, from the host {found['upload_bytes_per_s'] / 1e9:.0f}"
    return f"{found['gpu']}: {copies}; products at {products}"


@contextmanager
def serving(shape: Shape, flags: str = UNSPLIT, tokenizer: bool = False) -> Iterator[Cluster]:
    """Without drafts, unless the flags ask for them: random weights soon repeat themselves."""
    with shape.folder() as folder:
        if tokenizer:
            write_tokenizer(folder, shape.config)
        with start(f"--load-format random --device cuda --draft-tokens 0 {flags}", model=folder) as cluster:
            yield cluster


@contextmanager
def serving_peer(shape: Shape, command: str) -> Iterator[Cluster]:
    def answers() -> bool:
        assert peer.process.poll() is None, "the peer has exited"
        with suppress(ConnectionError):
            return peer.call("/v1/models")[0] == 200
        return False

    port = free_port()
    with shape.folder() as folder:
        words = shlex.split(command.format(model=folder, port=port))
        with launch("/usr/bin/env", *words, port=port) as peer:
            wait_for(answers, "the peer")
            yield peer


def peer(options: Namespace) -> None:
    def times(server: Cluster) -> list[float]:
        return [*(decode_step(server, QWEN3, batch).seconds for batch in (1, 64)), prefill_seconds(server, QWEN3, 16)]

    if not options.peer:
        return
    with serving(QWEN3) as cluster:
        ours = times(cluster)
    with serving_peer(QWEN3, options.peer) as other:
        theirs = times(other)
    measures = {"decode step, batch 1": 1.05, "decode step, batch 64": 1.05, "prefill of 16 prompts": 1}
    for (measure, target), own, others in zip(measures.items(), ours, theirs, strict=True):
        table.speed(f"{QWEN3.name}: {measure}", own, "Peer", others, target)


def transformers(_: Namespace) -> None:
    theirs = reference("transformers")
    with serving(QWEN3) as cluster:
        seconds = prefill_seconds(cluster, QWEN3, 16)
    table.speed(f"{QWEN3.name}: prefill of 16 prompts", seconds, "transformers", theirs, 1)


def split(_: Namespace) -> None:
    def first_token(flags: str) -> float:
        with serving(QWEN3, f"{flags} --kv-tokens 65536") as cluster:
            return prefill_seconds(cluster, QWEN3, 1, LONG_PROMPT_TOKENS)

    measure = f"{QWEN3.name}: first token after {LONG_PROMPT_TOKENS:,}, split"
    table.speed(measure, first_token("--split always"), "Unsplit", first_token("--prefill 0"), 1 / 1.05)


def drafts(_: Namespace) -> None:
    repeats = [case["request"] for case in golden("repeat-200")]
    story = {"messages": [{"role": "user", "content": "Tell a story about the fox."}], "temperature": 1}
    stories = [story | {"seed": seed, "max_tokens": 256, "ignore_eos": True} for seed in range(64)]

    def times(setting: str) -> tuple[float, float]:
        with start(f"--device cuda --prefill 0 --draft-tokens {setting}") as cluster:
            return (
                median_seconds(lambda: lambda: [cluster.ask(request) for request in repeats], 7),
                median_seconds(lambda: lambda: at_once(cluster.ask, stories), 9),
            )

    none, three, auto = times("0"), times("3"), times("auto")
    table.speed("tiny-v3: long repeats, batch 1, three drafts", three[0], "No drafts", none[0], 1.6)
    table.speed("tiny-v3: long repeats, batch 1, `auto`", auto[0], "No drafts", none[0], 1 / 1.03)
    table.speed("tiny-v3: sampled stories, batch 64, `auto`", auto[1], "No drafts", none[1], 1 / 1.03)


def attention(options: Namespace) -> None:
    ours, cudnn = output_of(BIN.parent / "tests/bench_attention", "--json"), reference("cudnn")
    theirs = output_of(*shlex.split(options.peer_mla)) if options.peer_mla else {}
    for heads, target in (16, 0.9), (128, 0.75):
        for tokens in 1, 2:
            key = f"mla_decode_{heads}x{tokens}"
            measure = f"MLA decode kernel: {heads} heads × {tokens}, batch 64, context 4,096"
            table.speed(measure, ours[key] / 1e6, "Peer", theirs[key] / 1e6 if theirs else None, target)
    for kind in "gqa", "mla":
        key, measure = f"{kind}_prefill", f"{kind.upper()} prefill kernel: 8,192 tokens"
        table.speed(measure, ours[key] / 1e6, "cuDNN", cudnn[key] / 1e6, 0.75)


def recurrence(options: Namespace) -> None:
    theirs = output_of(*shlex.split(options.peer_recurrence)) if options.peer_recurrence else {}
    for key, ours in output_of(BIN.parent / "tests/bench_recurrence", "--json").items():
        measure = f"Gated DeltaNet kernel: 32 value heads, {key.replace('_', ' of ').replace('x', ' × ')}"
        table.speed(measure, ours / 1e6, "Peer", theirs[key] / 1e6 if theirs else None, 0.9)


def masks(_: Namespace) -> None:
    prompts, sampling = QWEN3.prompts(64, PROMPT_TOKENS), wandering(QWEN3.config["vocab_size"])

    def step(fields: list[dict]) -> float:
        requests = [sampling | {"prompt": prompts[i], "seed": i} | fields[i] for i in range(64)]
        return step_of(cluster, requests).seconds

    with serving(QWEN3, tokenizer=True) as cluster:
        workloads = {
            "one schema": [new_schema()] * 64,
            "a new schema each": [new_schema() for _ in range(64)],
            "a new schema each, with `maxLength`": [new_schema(maxLength=200) for _ in range(64)],
        }
        free = statistics.mean(step([{"ignore_eos": True}] * 64) for _ in range(2))
        for name, fields in workloads.items():
            table.speed(f"{QWEN3.name}: sampled step, batch 64, {name}", step(fields), "No schema", free, 0.95)


PARTS = {part.__name__: part for part in (peer, transformers, split, drafts, attention, recurrence, masks)}
