from stoker.training.callback import EventLogger
from stoker.training.callbacks.validation import Validation

__all__ = ["EventLogger", "Validation"]
