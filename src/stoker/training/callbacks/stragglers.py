"""Names a rank whose device has become slow. Ranks wait for each other, so the time of a step cannot tell which."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

_TRIES = 7  # the fastest counts, so that another program's turn on the device does not
_IN_A_ROW = 3


def probe_seconds(device: torch.device, dtype: torch.dtype) -> float:
    """The time of a computation that is the same on every rank, and needs no other."""
    if device.type != "cuda":
        angles, times = np.arange(10_000.0), []
        for _ in range(_TRIES):
            start = time.perf_counter()
            np.sin(angles)
            times.append(time.perf_counter() - start)
        return min(times)
    matrix, stream = torch.ones(4096, 4096, device=device, dtype=dtype), torch.cuda.current_stream(device)
    product, marks = torch.empty_like(matrix), [torch.cuda.Event(enable_timing=True) for _ in range(_TRIES + 1)]
    for mark in marks:
        torch.mm(matrix, matrix, out=product)
        mark.record(stream)
    marks[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000


class Stragglers:
    def __init__(self, device: torch.device) -> None:
        # A CPU's core can lose half its speed to the program on its other hardware thread.
        self._limit = 1.5 if device.type == "cuda" else 3.0
        self._strikes: Counter[int] = Counter()
        self._named: set[int] = set()

    def newly_slow(self, seconds: Sequence[float]) -> dict[int, float]:
        """Given each rank's probe, the ranks to name now, and their ratios to the median of the others."""
        slow = {}
        for rank, own in enumerate(seconds):
            ratio = own / statistics.median([*seconds[:rank], *seconds[rank + 1 :]])
            self._strikes[rank] = self._strikes[rank] + 1 if ratio > self._limit else 0
            if self._strikes[rank] >= _IN_A_ROW and rank not in self._named:
                slow[rank] = ratio
        self._named.update(slow)
        return slow
