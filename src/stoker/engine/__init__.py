"""Inference: a paged cache, continuous batching, sampling, speculation and search."""

from stoker.engine.core import ContextError, Engine, EngineStats
from stoker.engine.language_model import LanguageModel, load
from stoker.engine.output import Delta, Logprob
from stoker.engine.sampling import Sampling
from stoker.engine.strategies import search

__all__ = ["ContextError", "Delta", "Engine", "EngineStats", "LanguageModel", "Logprob", "Sampling", "load", "search"]
