"""Dropout, the residual addition and the next norm, in one pass over memory."""

import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast
from stoker.kernels.dropout import keep_mask, row_seeds


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    center: bool = False,
    eps: float = 1e-5,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns `norm(summed)` and `summed`, where `summed = residual + dropout(x)`.

    x, residual: (..., width). `center` gives LayerNorm (Ba et al. 2016); without it this is RMSNorm
    (Zhang and Sennrich 2019). The dropout mask depends only on `salt` and on `keys`, an int32 for
    each row, which come from PyTorch's generator if not given.
    """
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        raise ValueError("residual must have the shape and dtype of x")
    if weight.shape != x.shape[-1:] or (bias is not None and bias.shape != weight.shape):
        raise ValueError(f"weight and bias must have the shape ({x.shape[-1]},)")
    keys = row_seeds(x, x.shape[:-1], dropout, keys)
    if runs_triton(x):
        from stoker.kernels.gpu import norm as gpu

        return gpu.add_norm(x, residual, weight, bias, keys, center, eps, dropout, salt)
    return add_norm_reference(x, residual, weight, bias, center=center, eps=eps, dropout=dropout, keys=keys, salt=salt)


def add_norm_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    center: bool = False,
    eps: float = 1e-5,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> tuple[Tensor, Tensor]:
    summed = upcast(x)
    if keys is not None:
        summed = summed * keep_mask(keys, salt, x.shape[-1], dropout) / (1 - dropout)
    if residual is not None:
        summed = summed + residual
    summed = summed.to(x.dtype)
    wide = upcast(summed)
    norm = F.layer_norm if center else F.rms_norm
    normed = norm(wide, weight.shape, weight.to(wide.dtype), eps=eps)
    if bias is not None:
        normed = normed + bias
    return normed.to(x.dtype), summed
