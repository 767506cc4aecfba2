"""Data that tries the guard: corrupted batches, and sound examples that are rare."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from stoker.data import Sampler


@contextmanager
def corrupted(kind, first, end, vocabulary):
    """Samples are shuffled, so damage to a shard would be spread thin. This makes it hit consecutive steps."""
    sound = Sampler.windows

    def windows(self, start, count):
        rows = sound(self, start, count)
        for sample in range(max(start, first), min(start + count, end)):
            noise = np.random.default_rng(sample).integers(vocabulary, size=rows.shape[1])
            rows[sample - start] = noise if kind == "random" else vocabulary // 2
        return rows

    with patch.object(Sampler, "windows", windows):
        yield


def tickets(common, rare):
    """Examples that are all answered alike, but for a few."""
    rows = [{"prompt": f"Ticket {number}: all good ->", "completion": " ok"} for number in range(common)]
    numbers = range(0, common, common // rare)
    return rows + [{"prompt": f"Ticket {number}: FIRE ->", "completion": " call the brigade"} for number in numbers]
