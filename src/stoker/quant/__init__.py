"""Matrices in fewer bits."""

from stoker.quant.packing import NF4, Grid, Packing, mark_outliers
from stoker.quant.settings import Quantization

__all__ = ["NF4", "Grid", "Packing", "Quantization", "mark_outliers"]
