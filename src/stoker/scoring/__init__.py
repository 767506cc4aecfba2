"""How well a model predicts text, and answers the questions of a task.

Training needs only the names here. `evaluation.py` has `stoker eval`, which also brings in the engine.
"""

from stoker.scoring.perplexity import Score, Windows

__all__ = ["Score", "Windows"]
