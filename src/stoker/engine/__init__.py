"""Inference: a loaded model, its cache, and sampling."""

from stoker.engine.language_model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
