"""How well a model predicts text, and answers the questions of a task.

Training needs only the names here. `evaluation.py` has `stoker eval`, which also brings in the engine.
"""

from stoker.scoring.perplexity import Score, Windows

__all__ = ["Score", "Windows"]


def __getattr__(name: str) -> object:  # until their users import them from their own modules
    from importlib import import_module

    homes = {"TaskScore": "accuracy", "compare": "evaluation", "evaluate": "evaluation"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"stoker.scoring.{homes[name]}"), name)
