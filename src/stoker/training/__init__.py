"""The one training loop, and the `train` command around it."""

from stoker.training.api import TrainResult, train

__all__ = ["TrainResult", "train"]
