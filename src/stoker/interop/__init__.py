"""Models in and out: any kind of MODEL argument, Hugging Face's and peft's folders, and GGUF files."""

from stoker.interop.exporting import export, warn_unless_exportable
from stoker.interop.loading import InMemoryModel, Model, merged, model_name, open_model, read_spec, reopening

__all__ = [
    "InMemoryModel",
    "Model",
    "export",
    "merged",
    "model_name",
    "open_model",
    "read_spec",
    "reopening",
    "warn_unless_exportable",
]
