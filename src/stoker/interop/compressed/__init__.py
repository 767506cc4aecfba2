"""Quantised Hugging Face folders in the compressed-tensors format, which transformers and vLLM read."""

from stoker.interop.compressed.scheme import Scheme, scheme_for, scheme_in
from stoker.interop.compressed.tensors import PackedShards, their_tensors

__all__ = ["PackedShards", "Scheme", "scheme_for", "scheme_in", "their_tensors"]
