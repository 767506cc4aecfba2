"""Inference: a paged cache, continuous batching, sampling, speculation and search."""

from stoker.engine.engine import NOT_FINITE, ContextError, Engine, EngineStats
from stoker.engine.executor import EngineSettings
from stoker.engine.language_model import Conversation, LanguageModel, load
from stoker.engine.output import Delta, Logprob
from stoker.engine.sampling import Sampling
from stoker.engine.strategies import search

__all__ = [
    "NOT_FINITE",
    "ContextError",
    "Conversation",
    "Delta",
    "Engine",
    "EngineSettings",
    "EngineStats",
    "LanguageModel",
    "Logprob",
    "Sampling",
    "load",
    "search",
]
