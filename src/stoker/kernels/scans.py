"""The recurrent layers' scans: a causal convolution, linear attention, Mamba's and S4D's state spaces, and RWKV.

Each scan takes tensors of (batch, length, ...) and one of two keywords. `opens_document`, (batch, length) bool, is true
where the state starts again from zero. With `carried`, the one row holds the new tokens of many sequences, each of
which goes on from its slot's state and leaves its new state there. That form has no gradient.

A scan's reference only says how to advance the state over a chunk of tokens, and `_scan` does the rest.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker.kernels.backend import runs_triton, upcast
from stoker.kernels.paged import Carried

# It takes the state before a chunk, where the chunk resets it, and its inputs. It returns the outputs and the state.
Advance = Callable[..., tuple[Tensor, Tensor]]

_MAX_KEPT_STATES = 2**23  # past this many numbers in all tokens' states, the selective scan's reference recomputes them


def _check_shapes(**operands: tuple[Tensor | None, Sequence[int]]) -> None:
    for name, (tensor, shape) in operands.items():
        if tensor is not None and tensor.shape != tuple(shape):
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")


def _check_input(
    x: Tensor, dimensions: int, state_shape: Sequence[int], opens_document: Tensor | None, carried: Carried | None
) -> None:
    if x.dim() != dimensions or not x.numel():
        raise ValueError(f"the input must have {dimensions} dimensions, none of them empty, not {tuple(x.shape)}")
    if opens_document is not None and (opens_document.shape != x.shape[:2] or opens_document.dtype != torch.bool):
        raise ValueError(f"opens_document must be bool of the shape {tuple(x.shape[:2])}")
    if carried is None:
        return
    state = carried.state
    rows = len(carried.stretches.slots)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if opens_document is not None:
        raise ValueError("give opens_document or carried, not both")
    if x.shape[:2] != (1, rows):
        raise ValueError(f"carried describes one row of {rows} tokens, and the input has {tuple(x.shape[:2])}")
    if state.shape[1:] != tuple(state_shape) or state.dtype != dtype or not state[0].is_contiguous():
        raise ValueError(f"each slot's state must be contiguous {dtype} of the shape {tuple(state_shape)}")


def _scan(
    advance: Advance,
    inputs: Sequence[Tensor],
    state_shape: Sequence[int],
    opens_document: Tensor | None,
    carried: Carried | None,
    chunk: int,
    recompute: bool = False,
) -> Tensor:
    """Runs `advance` over `chunk` tokens at a time, in at least fp32. `recompute` keeps only the chunks' states."""

    def over_chunks(state: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for parts in zip(*(sequence.split(chunk, 1) for sequence in sequences), strict=True):
            if recompute and torch.is_grad_enabled():
                out, state = checkpoint(advance, state, *parts, use_reentrant=False, preserve_rng_state=False)
            else:
                out, state = advance(state, *parts)
            outputs.append(out)
        return torch.cat(outputs, 1), state

    inputs = [upcast(tensor) for tensor in inputs]
    if carried is None:
        resets = inputs[0].new_zeros(inputs[0].shape[:2], dtype=torch.bool)
        resets[:, 0] = True
        if opens_document is not None:
            resets = resets | opens_document
        return over_chunks(inputs[0].new_zeros(len(resets), *state_shape), resets, *inputs)[0]

    outputs = []
    with torch.no_grad():
        for rows, length in carried.stretches.groups:
            resets = carried.stretches.resets[rows].view(-1, length)
            slots = carried.stretches.slots[rows][::length].long()
            is_new = resets[:, 0].view(-1, *(1 for _ in state_shape))
            state = carried.state[slots].masked_fill_(is_new, 0)
            out, state = over_chunks(state, resets, *(x[0, rows].unflatten(0, resets.shape) for x in inputs))
            carried.state[slots] = state
            outputs.append(out.flatten(0, 1))
    return torch.cat(outputs)[None]


def _visibility(resets: Tensor) -> tuple[Tensor, Tensor]:
    """In a chunk: whether token i sees token j, (batch, i, j), and whether it sees the state before the chunk."""
    document = resets.cumsum(1)
    return (document[:, :, None] == document[:, None]).tril(), document == 0


def _recur(state: Tensor, factors: Tensor, terms: Tensor) -> Tensor:
    """Returns every `state = factor * state + term` along dimension 1."""
    states = []
    for factor, term in zip(factors.unbind(1), terms.unbind(1), strict=True):
        state = torch.addcmul(term, factor, state)
        states.append(state)
    return torch.stack(states, 1)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """The bias plus a weighted sum of each channel's last few values, and then SiLU if asked for.

    It precedes Mamba's scans, and RWKV's token shift is one of two taps. x and the result: (batch, length, channels).
    weight: (channels, taps), whose last tap is the token's own, as in `Conv1d`. bias: (channels,). A slot's state:
    (taps - 1, channels), its latest inputs.
    """
    _check_input(x, 3, (weight.shape[-1] - 1, x.shape[-1]), opens_document, carried)
    _check_shapes(weight=(weight, (x.shape[2], max(1, weight.shape[-1]))), bias=(bias, x.shape[2:]))
    if runs_triton(x):
        from stoker.kernels.gpu import convolution as gpu

        if carried is None:
            return gpu.causal_conv(x, weight, bias, silu, opens_document)
        return gpu.forward(x, weight, bias, silu, carried)
    return causal_conv_reference(x, weight, bias, silu, opens_document=opens_document, carried=carried)


def causal_conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    past = weight.shape[1] - 1

    def advance(state: Tensor, resets: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        length = x.shape[1]
        window = torch.cat([state, x], 1)
        document = F.pad(resets.cumsum(1), (past, 0))[..., None]
        *earlier, last_tap = weight.T.contiguous()
        out = x * last_tap if bias is None else x * last_tap + bias
        for first, tap in enumerate(earlier):
            seen = document[:, first : first + length] == document[:, past:]
            out = out + window[:, first : first + length] * seen * tap
        if silu:
            out = F.silu(out)
        return out, window[:, length:] * (document[:, length:] == document[:, -1:])

    return _scan(advance, (x,), (past, x.shape[2]), opens_document, carried, x.shape[1]).to(x.dtype)


def linear_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """Linear attention (Katharopoulos et al. 2020) with a scalar decay, which is also Mamba-2's scan (Dao and Gu 2024).

    For each head and token, `S = exp(decay) S + kᵀ v`, and the output is `q S`. Nothing is scaled or normalised.
    q, k: (batch, length, groups, keys), each group shared by consecutive heads. v and the result: (batch, length,
    heads, values). decay: (batch, length, heads), at most 0. A slot's state: (heads, keys, values).
    """
    _check_input(v, 4, (*v.shape[2:3], q.shape[-1], v.shape[-1]), opens_document, carried)
    if q.dim() != 4 or not q.numel() or v.shape[2] % q.shape[2] or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q and k must have v's dtype, and a number of groups that divides its {v.shape[2]} heads")
    _check_shapes(q=(q, (*v.shape[:2], *q.shape[2:])), k=(k, q.shape), decay=(decay, v.shape[:3]))
    if runs_triton(v):
        from stoker.kernels.gpu import linear_attention as gpu

        if carried is None:
            return gpu.linear_scan(q, k, v, decay, opens_document)
        return gpu.forward(q, k, v, decay, carried)
    return linear_scan_reference(q, k, v, decay, opens_document=opens_document, carried=carried)


def linear_scan_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    inputs = (q, k, v) if decay is None else (q, k, v, decay)
    state_shape = (v.shape[2], q.shape[3], v.shape[3])
    return _scan(_advance_linear, inputs, state_shape, opens_document, carried, chunk=64).to(v.dtype)


def _advance_linear(
    state: Tensor, resets: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    # Everything becomes (batch, groups, heads of a group, tokens, ...).
    groups = q.shape[2]
    q, k, v = (x.transpose(1, 2).unflatten(1, (groups, -1)) for x in (q, k, v))
    state = state.unflatten(1, (groups, -1))
    visible, from_start = (mask[:, None, None].to(v.dtype) for mask in _visibility(resets))
    if decay is not None:
        decay = decay.mT.unflatten(1, (groups, -1))
        # Each pair's decays are summed on their own, since a difference of two long sums would lose digits.
        visible = visible * decay[..., None].expand(*decay.shape, decay.shape[-1]).tril(-1).cumsum(-2).exp()
        from_start = from_start * decay.cumsum(-1).exp()
    out = (q @ k.mT * visible) @ v + from_start[..., None] * (q @ state)
    state = from_start[..., -1, None, None] * state + k.mT @ (visible[..., -1, :, None] * v)
    return out.flatten(1, 2).transpose(1, 2), state.flatten(1, 2)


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
    """Mamba's scan (Gu and Dao 2023).

    With `Δ = softplus(step)`: `h = exp(Δ rate) h + Δ x b`, and the output is `(h · c + skip x) silu(gate)`.
    x, step, gate and the result: (batch, length, channels). rate, the paper's A: (channels, modes), at most 0.
    b, c: (batch, length, modes). skip, the paper's D: (channels,). A slot's state: (channels, modes).
    """
    _check_input(x, 3, rate.shape, opens_document, carried)
    channels, modes = x.shape[2], rate.shape[-1]
    _check_shapes(rate=(rate, (channels, modes)), skip=(skip, (channels,)), step=(step, x.shape), gate=(gate, x.shape))
    _check_shapes(b=(b, (*x.shape[:2], modes)), c=(c, b.shape))
    operands = x, step, rate, b, c, skip, gate
    if runs_triton(x):
        from stoker.kernels.gpu import selective_scan as gpu

        if carried is None:
            return gpu.selective_scan(*operands, opens_document)
        return gpu.forward(*operands, carried)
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
    def advance(
        state: Tensor, resets: Tensor, x: Tensor, step: Tensor, b: Tensor, c: Tensor, gate: Tensor
    ) -> tuple[Tensor, Tensor]:
        step = F.softplus(step, threshold=40)
        factors = (step[..., None] * rate).exp() * ~resets[..., None, None]
        states = _recur(state, factors, (step * x)[..., None] * b[:, :, None])
        return ((states @ c[..., None])[..., 0] + skip * x) * F.silu(gate), states[:, -1]

    recompute = x.numel() * rate.shape[1] > _MAX_KEPT_STATES
    return _scan(advance, (x, step, b, c, gate), rate.shape, opens_document, carried, 16, recompute).to(x.dtype)


def diagonal_scan(
    x: Tensor, rate: Tensor, weight: Tensor, *, opens_document: Tensor | None = None, carried: Carried | None = None
) -> Tensor:
    """S4D's scan (Gu et al. 2022).

    For each channel, the complex `h = exp(rate) h + x`, and the output is the real part of `h · weight`.
    x and the result: (batch, length, channels). rate, weight: (channels, modes) complex, already discretised, with
    no real part of `rate` above 0. A slot's state: (channels, modes, 2), as real and imaginary parts.
    """
    _check_input(x, 3, (*rate.shape, 2), opens_document, carried)
    _check_shapes(rate=(rate, (x.shape[2], rate.shape[-1])), weight=(weight, rate.shape))
    if not (rate.is_complex() and weight.is_complex()):
        raise ValueError("rate and weight must be complex")
    if runs_triton(x):
        from stoker.kernels.gpu import diagonal_scan as gpu

        pole, weight = (torch.view_as_real(z.resolve_conj()) for z in (rate.exp(), weight))
        if carried is None:
            return gpu.diagonal_scan(x, pole, weight, opens_document)
        return gpu.forward(x, pole, weight, carried)
    return diagonal_scan_reference(x, rate, weight, opens_document=opens_document, carried=carried)


def diagonal_scan_reference(
    x: Tensor, rate: Tensor, weight: Tensor, *, opens_document: Tensor | None = None, carried: Carried | None = None
) -> Tensor:
    """Inside a chunk it is a convolution, whose kernel is the response to one impulse."""
    chunk = min(16, x.shape[1])
    dtype = torch.promote_types(x.dtype, torch.complex64)
    powers = (rate.to(dtype)[:, None] * torch.arange(chunk + 1, device=x.device)[:, None]).exp()
    advance = partial(_advance_diagonal, powers, powers * weight.to(dtype)[:, None])
    return _scan(advance, (x,), (*rate.shape, 2), opens_document, carried, chunk).to(x.dtype)


def _advance_diagonal(
    powers: Tensor, responses: Tensor, state: Tensor, resets: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """powers, responses: (channels, lags, modes)."""
    length, h = x.shape[1], torch.view_as_complex(state)
    visible, from_start = _visibility(resets)
    token = torch.arange(length, device=x.device)
    kernel = responses.real.sum(2).T[(token[:, None] - token).clamp(min=0)]  # (i, j, channels)
    out = (kernel * (visible[..., None] * x[:, None])).sum(2)
    out = out + from_start[..., None] * torch.einsum("bcm,ctm->btc", h, responses[:, 1 : length + 1]).real
    kept_inputs = (x * visible[:, -1, :, None]).flip(1).to(h.dtype)
    added = torch.einsum("btc,ctm->bcm", kept_inputs, powers[:, :length])
    h = from_start[:, -1, None, None] * powers[:, length] * h + added
    return out, torch.view_as_real(h)


def wkv(
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    bonus: Tensor,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """RWKV-4's weighted average of past values (Peng et al. 2023).

    For each channel, it is the mean of v up to token t. Token j < t weighs `exp(k + (t - 1 - j) decay)`, and t itself
    weighs `exp(k + bonus)`. No size of k overflows. k, v and the result: (batch, length, channels). decay, at most 0,
    and bonus: (channels,). A slot's state: (3, channels), the numerator, the denominator, and the exponent that has
    been taken out of both.
    """
    _check_input(v, 3, (3, v.shape[-1]), opens_document, carried)
    _check_shapes(k=(k, v.shape), decay=(decay, v.shape[2:]), bonus=(bonus, v.shape[2:]))
    if runs_triton(v):
        from stoker.kernels.gpu import rwkv as gpu

        if carried is None:
            return gpu.wkv(k, v, decay, bonus, opens_document)
        return gpu.forward(k, v, decay, bonus, carried)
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
    advance = partial(_advance_wkv, decay, bonus)
    return _scan(advance, (k, v), (3, v.shape[2]), opens_document, carried, chunk=128).to(v.dtype)


def _advance_wkv(
    decay: Tensor, bonus: Tensor, state: Tensor, resets: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():  # the exponents cancel, so they have no gradient
        exponents = [state[:, 2]]
        decays = torch.where(resets[..., None], -torch.inf, decay)
        for key, step_decay in zip(k.unbind(1), decays.unbind(1), strict=True):
            exponents.append(torch.maximum(exponents[-1] + step_decay, key))
        maxima = torch.stack(exponents, 1)
        before = maxima[:, :-1].masked_fill(resets[..., None], -torch.inf)
        after = maxima[:, 1:]
        out_max = torch.maximum(before, k + bonus)
    v_and_one = torch.stack([v, torch.ones_like(v)], 2)
    sums = _recur(state[:, :2], (before - after + decay).exp()[:, :, None], (k - after).exp()[:, :, None] * v_and_one)
    past = torch.cat([state[:, None, :2], sums[:, :-1]], 1)
    total = (before - out_max).exp()[:, :, None] * past + (k - out_max + bonus).exp()[:, :, None] * v_and_one
    numerator, denominator = total.unbind(2)
    return numerator / denominator, torch.cat([sums[:, -1], after[:, -1:]], 1)
