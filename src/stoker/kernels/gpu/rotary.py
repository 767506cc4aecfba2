"""Triton kernels for `rotate`. A head x is its two halves, a and b.

    (a, b) = w * x / rms(x), with QK-norm          y = (a cos - b sin, b cos + a sin)

The gradient rotates dy the other way, and then goes through the RMSNorm as in `norm.py`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, ceil_div, contiguous, empty_like, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import on_side_stream

STAGES = tl.constexpr(3)  # groups of heads whose loads are in flight
FEW_TOKENS = 512


@triton.jit
def _load_halves(start: Pointer, mask: Block, HALF: tl.constexpr) -> Block:
    a = tl.load(start, mask, other=0.0)
    b = tl.load(start + HALF, mask, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _rotate_heads(
    out: Pointer,
    source: Pointer,
    x: Pointer,
    weight: Pointer,
    partials: Pointer,
    cos: Block,
    sin: Block,
    column: Block,
    mask: Block,
    eps: Scalar,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    BLOCK_H: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Rotates the heads from FIRST to END, BLOCK_H at a time. Tiles are (tokens, heads, columns)."""
    if weight is not None:
        wa, wb = _load_halves(weight + column, column < HALF, HALF)
    dwa = tl.zeros((cos.shape[0], BLOCK_H, cos.shape[2]), tl.float32)
    dwb = tl.zeros((cos.shape[0], BLOCK_H, cos.shape[2]), tl.float32)
    for head in tl.range(FIRST, END, BLOCK_H, num_stages=STAGES):
        offset = head * 2 * HALF
        a, b = _load_halves(source + offset, mask, HALF)
        if weight is not None:
            na, nb = _load_halves(x + offset, mask, HALF) if BACKWARD else (a, b)
            rstd = tl.where(mask, tl.rsqrt(tl.sum(na * na + nb * nb, 2, keep_dims=True) / (2 * HALF) + eps), 0.0)
            na, nb = na * rstd, nb * rstd
        if BACKWARD:
            a, b = a * cos + b * sin, b * cos - a * sin
            if weight is not None:
                dwa += a * na
                dwb += b * nb
                a, b = a * wa, b * wb
                projection = tl.sum(a * na + b * nb, 2, keep_dims=True) / (2 * HALF)
                a = rstd * (a - na * projection)
                b = rstd * (b - nb * projection)
        else:
            if weight is not None:
                a, b = na * wa, nb * wb
            a, b = a * cos - b * sin, b * cos + a * sin
        tl.store(out + offset, a, mask)
        tl.store(out + offset + HALF, b, mask)
    if BACKWARD and weight is not None:
        element = tl.arange(0, cos.shape[2])
        tl.store(partials + element, tl.sum(tl.sum(dwa, 1), 0), element < HALF)
        tl.store(partials + element + HALF, tl.sum(tl.sum(dwb, 1), 0), element < HALF)


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def _rotate_kernel(
    out: Pointer,
    partials: Pointer,
    source: Pointer,
    x: Pointer,
    cos: Pointer,
    sin: Pointer,
    q_weight: Pointer,
    k_weight: Pointer,
    tokens: Scalar,
    angle_rows: Scalar,
    out_stride: Scalar,
    source_stride: Scalar,
    x_stride: Scalar,
    eps: Scalar,
    HEADS: tl.constexpr,
    FIRST_K: tl.constexpr,
    FIRST_V: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`source` is x, or dy if BACKWARD. It and `out`: (tokens, HEADS, 2 HALF). cos and sin: (angle_rows, HALF).

    Each program takes BLOCK_T tokens and loops over their heads, so it loads their angles once. V's heads, if any,
    are only copied. Going backward, it writes its part of [d_q_weight | d_k_weight] to its row of `partials`.
    """
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    column = tl.arange(0, BLOCK_N)[None, None, :]
    mask = (token < tokens) & (column < HALF)
    angle = (token % angle_rows).to(tl.int64) * HALF + column
    c = tl.load(cos + angle, mask, other=0.0).to(tl.float32)
    s = tl.load(sin + angle, mask, other=0.0).to(tl.float32)

    element = tl.arange(0, BLOCK_H)[None, :, None] * (2 * HALF) + column
    token = token.to(tl.int64)
    out += token * out_stride + element
    source += token * source_stride + element
    x += token * x_stride + element
    partials += tl.program_id(0) * (4 * HALF)
    _rotate_heads(out, source, x, q_weight, partials, c, s, column, mask, eps, 0, FIRST_K, BLOCK_H, HALF, BACKWARD)
    _rotate_heads(
        out,
        source,
        x,
        k_weight,
        partials + 2 * HALF,
        c,
        s,
        column,
        mask,
        eps,
        FIRST_K,
        FIRST_V,
        BLOCK_H,
        HALF,
        BACKWARD,
    )
    for offset in tl.range(FIRST_V * 2 * HALF, HEADS * 2 * HALF, BLOCK_H * 2 * HALF, num_stages=STAGES):
        a, b = _load_halves(source + offset, mask, HALF)
        tl.store(out + offset, a, mask)
        tl.store(out + offset + HALF, b, mask)


def _tile(x: Tensor, kv_heads: int) -> dict[str, int]:
    """A few tokens, as in decoding, leave the GPU idle. A program then takes more heads at once."""
    batch, length, heads, size = x.shape
    few = batch * length <= FEW_TOKENS
    choices = (16, 8, 4, 2, 1) if few else (4, 2, 1)
    block_h = next(count for count in choices if heads % count == 0 and kv_heads % count == 0)
    block_n = triton.next_power_of_2(int(size) // 2)
    elements, num_warps = (512, 4) if few else (1024, 4) if block_h == 1 else (512, 2)
    block_t = max(1, elements // (block_h * block_n))
    return {"BLOCK_T": block_t, "BLOCK_H": block_h, "BLOCK_N": block_n, "num_warps": num_warps}


def _empty_partials(x: Tensor, kv_heads: int) -> Tensor:
    programs = ceil_div(x.shape[0] * x.shape[1], _tile(x, kv_heads)["BLOCK_T"])
    return x.new_empty(programs, 2 * x.shape[3], dtype=torch.float32)


def _launch_rotation(
    out: Tensor,
    source: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    gains: Tensor | None,
    kv_heads: int,
    eps: float,
    backward: bool,
) -> Tensor:
    """Fills `out`, which may lack V's heads, and returns the rows whose sum is the gradient of the gains."""
    heads, size = source.shape[2:]
    q_weight, k_weight = (None, None) if gains is None else gains
    rows = as_rows(source.flatten(2))
    x_rows = rows if x is None else as_rows(x.flatten(2))
    partials = _empty_partials(source, kv_heads)
    launch(
        _rotate_kernel,
        len(partials),
        out,
        partials,
        rows,
        x_rows,
        contiguous(cos),
        contiguous(sin),
        contiguous(q_weight),
        contiguous(k_weight),
        len(rows),
        cos.numel() // (size // 2),
        (out.shape[2] if out.is_contiguous() else heads) * size,  # a dimension of one element may have any stride
        rows.stride(0),
        x_rows.stride(0),
        eps,
        HEADS=out.shape[2],
        FIRST_K=heads - 2 * kv_heads,
        FIRST_V=heads - kv_heads,
        HALF=size // 2,
        BACKWARD=backward,
        **_tile(source, kv_heads),
    )
    return partials


@custom_op("rotate", fake=empty_like)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, kv_heads: int, eps: float) -> Tensor:
    y = empty_like(x)
    _launch_rotation(y, x, None, cos, sin, gains, kv_heads, eps, backward=False)
    return y


@custom_op(
    "rotate_backward",
    fake=lambda d_y, x, cos, sin, gains, kv_heads, eps: (empty_like(d_y), _empty_partials(d_y, kv_heads)),
)
def rotate_backward(
    d_y: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, gains: Tensor | None, kv_heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns dx, and rows whose sum is the gradient of the gains. x is needed only with gains."""
    d_x = empty_like(d_y)
    return d_x, _launch_rotation(d_x, d_y, x, cos, sin, gains, kv_heads, eps, backward=True)


def _empty_qk(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor, kv_heads: int, eps: float) -> Tensor:
    return empty_like(x[:, :, :-kv_heads])


@custom_op("rotate_qk", fake=_empty_qk)
def rotate_qk(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor, kv_heads: int, eps: float) -> Tensor:
    """Returns the heads of Q and K alone, for attention that reads V from x."""
    qk = _empty_qk(x, cos, sin, gains, kv_heads, eps)
    _launch_rotation(qk, x, None, cos, sin, gains, kv_heads, eps, backward=False)
    return qk


@custom_op(
    "rotate_qk_backward",
    fake=lambda d_y, x, cos, sin, gains, kv_heads, eps: _empty_partials(d_y, kv_heads),
    mutates=("d_y",),
)
def rotate_qk_backward(
    d_y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor, kv_heads: int, eps: float
) -> Tensor:
    """Turns a contiguous dy, with V's heads, into dx in place. Returns rows whose sum is the gradient of the gains."""
    return _launch_rotation(d_y[:, :, :-kv_heads], d_y, x, cos, sin, gains, kv_heads, eps, backward=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, gains, *ctx.options = inputs
    ctx.save_for_backward(None if gains is None else x, cos, sin, gains)


def _gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin, gains = ctx.saved_tensors
    d_x, partials = rotate_backward(d_y, x, cos, sin, gains, *ctx.options)
    d_gains = None if gains is None else on_side_stream(sum_rows, partials, gains.dtype).view(gains.shape)
    return d_x, None, None, d_gains, None, None


rotate.register_autograd(_gradient, setup_context=_save)
