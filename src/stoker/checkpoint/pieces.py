"""OLD FORM."""

from stoker.checkpoint.storage import StoredTensors

__all__ = ["StoredTensors"]
