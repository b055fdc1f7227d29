"""The soak's judgement of memory."""

import random

import pytest
from growth import steady_growth


@pytest.mark.parametrize("leaked_mib", [0, 5])
def test_late_buffers_are_no_leak_and_hide_none(leaked_mib: int) -> None:
    for seed in range(200):
        draw, n = random.Random(seed), 900
        buffers = [(draw.randrange(n), draw.uniform(0.5, 4.5)) for _ in range(draw.randrange(8))]
        samples = [
            40 + leaked_mib * i / n + sum(mib for first, mib in buffers if i >= first) + draw.uniform(0, 0.1)
            for i in range(n)
        ]
        assert (steady_growth(samples) > 3) == bool(leaked_mib), seed
