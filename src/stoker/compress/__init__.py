"""Quantising a model: the methods, their calibration, and what the result has cost."""

from stoker.compress.command import quantize
from stoker.compress.result import QuantizeResult

__all__ = ["QuantizeResult", "quantize"]
