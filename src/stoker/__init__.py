"""Stoker: from a folder of text to a trained language model.

The public API is the names in `__all__` and the `stoker.kernels` package. They load on first use,
so importing Stoker does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker import messages as _messages  # noqa: F401  (sets up the logger before a caller adjusts it)
from stoker.errors import StokerError
from stoker.registry import register

if TYPE_CHECKING:
    from stoker.data import prepare
    from stoker.diagnostics import doctor
    from stoker.engine import Engine, LanguageModel, load, search
    from stoker.interop import export
    from stoker.quantizer import quantize
    from stoker.scaling.plan import plan
    from stoker.scoring.evaluation import evaluate
    from stoker.training import train

__version__ = "0.1.0"
__all__ = [
    "Engine",
    "LanguageModel",
    "StokerError",
    "doctor",
    "evaluate",
    "export",
    "load",
    "plan",
    "prepare",
    "quantize",
    "register",
    "search",
    "train",
]

_HOMES = {
    "Engine": "engine",
    "LanguageModel": "engine",
    "doctor": "diagnostics",
    "evaluate": "scoring.evaluation",
    "export": "interop",
    "load": "engine",
    "plan": "scaling.plan",
    "prepare": "data",
    "quantize": "quantizer",
    "search": "engine",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("stoker.kernels")
    if name in _HOMES:
        return getattr(import_module(f"stoker.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'stoker' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "kernels", "__version__"]
