"""Tells a leak from buffers that are added once."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

N_WINDOWS = 16


def steady_growth(samples: Sequence[float]) -> float:
    """What the typical rise from one window to the next adds up to. A leak raises every window, while a buffer that
    is added raises one, however large it is and whenever that happens."""
    edges = [len(samples) * i // N_WINDOWS for i in range(N_WINDOWS + 1)]
    levels = [statistics.median_low(samples[begin:end]) for begin, end in pairwise(edges)]
    return statistics.median(after - before for before, after in pairwise(levels)) * N_WINDOWS
