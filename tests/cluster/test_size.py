"""`baton size`, against the models' published parameter counts and cache sizes."""

import json

import pytest
from cluster import DATA
from command import baton

QWEN3, V2_LITE = DATA / "shapes/qwen3-8b", DATA / "shapes/deepseek-v2-lite"
GIB = 2**30


def size(model, flags=""):
    done = baton("size", "--json", "--model", model, *flags.split())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("model", "parameters", "token_bytes"), [(QWEN3, 8.19e9, 147_456), (V2_LITE, 15.7e9, 31_104)])
def test_weights_and_kv_fill_the_share(model, parameters, token_bytes):
    found = size(model, "--gpu-gib 80 --memory-share 0.75 --chunk-tokens 4096")
    assert (found["gpus"], found["kv_bytes_per_token"]) == (1, token_bytes)
    assert 2 * parameters < found["model_bytes"] < 2 * parameters + GIB
    set_aside = 60 * GIB - found["model_bytes"] - found["kv_tokens"] * token_bytes
    assert 2 * GIB <= set_aside < 2.5 * GIB


@pytest.mark.parametrize(
    ("model", "flags", "chunk_tokens"),
    [(QWEN3, "", 4096), (V2_LITE, "", 16384), (V2_LITE, "--gpu-gib 38", 4096), (V2_LITE, "--chunk-tokens 99", 99)],
)
def test_experts_get_large_chunks_where_memory_allows(model, flags, chunk_tokens):
    found = size(model, flags)
    assert (found["gpus"], found["chunk_tokens"]) == (1, chunk_tokens)


def test_fp8_rows_hold_more_tokens():
    plain, coded = size(V2_LITE), size(V2_LITE, "--kv-dtype fp8")
    assert coded["kv_bytes_per_token"] == 27 * 656
    assert coded["kv_tokens"] > 1.7 * plain["kv_tokens"]


@pytest.mark.parametrize(
    ("model", "gib", "n_gpus", "weight_bytes"),
    [("deepseek-v3.1", 80, 16, 685e9), ("deepseek-v3.1", 140, 8, 685e9), ("deepseek-v4-flash", 80, 4, 160e9)],
)
def test_a_large_model_gets_the_fewest_ranks_that_hold_it(model, gib, n_gpus, weight_bytes):
    found = size(DATA / "shapes" / model, f"--gpu-gib {gib}")
    assert found["gpus"] == n_gpus and found["kv_tokens"] > 0
    # Each rank also has its workspace, the embeddings and the layers that are not shared out.
    assert weight_bytes / n_gpus < found["model_bytes"] < weight_bytes / n_gpus + 12 * GIB


def test_ranks_share_out_kv_heads():
    assert size(QWEN3, "--tp 4")["kv_bytes_per_token"] == 147_456 // 4
    assert "4 GPUs of 16 GiB hold it (--tp 4)" in baton("size", "--model", V2_LITE, "--gpu-gib", 16).stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--gpu-gib 2", "--gpu-gib"), ("--max-context 50000", "limit of 40960"), ("--model /nowhere", "/nowhere")],
)
def test_errors_name_their_cause(flags, cause):
    done = baton("size", "--model", QWEN3, *flags.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
