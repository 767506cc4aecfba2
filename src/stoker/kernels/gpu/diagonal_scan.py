"""Triton kernels for `diagonal_scan`, token by token. With p = exp(rate), the pole, and w the weight:

    h = p h + x        y = Re(w · h)

dx is the same scan of dy, from the end. The parameters' gradients take a pass forward, with s = ∂h/∂p beside h:

    s = p s + h of the token before        dw = conj(Σ dy h)        dp = conj(w Σ dy s)

A complex tensor is a real one with a last dimension of two, and inside a kernel it is a pair of blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, empty_like, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Sequences,
    WarpTiling,
    fake_gradients,
    from_lanes,
    get_step,
    load_resets,
    load_steps,
    program_channels,
    program_sequence,
    register_scan_gradient,
    set_step,
    state_slot,
    store_steps,
    sum_modes,
    tile_index,
    to_lanes,
    with_strides,
)
from stoker.kernels.paged import Carried

FORWARD = WarpTiling(modes=16, groups=1, steps=8, stages=3)
BACKWARD = WarpTiling(modes=8, groups=1, steps=8, stages=3)


@triton.jit
def _load_complex(z: Pointer, offsets: Block, mask: Block) -> Block:
    real, imaginary = tl.split(
        tl.load(z + 2 * offsets[:, :, :, None] + tl.arange(0, 2), mask[:, :, :, None], other=0.0)
    )
    return real[None], imaginary[None]


@triton.jit
def _store_complex(z: Pointer, offsets: Block, mask: Block, real: Block, imaginary: Block) -> None:
    pair = tl.join(tl.sum(real, 0), tl.sum(imaginary, 0))
    tl.store(z + 2 * offsets[:, :, :, None] + tl.arange(0, 2), pair, mask[:, :, :, None])


@triton.jit
def _reset(z: Block, reset_bits: Scalar, t: tl.constexpr) -> Block:
    if reset_bits is not None:
        z = tl.where(reset_bits >> t & 1 != 0, 0.0, z[0]), tl.where(reset_bits >> t & 1 != 0, 0.0, z[1])
    return z


@triton.jit
def _scan_tile(
    h: Block, p: Block, w: Block, xs: Block, reset_bits: Scalar, remaining: Scalar, REVERSED: tl.constexpr
) -> Block:
    """Returns the state after a tile, and the tile's outputs. Given `remaining`, later steps leave the state alone."""
    ys = xs
    for t in tl.static_range(xs.shape[0]):
        if not REVERSED:
            h = _reset(h, reset_bits, t)
        x = get_step(xs, xs.shape[0] - 1 - t if REVERSED else t)
        next_h = p[0] * h[0] + x - p[1] * h[1], p[0] * h[1] + p[1] * h[0]
        h = (
            next_h
            if remaining is None
            else (tl.where(t < remaining, next_h[0], h[0]), tl.where(t < remaining, next_h[1], h[1]))
        )
        ys = set_step(ys, xs.shape[0] - 1 - t if REVERSED else t, sum_modes(w[0] * h[0]) - sum_modes(w[1] * h[1]))
        if REVERSED:
            h = _reset(h, reset_bits, xs.shape[0] - 1 - t)
    return h, ys


@triton.jit(do_not_specialize=["length"])
def _diagonal_scan_kernel(
    out: Pointer,
    x: Pointer,
    x_stride: Scalar,
    poles: Pointer,
    weights: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    state: Pointer,
    slots: Pointer,
    slot_stride: Scalar,
    REVERSED: tl.constexpr,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """x and out: (rows, WIDTH). poles and weights: (WIDTH, MODES). A program has GROUPS · LANES channels of a sequence.

    Resetting the state costs a third as much as a step, so only tiles in which a document opens run code for it.
    """
    _, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    if length == 0:
        return
    column, offsets, state_mask = program_channels(program, WIDTH, MODES, GROUPS, PADDED_MODES, LANES)
    p = _load_complex(poles, offsets, state_mask)
    w = _load_complex(weights, offsets, state_mask)
    h = tl.zeros_like(p[0]), tl.zeros_like(p[0])
    if state is not None:
        slot = state_slot(state, slots, slot_stride, resets, begin)[0]
        h = _load_complex(slot, offsets, state_mask)
    for offset in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - offset if REVERSED else offset
        row, remaining = begin + first, length - first
        index = tile_index(row, remaining, column, WIDTH, STEPS)
        reset_bits = load_resets(resets, row, remaining, STEPS)
        xs = to_lanes(load_steps(x, x_stride, index), GROUPS)
        if state is not None:
            h, ys = _scan_tile(h, p, w, xs, reset_bits, remaining, False)
        elif resets is not None and reset_bits != 0:
            h, ys = _scan_tile(h, p, w, xs, reset_bits, None, REVERSED)
        else:
            h, ys = _scan_tile(h, p, w, xs, None, None, REVERSED)
        store_steps(out, WIDTH, index, from_lanes(ys))
    if state is not None:
        _store_complex(slot, offsets, state_mask, h[0], h[1])


@triton.jit
def _accumulate_tile(
    h: Block, s: Block, d_h: Block, d_s: Block, p: Block, xs: Block, d_ys: Block, reset_bits: Scalar
) -> Block:
    """Advances h and s over a tile, and adds to the sums Σ dy h and Σ dy s."""
    for t in tl.static_range(xs.shape[0]):
        h = _reset(h, reset_bits, t)
        s = _reset(s, reset_bits, t)
        d_y = get_step(d_ys, t)
        s = p[0] * s[0] + h[0] - p[1] * s[1], p[0] * s[1] + h[1] + p[1] * s[0]
        h = p[0] * h[0] + get_step(xs, t) - p[1] * h[1], p[0] * h[1] + p[1] * h[0]
        d_h = (d_h[0] + d_y * h[0], d_h[1] + d_y * h[1])
        d_s = (d_s[0] + d_y * s[0], d_s[1] + d_y * s[1])
    return h, s, d_h, d_s


@triton.jit(do_not_specialize=["length"])
def _diagonal_scan_backward_kernel(
    d_poles: Pointer,
    d_weights: Pointer,
    d_out: Pointer,
    d_out_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    poles: Pointer,
    weights: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes each sequence's dp and dw, as (batch, WIDTH, MODES). The tiling is that of the forward kernel."""
    sequence, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, offsets, state_mask = program_channels(program, WIDTH, MODES, GROUPS, PADDED_MODES, LANES)
    p = _load_complex(poles, offsets, state_mask)
    zero = tl.zeros_like(p[0]), tl.zeros_like(p[0])
    h, s, d_h, d_s = zero, zero, zero, zero
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        row, remaining = begin + first, length - first
        index = tile_index(row, remaining, column, WIDTH, STEPS)
        reset_bits = load_resets(resets, row, remaining, STEPS)
        xs = to_lanes(load_steps(x, x_stride, index), GROUPS)
        d_ys = to_lanes(load_steps(d_out, d_out_stride, index), GROUPS)
        if resets is not None and reset_bits != 0:
            h, s, d_h, d_s = _accumulate_tile(h, s, d_h, d_s, p, xs, d_ys, reset_bits)
        else:
            h, s, d_h, d_s = _accumulate_tile(h, s, d_h, d_s, p, xs, d_ys, None)
    w = _load_complex(weights, offsets, state_mask)
    part = sequence * (2 * WIDTH * MODES)
    _store_complex(d_poles + part, offsets, state_mask, w[0] * d_s[0] - w[1] * d_s[1], -w[0] * d_s[1] - w[1] * d_s[0])
    _store_complex(d_weights + part, offsets, state_mask, d_h[0], -d_h[1])


def forward(x: Tensor, pole: Tensor, weight: Tensor, context: Tensor | Carried | None, reverse: bool = False) -> Tensor:
    out = empty_like(x)
    sequences = Sequences.of(x, context)
    channel_tiles, tile = FORWARD.plan(sequences, *pole.shape[:2])
    programs = sequences.number * channel_tiles
    inputs = (*with_strides(x), pole.float().contiguous(), weight.float().contiguous())
    launch(_diagonal_scan_kernel, programs, out, *inputs, *sequences.extents, *sequences.states, reverse, **tile)
    return out


@custom_op("diagonal_scan", fake=empty_like)
def diagonal_scan(x: Tensor, pole: Tensor, weight: Tensor, resets: Tensor | None) -> Tensor:
    return forward(x, pole, weight, resets)


@custom_op("diagonal_scan_backward", fake=fake_gradients)
def diagonal_scan_backward(
    d_out: Tensor, x: Tensor, pole: Tensor, weight: Tensor, resets: Tensor | None
) -> list[Tensor]:
    sequences = Sequences.of(x, resets)
    channel_tiles, tile = BACKWARD.plan(sequences, *pole.shape[:2])
    d_pole = x.new_empty(len(x), *pole.shape, dtype=torch.float32)
    d_weight = empty_like(d_pole)
    inputs = (*with_strides(d_out, x), pole.float().contiguous(), weight.float().contiguous(), *sequences.extents)
    launch(_diagonal_scan_backward_kernel, len(x) * channel_tiles, d_pole, d_weight, *inputs, **tile)
    d_x = forward(d_out, pole, weight, resets, reverse=True)
    return [d_x, d_pole.sum(0).to(pole.dtype), d_weight.sum(0).to(weight.dtype)]


register_scan_gradient(diagonal_scan, diagonal_scan_backward)
