"""Quantising a model: the methods, their calibration, and what the result has cost."""

from stoker.quantizer.api import QuantizeResult, quantize

__all__ = ["QuantizeResult", "quantize"]
