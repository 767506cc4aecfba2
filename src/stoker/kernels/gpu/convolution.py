"""Triton kernels for `causal_conv`. With z the sum before SiLU, and j from 0 to the number of taps:

    z[t] = bias + Σ w[-1 - j] x[t - j]        dx[t] = Σ w[-1 - j] dz[t + j]        dw[-1 - j] = Σ dz[t] x[t - j]

The output is computed on tiles of rows. For the gradient, a warp goes through some rows with the last few x and the
unfinished dx in registers, so that z and dz are never in memory.
"""

# A kernel's tuples grow as its loops unroll.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import Block, Pointer, Scalar, contiguous, empty_like, launch, multiprocessors
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Sequences,
    fake_gradients,
    load_resets,
    load_steps,
    program_sequence,
    register_scan_gradient,
    state_slot,
    store_steps,
    tile_index,
    with_strides,
)
from stoker.kernels.paged import Carried

MAX_TAPS = 16
FORWARD = {"BLOCK_M": MAX_TAPS, "BLOCK_N": 128, "num_warps": 4}  # so only a sequence's first tile reads its state
DECODING = {"BLOCK_M": 1, "BLOCK_N": 512, "num_warps": 4}
BACKWARD = {"BLOCK_N": 128, "STEPS": 4, "STAGES": 3, "num_warps": 1}
PROGRAMS_PER_MULTIPROCESSOR = 32


@triton.jit
def _load_window(
    x: Pointer,
    stride: Scalar,
    resets: Pointer,
    slot: Pointer,
    token: Block,
    length: Scalar,
    column: Block,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> Block:
    """Returns a tuple of tiles: the tokens, and those 1, 2, ... rows before them, or 0 in another document.

    x and `resets` begin at the sequence, and `slot` holds the rows before it.
    """
    tiles, same_document = (), token < length
    for distance in tl.static_range(TAPS):
        source = token - distance
        mask = (source >= 0) & (source < length)
        tile = tl.load(x + source.to(tl.int64) * stride + column, mask & (column < WIDTH), other=0.0).to(tl.float32)
        if resets is not None and distance > 0:
            same_document &= ~tl.load(resets + source + 1, (source >= -1) & same_document, other=False)
        if slot is not None and distance > 0:
            tile += tl.load(slot + (TAPS - 1 + source) * WIDTH + column, (source < 0) & (column < WIDTH), other=0.0)
        tiles += (tile if resets is None else tl.where(same_document, tile, 0.0),)
    return tiles


@triton.jit
def _load_parameters(
    weights: Pointer, tap_stride: tl.constexpr, biases: Pointer, column: Block, mask: Block, TAPS: tl.constexpr
) -> Block:
    """Returns the taps by distance, and the bias. `weights` points at each column's first tap."""
    taps, bias = (), 0.0
    for distance in tl.static_range(TAPS):
        taps += (tl.load(weights + (TAPS - 1 - distance) * tap_stride, mask, other=0.0).to(tl.float32),)
    if biases is not None:
        bias = tl.load(biases + column, mask, other=0.0).to(tl.float32)
    return taps, bias


@triton.jit
def _weighted_sum(tiles: Block, taps: Block, acc: Block, TAPS: tl.constexpr) -> Block:
    for distance in tl.static_range(TAPS):
        acc += tiles[distance] * taps[distance]
    return acc


@triton.jit
def _push(window: Block, newest: Block, TAPS: tl.constexpr) -> Block:
    """Returns the window one token later: `newest` comes first, and the oldest is dropped."""
    shifted = (newest,)
    for distance in tl.static_range(TAPS - 1):
        shifted += (window[distance],)
    return shifted


@triton.jit(do_not_specialize=["length", "splits"])
def _conv_kernel(
    out: Pointer,
    x: Pointer,
    stride: Scalar,
    weights: Pointer,
    biases: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    state: Pointer,
    slots: Pointer,
    slot_stride: Scalar,
    splits: Scalar,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x and out: (rows, WIDTH). weights: (WIDTH, TAPS). For each sequence and BLOCK_N columns, `splits` programs take
    turns at tiles of BLOCK_M tokens. The first of them alone reads the state, so it also writes it.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    _, program, begin, length = program_sequence(bounds, length, splits * COLUMN_TILES)
    if program // COLUMN_TILES * BLOCK_M >= length:
        return
    column = program % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    slot = None
    taps, bias = _load_parameters(weights + column * TAPS, 1, biases, column, column < WIDTH, TAPS)
    if state is not None:
        slot = state_slot(state, slots, slot_stride, resets, begin)[0]
    x, out = x + begin * stride, out + begin * WIDTH
    if resets is not None:
        resets += begin
    for first in range(program // COLUMN_TILES * BLOCK_M, length, splits * BLOCK_M):
        token = first + tl.arange(0, BLOCK_M)[:, None]
        z = _weighted_sum(_load_window(x, stride, resets, slot, token, length, column, WIDTH, TAPS), taps, bias, TAPS)
        if SILU:
            z = activation_and_derivative(z.to(x.dtype.element_ty), "swiglu")[0]
        tl.store(out + token.to(tl.int64) * WIDTH + column, z, (token < length) & (column < WIDTH))
    if state is not None and program < COLUMN_TILES:
        last = _load_window(x, stride, resets, slot, tl.full((1, 1), length - 1, tl.int32), length, column, WIDTH, TAPS)
        tl.debug_barrier()
        for distance in tl.static_range(TAPS - 1):
            tl.store(slot + (TAPS - 2 - distance) * WIDTH + column, last[distance], column < WIDTH)


@triton.jit(do_not_specialize=["length", "splits"])
def _conv_backward_kernel(
    parts: Pointer,
    d_x: Pointer,
    d_out: Pointer,
    d_out_stride: Scalar,
    x: Pointer,
    stride: Scalar,
    weights: Pointer,
    biases: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    splits: Scalar,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each of a sequence's `splits` owns consecutive rows, and reads a few more on either side.

    It writes its part of the parameters' gradients as (TAPS + 1, WIDTH): the taps by distance, and then the bias.
    `weights` is (TAPS, WIDTH), so that threads share it out as they do x.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    _, program, begin, length = program_sequence(bounds, length, splits * COLUMN_TILES)
    column = program % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    split_rows = tl.cdiv(length, splits)
    start = program // COLUMN_TILES * split_rows
    stop = tl.minimum(program // COLUMN_TILES * split_rows + split_rows, length)
    taps, bias = _load_parameters(
        weights + column[None, :], WIDTH, biases, column[None, :], column[None, :] < WIDTH, TAPS
    )
    zero, age = tl.zeros((1, BLOCK_N), tl.float32), 0  # how many tokens of the document have gone before
    xs, d_xs, d_taps, d_bias = (), (), (), zero
    for _distance in tl.static_range(TAPS):
        xs += (zero,)
        d_xs += (zero,)
        d_taps += (zero,)
    for first in tl.range(tl.maximum(start - (TAPS - 1), 0), stop + (TAPS - 1), STEPS, num_stages=STAGES):
        reset_bits = load_resets(resets, begin + first, length - first, STEPS)
        for t in tl.static_range(STEPS):
            token = first + t
            age = tl.where(reset_bits >> t & 1 != 0, 0, age)
            index = tile_index(begin + token, length - token, column, WIDTH, 1)
            owned = (token >= start) & (token < stop)
            xs = _push(xs, load_steps(x, stride, index), TAPS)
            d_z = load_steps(d_out, d_out_stride, index)
            z = zero + bias
            if SILU:
                for j in tl.static_range(TAPS):
                    z = tl.where(j <= age, z + taps[j] * xs[j], z)
                d_z *= activation_and_derivative(z.to(x.dtype.element_ty), "swiglu")[1]
            old_d_xs = _push(d_xs, zero, TAPS)
            old_d_taps = d_taps
            d_xs = ()
            d_taps = ()
            for j in tl.static_range(TAPS):
                d_xs += (tl.where(j <= age, old_d_xs[j] + taps[j] * d_z, old_d_xs[j]),)
                d_taps += (tl.where(owned & (j <= age), old_d_taps[j] + xs[j] * d_z, old_d_taps[j]),)
            d_bias = tl.where(owned, d_bias + d_z, d_bias)
            age = age + 1
            done = token - (TAPS - 1)
            index = tile_index(begin + done, tl.where(done < start, 0, stop - done), column, WIDTH, 1)
            store_steps(d_x, WIDTH, index, d_xs[TAPS - 1])
    part = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * (TAPS + 1)
    for j in tl.static_range(TAPS + 1):
        store_steps(parts, WIDTH, tile_index(part + j, 1, column, WIDTH, 1), (d_taps + (d_bias,))[j])  # noqa: RUF005


def _shape(weight: Tensor) -> dict[str, int]:
    if weight.shape[1] > MAX_TAPS:
        raise ValueError(f"{weight.shape[1]} taps are past the convolution kernel's limit of {MAX_TAPS}")
    return {"WIDTH": weight.shape[0], "TAPS": weight.shape[1]}


def _splits(x: Tensor, programs: int, rows: int) -> int:
    """Enough splits of a sequence to fill the GPU, while each has `rows` rows."""
    return min(triton.cdiv(x.shape[1], rows), triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(x), programs))


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, context: Tensor | Carried | None) -> Tensor:
    out = empty_like(x)
    sequences = Sequences.of(x, context)
    tile = (DECODING if sequences.decoding else FORWARD) | _shape(weight)
    programs = sequences.number * triton.cdiv(len(weight), tile["BLOCK_N"])
    splits = _splits(x, programs, tile["BLOCK_M"])
    if isinstance(context, Carried):  # most sequences are short or empty, and a few may be long
        splits = 1 if sequences.decoding else max(splits, 8)
    inputs = (*with_strides(x), weight.contiguous(), contiguous(bias))
    launch(_conv_kernel, programs * splits, out, *inputs, *sequences.extents, *sequences.states, splits, silu, **tile)
    return out


@custom_op("causal_conv", fake=empty_like)
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, resets: Tensor | None) -> Tensor:
    return forward(x, weight, bias, silu, resets)


@custom_op("causal_conv_backward", fake=fake_gradients)
def causal_conv_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, resets: Tensor | None
) -> list[Tensor]:
    sequences = Sequences.of(x, resets)
    tile = BACKWARD | _shape(weight)
    programs = len(x) * triton.cdiv(len(weight), tile["BLOCK_N"])
    splits = _splits(x, programs, 32)
    d_x = empty_like(x)
    parts = x.new_empty(len(x) * splits, tile["TAPS"] + 1, len(weight), dtype=torch.float32)
    inputs = (*with_strides(d_out, x), weight.T.contiguous(), contiguous(bias))
    launch(_conv_backward_kernel, programs * splits, parts, d_x, *inputs, *sequences.extents, splits, silu, **tile)
    sums = parts.sum(0)
    gradients = [d_x, empty_like(weight).copy_(sums[:-1].flip(0).T)]
    if bias is not None:
        gradients.append(empty_like(bias).copy_(sums[-1]))
    return gradients


register_scan_gradient(causal_conv, causal_conv_backward)
