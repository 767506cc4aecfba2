"""The base classes and types that a plug-in builds on. `stoker.register` then makes its parts available by name."""

from stoker.config import Section
from stoker.interop.families import Family, GGUFArchitecture, UnsupportedError
from stoker.interop.families.llama import ROTARY, LlamaLike
from stoker.model import ForwardContext, ModelSpec, Transformer
from stoker.training.methods.base import TrainingMethod
from stoker.training.objective import Batch
from stoker.training.settings import RunSettings

__all__ = [
    "ROTARY",
    "Batch",
    "Family",
    "ForwardContext",
    "GGUFArchitecture",
    "LlamaLike",
    "ModelSpec",
    "RunSettings",
    "Section",
    "TrainingMethod",
    "Transformer",
    "UnsupportedError",
]
