"""Triton kernels for `rotate`. A head is its two halves, a and b.

    (a, b) = w * x / rms(x), if there is a weight          y = (a cos - b sin, b cos + a sin)

The gradient rotates dy the other way, then goes through the RMSNorm as in `norm.py`. A program takes a few
tokens and walks along their heads, so it loads their angles once. V's heads are only copied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, dense, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.sums import row_total
from stoker.kernels.overlap import on_side_stream

AHEAD = tl.constexpr(3)  # steps whose loads are in flight
FEW_TOKENS = 512


@triton.jit
def _halves(start: Pointer, inside: Block, HALF: tl.constexpr) -> Block:
    a, b = tl.load(start, inside, other=0.0), tl.load(start + HALF, inside, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _turn_heads(
    out: Pointer, source: Pointer, x: Pointer, weight: Pointer, partials: Pointer,
    c: Block, s: Block, column: Block, inside: Block, eps: Scalar,
    FIRST: tl.constexpr, END: tl.constexpr, STEP: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Heads FIRST to END of `source`, which is x or dy, STEP at a time. Tiles are (tokens, heads, columns)."""
    if weight is not None:
        wa, wb = _halves(weight + column, column < HALF, HALF)
    dwa = tl.zeros((c.shape[0], STEP, c.shape[2]), tl.float32)
    dwb = tl.zeros((c.shape[0], STEP, c.shape[2]), tl.float32)
    for head in tl.range(FIRST, END, STEP, num_stages=AHEAD):
        at = head * 2 * HALF
        a, b = _halves(source + at, inside, HALF)
        if weight is not None:
            na, nb = _halves(x + at, inside, HALF) if BACKWARD else (a, b)
            r = tl.where(inside, tl.rsqrt(tl.sum(na * na + nb * nb, 2, keep_dims=True) / (2 * HALF) + eps), 0.0)
            na, nb = na * r, nb * r
        if BACKWARD:
            a, b = a * c + b * s, b * c - a * s
            if weight is not None:
                dwa += a * na
                dwb += b * nb
                a, b = a * wa, b * wb
                along = tl.sum(a * na + b * nb, 2, keep_dims=True) / (2 * HALF)
                a, b = r * (a - na * along), r * (b - nb * along)
        else:
            if weight is not None:
                a, b = na * wa, nb * wb
            a, b = a * c - b * s, b * c + a * s
        tl.store(out + at, a, inside)
        tl.store(out + at + HALF, b, inside)
    if BACKWARD and weight is not None:
        across = tl.arange(0, c.shape[2])
        tl.store(partials + across, tl.sum(tl.sum(dwa, 1), 0), across < HALF)
        tl.store(partials + across + HALF, tl.sum(tl.sum(dwb, 1), 0), across < HALF)


@triton.jit(do_not_specialize=["tokens", "period"])
def _rotate(
    out: Pointer, partials: Pointer, source: Pointer, x: Pointer, cos: Pointer, sin: Pointer,
    q_weight: Pointer, k_weight: Pointer,
    tokens: Scalar, period: Scalar, source_stride: Scalar, x_stride: Scalar, eps: Scalar,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    inside = (token < tokens) & (column < HALF)
    angle = (token % period).to(tl.int64) * HALF + column
    c = tl.load(cos + angle, inside, other=0.0).to(tl.float32)
    s = tl.load(sin + angle, inside, other=0.0).to(tl.float32)

    within, token = tl.arange(0, STEP)[None, :, None] * (2 * HALF) + column, token.to(tl.int64)
    K: tl.constexpr = HEADS - 2 * KV_HEADS
    V: tl.constexpr = HEADS - KV_HEADS
    out += token * (HEADS * 2 * HALF) + within
    source += token * source_stride + within
    x += token * x_stride + within
    partials += tl.program_id(0) * (4 * HALF)
    _turn_heads(out, source, x, q_weight, partials, c, s, column, inside, eps, 0, K, STEP, HALF, BACKWARD)
    _turn_heads(out, source, x, k_weight, partials + 2 * HALF, c, s, column, inside, eps, K, V, STEP, HALF, BACKWARD)
    for at in tl.range(V * 2 * HALF, HEADS * 2 * HALF, STEP * 2 * HALF, num_stages=AHEAD):
        a, b = _halves(source + at, inside, HALF)
        tl.store(out + at, a, inside)
        tl.store(out + at + HALF, b, inside)


def _tile(x: Tensor, kv_heads: int) -> dict[str, int]:
    """A few tokens, as in decoding, leave the GPU idle, so the time is that of one program's steps."""
    few = x.shape[0] * x.shape[1] <= FEW_TOKENS
    step = next(n for n in (16, 8, 4, 2, 1) if (few or n <= 4) and x.shape[2] % n == 0 and kv_heads % n == 0)
    columns = triton.next_power_of_2(x.shape[3] // 2)
    return {"TOKENS": max(1, 512 // (step * columns)), "STEP": step, "COLUMNS": columns, "num_warps": 4 if few else 2}


def _outputs(x: Tensor, tile: dict[str, int]) -> tuple[Tensor, Tensor]:
    programs = -(-x.shape[0] * x.shape[1] // tile["TOKENS"])
    return x.new_empty(x.shape), x.new_empty(programs, 2 * x.shape[3], dtype=torch.float32)


def _run(
    source: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None,
    kv_heads: int, eps: float, backward: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the result, and each program's partial gradients of the two weights."""
    heads, size = source.shape[2:]
    rows = as_rows(source.flatten(2))
    x_rows = rows if x is None else as_rows(x.flatten(2))
    tile = _tile(source, kv_heads)
    out, partials = _outputs(source, tile)
    launch(
        _rotate, len(partials),
        out, partials, rows, x_rows, dense(cos), dense(sin), dense(q_weight), dense(k_weight),
        len(rows), cos.numel() // (size // 2), rows.stride(0), x_rows.stride(0), eps,
        HEADS=heads, KV_HEADS=kv_heads, HALF=size // 2, BACKWARD=backward, **tile,
    )  # fmt: skip
    return out, partials


@custom_op("rotate")
def forward(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, kv_heads: int, eps: float) -> Tensor:
    q_weight, k_weight = (None, None) if gains is None else gains
    return _run(x, None, cos, sin, q_weight, k_weight, kv_heads, eps, backward=False)[0]


@custom_op("rotate_backward")
def backward(
    d_y: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, gains: Tensor | None, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of x, and rows whose sum is that of the gains. x is needed only with gains."""
    q_weight, k_weight = (None, None) if gains is None else gains
    return _run(d_y, x, cos, sin, q_weight, k_weight, kv_heads, eps, backward=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, gains, *ctx.options = inputs
    ctx.save_for_backward(None if gains is None else x, cos, sin, gains)


def _gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin, gains = ctx.saved_tensors
    d_x, partials = backward(d_y, x, cos, sin, gains, *ctx.options)
    d_gains = None if gains is None else on_side_stream(row_total, partials, gains.dtype).view(gains.shape)
    return d_x, None, None, d_gains, None, None


forward.register_fake(lambda x, *_: x.new_empty(x.shape))
backward.register_fake(lambda d_y, x, cos, sin, gains, kv_heads, eps: _outputs(d_y, _tile(d_y, kv_heads)))
forward.register_autograd(_gradient, setup_context=_save)
