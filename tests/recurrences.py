"""Each scan as a plain recurrence, token by token, with inputs for it. Nothing here comes from Stoker's kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kernel_checks import make
from stoker import kernels


def _tokens(opens, step, *sequences):
    """`step` takes the state and one token of each sequence. The state starts as 0, and again in each document."""
    state, outputs = None, []
    for fresh, *token in zip(opens.unbind(1), *(x.unbind(1) for x in sequences), strict=True):
        state = 0 if state is None else state * ~fresh.view(-1, *[1] * (state.dim() - 1))
        out, state = step(state, *token)
        outputs.append(out)
    return torch.stack(outputs, 1)


def linear(opens, q, k, v, decay=None):
    def step(state, q, k, v, decay):
        state = decay.exp()[..., None, None] * state + k[..., :, None] * v[..., None, :]
        return (q[..., None] * state).sum(-2), state

    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return _tokens(opens, step, q, k, v, v.new_zeros(v.shape[:3]) if decay is None else decay)


def selective(opens, x, steps, rate, b, c, skip, gate):
    def step(state, x, delta, b, c):
        state = (delta[..., None] * rate).exp() * state + (delta * x)[..., None] * b[:, None]
        return (state * c[:, None]).sum(-1), state

    return (_tokens(opens, step, x, steps.logaddexp(steps.new_zeros(())), b, c) + skip * x) * gate * gate.sigmoid()


def diagonal(opens, x, rate, weight):
    def step(state, x):
        state = rate.exp() * state + x[..., None]
        return (state * weight).sum(-1).real, state

    return _tokens(opens, step, x)


def wkv(opens, k, v, decay, bonus):
    """float64 holds the exponentials of keys up to 700 as they are."""

    def step(state, k, v):
        pair = torch.stack([v, torch.ones_like(v)], 1)
        total = state + (k + bonus).exp()[:, None] * pair
        return total[:, 0] / total[:, 1], decay.exp() * state + k.exp()[:, None] * pair

    return _tokens(opens, step, k, v)


def conv(opens, x, weight, bias=None, silu=False):
    def step(state, x):
        state = torch.cat([(state + x.new_zeros(len(x), *weight.shape))[..., 1:], x[..., None]], -1)
        return (state * weight).sum(-1), state

    out = _tokens(opens, step, x) + (0 if bias is None else bias)
    return F.silu(out) if silu else out


class Scan(NamedTuple):
    op: Callable
    recurrence: Callable
    inputs: list
    by_token: tuple[int, ...]  # which inputs are (batch, length, ...)
    state_shape: tuple[int, ...]


def scan(name, rows, sizes, dtype, layout="dense"):
    """Rates run from hardly any forgetting to nearly all. Parameters are fp32 unless the tokens are float64."""
    wide = torch.promote_types(dtype, torch.float32)

    def tokens(*shape):
        return make((*rows, *shape), dtype, layout)

    def parameter(*shape):
        return make(shape, wide, "transposed")

    def rates(*shape):
        return -(2 * parameter(*shape) - 2).exp()

    if name in ("linear", "mamba2"):
        groups, heads, keys, values = sizes
        inputs = [tokens(groups, keys).mul(keys**-0.5), tokens(groups, keys), tokens(heads, values)]
        if name == "mamba2":
            inputs.append(F.softplus(parameter(*rows, heads)) * rates(heads))
        return Scan(kernels.linear_scan, linear, inputs, tuple(range(len(inputs))), (heads, keys, values))
    if name == "selective":
        channels, modes = sizes
        x, step, gate, b, c = tokens(channels), tokens(channels) * 2 - 2, tokens(channels), tokens(modes), tokens(modes)
        inputs = [x, step, rates(*sizes), b, c, parameter(channels), gate]
        return Scan(kernels.selective_scan, selective, inputs, (0, 1, 3, 4, 6), sizes)
    if name == "diagonal":
        rate = torch.complex(rates(*sizes) - 0.01, parameter(*sizes))
        inputs = [tokens(sizes[0]), rate, torch.complex(parameter(*sizes), parameter(*sizes))]
        return Scan(kernels.diagonal_scan, diagonal, inputs, (0,), (*sizes, 2))
    if name == "wkv":
        inputs = [tokens(*sizes), tokens(*sizes), rates(*sizes), parameter(*sizes)]
        return Scan(kernels.wkv, wkv, inputs, (0, 1), (3, *sizes))
    (channels, taps), silu = sizes, name == "conv"  # and "shift" has neither a bias nor SiLU
    inputs = [tokens(channels), parameter(*sizes), *[parameter(channels)] * silu]
    return Scan(partial(kernels.causal_conv, silu=silu), partial(conv, silu=silu), inputs, (0,), (taps - 1, channels))
