"""Training on many devices: the ranks, their mesh, and the model and the optimizer split over it."""

from stoker.parallel.settings import ParallelSettings

__all__ = ["ParallelSettings"]
