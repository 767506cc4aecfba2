"""Models in and out: any kind of MODEL argument, and Hugging Face's and peft's folders."""

from stoker.interop.exporting import export, warn_unless_exportable
from stoker.interop.families import export_obstacle
from stoker.interop.models import as_start, merged, open_model

__all__ = ["as_start", "export", "export_obstacle", "merged", "open_model", "warn_unless_exportable"]
