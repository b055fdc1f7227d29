"""Each family against transformers in float32, on small checkpoints with uneven sizes."""

import json
from pathlib import Path

import pytest
from cluster import DATA, PLAIN, at_once, start

# BF16 activations move these log-probabilities by about 0.02; a wrong feature moves them by tenths or more.
MEAN_TOLERANCE = 0.05


@pytest.mark.parametrize("model", sorted((DATA / "families").iterdir()), ids=lambda path: path.name)
def test_family_matches_transformers_with_the_same_bits_on_every_route(model: Path) -> None:
    cases = json.loads((model / "reference.json").read_text())["cases"]
    requests = [
        {"prompt": case["prompt"], "max_tokens": len(case["reply"]), "ignore_eos": True, "logprobs": 5}
        for case in cases
    ]
    with start(PLAIN, model=model) as cluster:
        wanted = [cluster.ask(request) for request in requests]
    errors = []
    for answer, case in zip(wanted, cases, strict=True):
        assert answer.ids == case["reply"]
        for got, reference in zip(answer.top_logprobs, case["top_logprobs"], strict=True):
            errors += [abs(a - b) for a, b in zip(got[:2], reference[:2], strict=True)]
    assert sum(errors) / len(errors) < MEAN_TOLERANCE

    with start("--split always --chunk-tokens 37", model=model) as cluster:
        assert at_once(cluster.ask, requests) == wanted
        warm = at_once(cluster.ask, requests)
        assert warm == wanted
        assert max(answer.cached for answer in warm) > 0
