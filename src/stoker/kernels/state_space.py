"""Diagonal state-space models: Mamba's selective scan (Gu and Dao 2023), and S4D's (Gu et al. 2022)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton
from stoker.kernels.recurrence import Advanced, Carried, check_rows, check_shapes, reach, recur, scan_reference

_KEPT_STATES = 2**23  # past this many numbers in all tokens' states, the selective scan's reference recomputes them


def selective_scan(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: Tensor,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """With `Δ = softplus(step)`: `h = exp(Δ rate) h + Δ x b`, and the output is `(h · c + skip x) silu(gate)`.

    x, step, gate and the result: (batch, length, channels). rate, the paper's A: (channels, modes), at most 0.
    b, c: (batch, length, modes). skip, the paper's D: (channels,). A slot's state: (channels, modes).
    """
    check_rows(x, 3, rate.shape, opens_document, carried)
    channels, modes = x.shape[2], rate.shape[-1]
    check_shapes(rate=(rate, (channels, modes)), skip=(skip, (channels,)), step=(step, x.shape), gate=(gate, x.shape))
    check_shapes(b=(b, (*x.shape[:2], modes)), c=(c, b.shape))
    operands = x, step, rate, b, c, skip, gate
    if runs_triton(x):
        from stoker.kernels.gpu.selective import forward, resume

        return forward(*operands, opens_document) if carried is None else resume(*operands, carried)
    return selective_scan_reference(*operands, opens_document=opens_document, carried=carried)


def selective_scan_reference(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: Tensor,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    def advance(state: Tensor, opens: Tensor, x: Tensor, step: Tensor, b: Tensor, c: Tensor, gate: Tensor) -> Advanced:
        step = F.softplus(step, threshold=40)
        factors = (step[..., None] * rate).exp() * ~opens[..., None, None]
        states = recur(state, factors, (step * x)[..., None] * b[:, :, None])
        return ((states @ c[..., None])[..., 0] + skip * x) * F.silu(gate), states[:, -1]

    many = x.numel() * rate.shape[1] > _KEPT_STATES
    return scan_reference(advance, (x, step, b, c, gate), rate.shape, opens_document, carried, 16, many).to(x.dtype)


def diagonal_scan(
    x: Tensor, rate: Tensor, weight: Tensor, *, opens_document: Tensor | None = None, carried: Carried | None = None
) -> Tensor:
    """For each channel, the complex `h = exp(rate) h + x`, and the output is the real part of `h · weight`.

    x and the result: (batch, length, channels). rate, weight: (channels, modes) complex, already discretised, with
    no real part of `rate` above 0. A slot's state: (channels, modes, 2), as real and imaginary parts.
    """
    check_rows(x, 3, (*rate.shape, 2), opens_document, carried)
    check_shapes(rate=(rate, (x.shape[2], rate.shape[-1])), weight=(weight, rate.shape))
    if not (rate.is_complex() and weight.is_complex()):
        raise ValueError("rate and weight must be complex")
    if runs_triton(x):
        from stoker.kernels.gpu.diagonal import forward, resume

        pole, weight = (torch.view_as_real(z.resolve_conj()) for z in (rate.exp(), weight))
        return forward(x, pole, weight, opens_document) if carried is None else resume(x, pole, weight, carried)
    return diagonal_scan_reference(x, rate, weight, opens_document=opens_document, carried=carried)


def diagonal_scan_reference(
    x: Tensor, rate: Tensor, weight: Tensor, *, opens_document: Tensor | None = None, carried: Carried | None = None
) -> Tensor:
    """Inside a chunk it is a convolution, whose kernel is the response to one impulse."""
    chunk, dtype = min(16, x.shape[1]), torch.promote_types(x.dtype, torch.complex64)
    powers = (rate.to(dtype)[:, None] * torch.arange(chunk + 1, device=x.device)[:, None]).exp()
    advance = partial(_advance_diagonal, powers, powers * weight.to(dtype)[:, None])
    return scan_reference(advance, (x,), (*rate.shape, 2), opens_document, carried, chunk).to(x.dtype)


def _advance_diagonal(powers: Tensor, responses: Tensor, state: Tensor, opens: Tensor, x: Tensor) -> Advanced:
    """powers, responses: (channels, lags, modes)."""
    length, h = x.shape[1], torch.view_as_complex(state)
    (within, entering), token = reach(opens), torch.arange(length, device=x.device)
    kernel = responses.real.sum(2).T[(token[:, None] - token).clamp(min=0)]  # (i, j, channels)
    out = (kernel * (within[..., None] * x[:, None])).sum(2)
    out = out + entering[..., None] * torch.einsum("bcm,ctm->btc", h, responses[:, 1 : length + 1]).real
    leaving = (x * within[:, -1, :, None]).flip(1).to(h.dtype)
    h = entering[:, -1, None, None] * powers[:, length] * h + torch.einsum("btc,ctm->bcm", leaving, powers[:, :length])
    return out, torch.view_as_real(h)
