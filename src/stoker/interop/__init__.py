"""Models in and out: any kind of MODEL argument, and Hugging Face folders."""

from stoker.interop.families import export_obstacle
from stoker.interop.models import export, open_model

__all__ = ["export", "export_obstacle", "open_model"]
