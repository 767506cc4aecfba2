"""Looking up token vectors, and adding a share of them to a later layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    """tokens: (...) integers. table: (vocabulary, width). On the Triton path an unknown token gives NaN."""
    if table.dim() != 2 or tokens.is_floating_point():
        raise ValueError("embed needs integer tokens and a table of the shape (vocabulary, width)")
    if runs_triton(table):
        from stoker.kernels.gpu import embedding as gpu

        return gpu.embed(tokens, table, table.requires_grad and torch.is_grad_enabled())[0]
    return embed_reference(tokens, table)


def embed_reference(tokens: Tensor, table: Tensor) -> Tensor:
    return F.embedding(tokens, table)


def add_scaled(x: Tensor, other: Tensor, scales: Tensor) -> Tensor:
    """`x + other * scales`, for x and other of (..., width) and scales of (width,)."""
    if (other.shape, other.dtype) != (x.shape, x.dtype) or scales.shape != x.shape[-1:]:
        raise ValueError("other must have the shape and dtype of x, and scales its width")
    if runs_triton(x):
        from stoker.kernels.gpu import add_scaled as gpu

        return gpu.add_scaled(x, other, scales)
    return add_scaled_reference(x, other, scales)


def add_scaled_reference(x: Tensor, other: Tensor, scales: Tensor) -> Tensor:
    return (x + upcast(other) * scales).to(x.dtype)
