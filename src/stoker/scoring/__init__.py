"""How well a model predicts text."""

from stoker.scoring.text import Score, Windows, evaluate

__all__ = ["Score", "Windows", "evaluate"]
