"""What the guard looks for under a reward."""

import math

from stoker.training.guard.spike_detector import Bounds, SpikeDetector


class NonFiniteDetector(SpikeDetector):
    """A policy's loss and gradient have no usual level.

    The loss rises as the policy leaves its start, and the gradient jumps from nothing whenever one completion of a hard
    prompt is right, which is the very step to learn from. So only what is not finite counts as trouble.
    """

    @property
    def bounds(self) -> Bounds:
        return Bounds(-math.inf, None, None)

    def _estimate(self, tolerance: float) -> None:
        """With no level there is no suspicion of a slow climb."""
