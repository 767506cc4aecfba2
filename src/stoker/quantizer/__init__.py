"""Quantising a model: the methods, their calibration, and what the result has cost."""

from stoker.quantizer.api import quantize
from stoker.quantizer.result import QuantizeResult

__all__ = ["QuantizeResult", "quantize"]
