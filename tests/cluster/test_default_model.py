"""The real default model, fetched by `baton pull`, against tokenizers and transformers."""

import json
import os
import random
import statistics
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import DATA, Answer, Cluster, at_once, start
from command import baton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = json.loads((DATA / "default-model.json").read_text())
REQUESTS = [{"messages": c["messages"], "max_tokens": len(c["reply_ids"]), "logprobs": True} for c in CASES]
CLOSE_CALL = 0.15  # a margin that BF16 rounding can overturn

HARD_TEXTS = [
    "你好，世界！こんにちは 안녕하세요 Привет Γειά مرحبا שלום नमस्ते สวัสดี",
    "👍🏽 👨\u200d👩\u200d👧 🇯🇵 ❤\ufe0f 1\ufe0f\u20e3",
    "".join(map(chr, range(0x100))),
    "I'LL say it's 1234567 + 89.01,\r\n\tthey'Re  here \n\n<|im_start|>x<|im_end|><|im_end",
    "cafe\u0301 caf\u00e9 \ufb01 \u180e \u2028 \u3000 \ufeff \U0010ffff",
    *(unit * 20000 + "x" for unit in (" ", "a", "7", "\n ", "你", "!")),
]


def random_texts() -> Iterator[str]:
    rng, pieces = random.Random(0), [*"".join(HARD_TEXTS[:5]), " the", "  ", "'s", "<|im_end|>"]
    for _ in range(200):
        yield "".join(rng.choices(pieces, k=60)) + "".join(chr(rng.randrange(0xE000, 0x20000)) for _ in range(4))


@pytest.fixture(scope="module")
def folder() -> Path:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(f"{endpoint}/{MODEL}/resolve/main/config.json", timeout=20).close()
    except OSError as error:
        pytest.skip(f"the model hub does not answer: {error}")
    pulled = baton("pull", MODEL)
    assert pulled.returncode == 0, pulled.stderr
    return Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parent


@pytest.fixture(scope="module")
def split(folder: Path) -> Iterator[Cluster]:
    with start("--split always", model=MODEL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def answers(split: Cluster) -> list[Answer]:
    return [split.ask(request) for request in REQUESTS]


def test_hard_text_is_tokenized_as_tokenizers_does_it(split: Cluster, folder: Path) -> None:
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in (*HARD_TEXTS, *random_texts()):
        ids = reference.encode(text).ids
        assert split.json("/tokenize", {"prompt": text})["tokens"] == ids, repr(text[:200])
        assert split.json("/detokenize", {"tokens": ids})["prompt"] == reference.decode(ids, skip_special_tokens=False)


def test_chats_and_log_probabilities_match_transformers(answers: list[Answer]) -> None:
    assert len(CASES[-1]["prompt_ids"]) > 2500
    for answer, case in zip(answers, CASES, strict=True):
        assert answer.prefill
        assert answer.prompt_ids == case["prompt_ids"]
        errors = []
        for at, token in enumerate(case["reply_ids"]):
            if answer.ids[at] != token:
                assert case["margins"][at] < CLOSE_CALL
                break
            errors.append(abs(answer.logprobs[at] - case["logprobs"][at]))
        assert statistics.mean(errors) < 0.04
    assert "Paris" in answers[0].text


def test_bits_are_the_same_cached_and_unsplit_in_one_batch(split: Cluster, answers: list[Answer]) -> None:
    warm = at_once(split.ask, REQUESTS)
    assert warm == answers
    assert warm[-1].cached > 2400
    with start("--prefill 0 --chunk-tokens 333", model=MODEL) as unsplit:
        assert at_once(unsplit.ask, REQUESTS) == answers
