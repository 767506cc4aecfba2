"""RWKV-4's weighted average of past values (Peng et al. 2023)."""

from functools import partial

import torch
from torch import Tensor

from stoker.kernels.backend import runs_triton
from stoker.kernels.recurrence import Advanced, Carried, check_rows, check_shapes, recur, scan_reference


def wkv(
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    bonus: Tensor,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """For each channel, the mean of v up to token t. Token j < t weighs `exp(k + (t - 1 - j) decay)`, and t itself
    `exp(k + bonus)`. No size of k overflows.

    k, v and the result: (batch, length, channels). decay, at most 0, and bonus: (channels,). A slot's state:
    (3, channels), the numerator, the denominator, and the exponent that has been taken out of both.
    """
    check_rows(v, 3, (3, v.shape[-1]), opens_document, carried)
    check_shapes(k=(k, v.shape), decay=(decay, v.shape[2:]), bonus=(bonus, v.shape[2:]))
    if runs_triton(v):
        from stoker.kernels.gpu.rwkv import forward, resume

        return forward(k, v, decay, bonus, opens_document) if carried is None else resume(k, v, decay, bonus, carried)
    return wkv_reference(k, v, decay, bonus, opens_document=opens_document, carried=carried)


def wkv_reference(
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    bonus: Tensor,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    advance = partial(_advance, decay, bonus)
    return scan_reference(advance, (k, v), (3, v.shape[2]), opens_document, carried, chunk=128).to(v.dtype)


def _advance(decay: Tensor, bonus: Tensor, state: Tensor, opens: Tensor, k: Tensor, v: Tensor) -> Advanced:
    with torch.no_grad():  # the exponents cancel, so they have no gradient
        exponents, forget = [state[:, 2]], torch.where(opens[..., None], -torch.inf, decay)
        for key, fade in zip(k.unbind(1), forget.unbind(1), strict=True):
            exponents.append(torch.maximum(exponents[-1] + fade, key))
        tops = torch.stack(exponents, 1)
        before, after = tops[:, :-1].masked_fill(opens[..., None], -torch.inf), tops[:, 1:]
        top = torch.maximum(before, k + bonus)
    pair = torch.stack([v, torch.ones_like(v)], 2)
    sums = recur(state[:, :2], (before - after + decay).exp()[:, :, None], (k - after).exp()[:, :, None] * pair)
    past = torch.cat([state[:, None, :2], sums[:, :-1]], 1)
    total = (before - top).exp()[:, :, None] * past + (k - top + bonus).exp()[:, :, None] * pair
    return torch.div(*total.unbind(2)), torch.cat([sums[:, -1], after[:, -1:]], 1)
