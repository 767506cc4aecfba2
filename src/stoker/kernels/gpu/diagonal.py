"""`diagonal_scan`, token by token. With p = exp(rate), the pole, and w the weight:

    h = p h + x        y = Re(w · h)

dx is the same scan of dy, from the end. The parameters' gradients take a walk forward, with s = ∂h/∂p beside h:

    s = p s + h of the token before        dw = conj(Σ dy h)        dp = conj(w Σ dy s)

Complex tensors are real ones with a last dimension of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Walk,
    Warp,
    fresh,
    gathered,
    get_opens,
    get_tile,
    my_cells,
    my_slot,
    my_stretch,
    over_modes,
    pick,
    place,
    put_tile,
    register,
    spread,
    strided,
    tile_at,
)
from stoker.kernels.recurrence import Carried

FORWARD, BACKWARD = Warp(16, 1, 8, 3), Warp(8, 1, 8, 3)


@triton.jit
def _get_complex(z: Pointer, cell: Block, inside: Block) -> Block:
    real, imaginary = tl.split(tl.load(z + 2 * cell[:, :, :, None] + tl.arange(0, 2), inside[:, :, :, None], other=0.0))
    return real[None], imaginary[None]


@triton.jit
def _put_complex(z: Pointer, cell: Block, inside: Block, real: Block, imaginary: Block) -> None:
    pair = tl.join(tl.sum(real, 0), tl.sum(imaginary, 0))
    tl.store(z + 2 * cell[:, :, :, None] + tl.arange(0, 2), pair, inside[:, :, :, None])


@triton.jit
def _cleared(z: Block, opening: Scalar, t: tl.constexpr) -> Block:
    if opening is not None:
        z = tl.where(opening >> t & 1 != 0, 0.0, z[0]), tl.where(opening >> t & 1 != 0, 0.0, z[1])
    return z


@triton.jit
def _ring_steps(
    h: Block, p: Block, w: Block, xs: Block, opening: Scalar, left: Scalar, REVERSED: tl.constexpr
) -> Block:
    """Given `left`, the steps from there on leave the state alone."""
    ys = xs
    for turn in tl.static_range(xs.shape[0]):
        if not REVERSED:
            h = _cleared(h, opening, turn)
        x = pick(xs, xs.shape[0] - 1 - turn if REVERSED else turn)
        after = p[0] * h[0] + x - p[1] * h[1], p[0] * h[1] + p[1] * h[0]
        h = after if left is None else (tl.where(turn < left, after[0], h[0]), tl.where(turn < left, after[1], h[1]))
        ys = place(ys, xs.shape[0] - 1 - turn if REVERSED else turn, over_modes(w[0] * h[0]) - over_modes(w[1] * h[1]))
        if REVERSED:
            h = _cleared(h, opening, xs.shape[0] - 1 - turn)
    return h, ys


@triton.jit(do_not_specialize=["length"])
def _ring(
    out: Pointer, x: Pointer, x_stride: Scalar, poles: Pointer, weights: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, state: Pointer, slots: Pointer, slot_stride: Scalar,
    REVERSED: tl.constexpr,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Clearing the state costs a third as much as a step, so only tiles in which a document opens have code for it."""
    _, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    if length == 0:
        return
    column, cell, has_cell = my_cells(mine, WIDTH, MODES, GROUPS, INNER, LANES)
    p, w = _get_complex(poles, cell, has_cell), _get_complex(weights, cell, has_cell)
    h = tl.zeros_like(p[0]), tl.zeros_like(p[0])
    if state is not None:
        slot = my_slot(state, slots, slot_stride, opens, begin)[0]
        h = _get_complex(slot, cell, has_cell)
    for turn in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - turn if REVERSED else turn
        row, left = begin + first, length - first
        at, opening = tile_at(row, left, column, WIDTH, STEPS), get_opens(opens, row, left, STEPS)
        xs = spread(get_tile(x, x_stride, at), GROUPS)
        if state is not None:
            h, ys = _ring_steps(h, p, w, xs, opening, left, False)
        elif opens is not None and opening != 0:
            h, ys = _ring_steps(h, p, w, xs, opening, None, REVERSED)
        else:
            h, ys = _ring_steps(h, p, w, xs, None, None, REVERSED)
        put_tile(out, WIDTH, at, gathered(ys))
    if state is not None:
        _put_complex(slot, cell, has_cell, h[0], h[1])


@triton.jit
def _sum_steps(h: Block, s: Block, d_h: Block, d_s: Block, p: Block, xs: Block, d_ys: Block, opening: Scalar) -> Block:
    for t in tl.static_range(xs.shape[0]):
        h, s, d_y = _cleared(h, opening, t), _cleared(s, opening, t), pick(d_ys, t)
        s = p[0] * s[0] + h[0] - p[1] * s[1], p[0] * s[1] + h[1] + p[1] * s[0]
        h = p[0] * h[0] + pick(xs, t) - p[1] * h[1], p[0] * h[1] + p[1] * h[0]
        d_h, d_s = (d_h[0] + d_y * h[0], d_h[1] + d_y * h[1]), (d_s[0] + d_y * s[0], d_s[1] + d_y * s[1])
    return h, s, d_h, d_s


@triton.jit(do_not_specialize=["length"])
def _ring_again(
    d_poles: Pointer, d_weights: Pointer, d_out: Pointer, d_out_stride: Scalar, x: Pointer, x_stride: Scalar,
    poles: Pointer, weights: Pointer, opens: Pointer, bounds: Pointer, length: Scalar,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    stretch, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, cell, has_cell = my_cells(mine, WIDTH, MODES, GROUPS, INNER, LANES)
    p = _get_complex(poles, cell, has_cell)
    zero = tl.zeros_like(p[0]), tl.zeros_like(p[0])
    h, s, d_h, d_s = zero, zero, zero, zero
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        row, left = begin + first, length - first
        at, opening = tile_at(row, left, column, WIDTH, STEPS), get_opens(opens, row, left, STEPS)
        xs, d_ys = spread(get_tile(x, x_stride, at), GROUPS), spread(get_tile(d_out, d_out_stride, at), GROUPS)
        if opens is not None and opening != 0:
            h, s, d_h, d_s = _sum_steps(h, s, d_h, d_s, p, xs, d_ys, opening)
        else:
            h, s, d_h, d_s = _sum_steps(h, s, d_h, d_s, p, xs, d_ys, None)
    w, part = _get_complex(weights, cell, has_cell), stretch * (2 * WIDTH * MODES)
    _put_complex(d_poles + part, cell, has_cell, w[0] * d_s[0] - w[1] * d_s[1], -w[0] * d_s[1] - w[1] * d_s[0])
    _put_complex(d_weights + part, cell, has_cell, d_h[0], -d_h[1])


def _walk(x: Tensor, pole: Tensor, weight: Tensor, context: Tensor | Carried | None, reverse: bool = False) -> Tensor:
    out, walk = fresh(x), Walk.of(x, context)
    across, tile = FORWARD.plan(walk, *pole.shape[:2])
    launch(
        _ring, walk.stretches * across,
        out, *strided(x), pole.float().contiguous(), weight.float().contiguous(), *walk.where, *walk.memory,
        REVERSED=reverse, **tile,
    )  # fmt: skip
    return out


def resume(x: Tensor, pole: Tensor, weight: Tensor, carried: Carried) -> Tensor:
    return _walk(x, pole, weight, carried)


@custom_op("diagonal_scan")
def forward(x: Tensor, pole: Tensor, weight: Tensor, opens: Tensor | None) -> Tensor:
    return _walk(x, pole, weight, opens)


@custom_op("diagonal_scan_backward")
def backward(d_out: Tensor, x: Tensor, pole: Tensor, weight: Tensor, opens: Tensor | None) -> list[Tensor]:
    walk = Walk.of(x, opens)
    across, tile = BACKWARD.plan(walk, *pole.shape[:2])
    d_pole, d_weight = (x.new_empty(len(x), *pole.shape, dtype=torch.float32) for _ in range(2))
    launch(
        _ring_again, len(x) * across,
        d_pole, d_weight, *strided(d_out, x), pole.float().contiguous(), weight.float().contiguous(), *walk.where,
        **tile,
    )  # fmt: skip
    return [_walk(d_out, pole, weight, opens, True), d_pole.sum(0).to(pole.dtype), d_weight.sum(0).to(weight.dtype)]


register(forward, backward, shaped_like=0)
