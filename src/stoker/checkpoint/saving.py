"""OLD FORM."""

from stoker.checkpoint.manager import CheckpointManager as Saver
from stoker.checkpoint.manager import require_space

__all__ = ["Saver", "require_space"]
