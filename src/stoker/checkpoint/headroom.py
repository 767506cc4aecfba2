"""OLD FORM."""

from stoker.hardware.host_memory import available_memory

__all__ = ["available_memory"]
