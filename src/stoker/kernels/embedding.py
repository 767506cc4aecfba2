"""Looking up token vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton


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
