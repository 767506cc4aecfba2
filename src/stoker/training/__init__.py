"""The one training loop, and the `train` command around it."""

from stoker.training.api import TrainResult, train
from stoker.training.diagnosis import doctor

__all__ = ["TrainResult", "doctor", "train"]
