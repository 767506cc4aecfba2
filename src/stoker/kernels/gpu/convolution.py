"""`causal_conv`. With z the sum before SiLU:

    z[t] = bias + Σ w[-1 - j] x[t - j]        dx[t] = Σ w[-1 - j] dz[t + j]        dw[-1 - j] = Σ dz[t] x[t - j]

The output is computed on tiles of rows. For the gradient, a warp walks some rows with the last few x and the unfinished
dx in registers, so that z and dz are never in memory.
"""

# A kernel's tuples grow as its loops unroll.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, Scalar, dense, launch, multiprocessors
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Walk,
    fresh,
    get_opens,
    get_tile,
    my_slot,
    my_stretch,
    put_tile,
    register,
    strided,
    tile_at,
)
from stoker.kernels.recurrence import Carried

MAX_TAPS = 16
FORWARD = {"ROWS": MAX_TAPS, "COLUMNS": 128, "num_warps": 4}  # so only a stretch's first tile reaches into the state
DECODING = {"ROWS": 1, "COLUMNS": 512}
BACKWARD = {"COLUMNS": 128, "STEPS": 4, "STAGES": 3, "num_warps": 1}
WAVES = 32  # programs for each multiprocessor


@triton.jit
def _neighbours(
    x: Pointer, stride: Scalar, opens: Pointer, slot: Pointer, token: Block, length: Scalar, column: Block,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> Block:  # fmt: skip
    """A tuple of tiles: the tokens, and those 1, 2, ... rows before them, or 0 in another document.

    x and `opens` begin at the stretch, and `slot` holds the rows before it.
    """
    tiles, seen = (), token < length
    for distance in tl.static_range(TAPS):
        other = token - distance
        inside = (other >= 0) & (other < length)
        tile = tl.load(x + other.to(tl.int64) * stride + column, inside & (column < WIDTH), other=0.0).to(tl.float32)
        if opens is not None and distance > 0:
            seen &= ~tl.load(opens + other + 1, (other >= -1) & seen, other=False)
        if slot is not None and distance > 0:
            tile += tl.load(slot + (TAPS - 1 + other) * WIDTH + column, (other < 0) & (column < WIDTH), other=0.0)
        tiles += (tile if opens is None else tl.where(seen, tile, 0.0),)
    return tiles


@triton.jit
def _parameters(
    weights: Pointer, tap_stride: tl.constexpr, biases: Pointer, column: Block, inside: Block, TAPS: tl.constexpr
) -> Block:
    """The taps by distance, and the bias. `weights` points at each column's first tap."""
    taps, bias = (), 0.0
    for distance in tl.static_range(TAPS):
        taps += (tl.load(weights + (TAPS - 1 - distance) * tap_stride, inside, other=0.0).to(tl.float32),)
    if biases is not None:
        bias = tl.load(biases + column, inside, other=0.0).to(tl.float32)
    return taps, bias


@triton.jit
def _weigh(tiles: Block, taps: Block, total: Block, TAPS: tl.constexpr) -> Block:
    for distance in tl.static_range(TAPS):
        total += tiles[distance] * taps[distance]
    return total


@triton.jit(do_not_specialize=["length", "lanes"])
def _convolve(
    out: Pointer, x: Pointer, stride: Scalar, weights: Pointer, biases: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, state: Pointer, slots: Pointer, slot_stride: Scalar, lanes: Scalar,
    SILU: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`lanes` programs share the tiles of some columns. The first alone reads the state, so it also writes it."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    _, mine, begin, length = my_stretch(bounds, length, lanes * ACROSS)
    if mine // ACROSS * ROWS >= length:
        return
    column, slot = mine % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :], None
    taps, bias = _parameters(weights + column * TAPS, 1, biases, column, column < WIDTH, TAPS)
    if state is not None:
        slot = my_slot(state, slots, slot_stride, opens, begin)[0]
    x, out = x + begin * stride, out + begin * WIDTH
    if opens is not None:
        opens += begin
    for first in range(mine // ACROSS * ROWS, length, lanes * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        z = _weigh(_neighbours(x, stride, opens, slot, token, length, column, WIDTH, TAPS), taps, bias, TAPS)
        if SILU:
            z = value_and_slope(z.to(x.dtype.element_ty), "swiglu")[0]
        tl.store(out + token.to(tl.int64) * WIDTH + column, z, (token < length) & (column < WIDTH))
    if state is not None and mine < ACROSS:
        last = _neighbours(x, stride, opens, slot, tl.full((1, 1), length - 1, tl.int32), length, column, WIDTH, TAPS)
        tl.debug_barrier()
        for distance in tl.static_range(TAPS - 1):
            tl.store(slot + (TAPS - 2 - distance) * WIDTH + column, last[distance], column < WIDTH)


@triton.jit(do_not_specialize=["length", "lanes"])
def _convolve_back(
    parts: Pointer, d_x: Pointer, d_out: Pointer, d_out_stride: Scalar, x: Pointer, stride: Scalar,
    weights: Pointer, biases: Pointer, opens: Pointer, bounds: Pointer, length: Scalar, lanes: Scalar,
    SILU: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A lane owns consecutive rows, and reads a few more on either side. Its part of the parameters' gradients is
    (taps + 1, channels): the taps by distance, then the bias. `weights` is (taps, channels), to be dealt out like x.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    _, mine, begin, length = my_stretch(bounds, length, lanes * ACROSS)
    column, share = mine % ACROSS * COLUMNS + tl.arange(0, COLUMNS), tl.cdiv(length, lanes)
    start, stop = mine // ACROSS * share, tl.minimum(mine // ACROSS * share + share, length)
    taps, bias = _parameters(weights + column[None, :], WIDTH, biases, column[None, :], column[None, :] < WIDTH, TAPS)
    zero, age = tl.zeros((1, COLUMNS), tl.float32), 0  # how many tokens of the document have gone before
    xs, d_xs, d_taps, d_bias = (), (), (), zero
    for _distance in tl.static_range(TAPS):
        xs, d_xs, d_taps = xs + (zero,), d_xs + (zero,), d_taps + (zero,)  # noqa: RUF005
    for first in tl.range(tl.maximum(start - (TAPS - 1), 0), stop + (TAPS - 1), STEPS, num_stages=STAGES):
        opening = get_opens(opens, begin + first, length - first, STEPS)
        for t in tl.static_range(STEPS):
            token, age = first + t, tl.where(opening >> t & 1 != 0, 0, age)
            at, owned = tile_at(begin + token, length - token, column, WIDTH, 1), (token >= start) & (token < stop)
            xs, d_z, z = _shifted(xs, get_tile(x, stride, at), TAPS), get_tile(d_out, d_out_stride, at), zero + bias
            if SILU:
                for j in tl.static_range(TAPS):
                    z = tl.where(j <= age, z + taps[j] * xs[j], z)
                d_z *= value_and_slope(z.to(x.dtype.element_ty), "swiglu")[1]
            before, summed, d_xs, d_taps = _shifted(d_xs, zero, TAPS), d_taps, (), ()
            for j in tl.static_range(TAPS):
                d_xs += (tl.where(j <= age, before[j] + taps[j] * d_z, before[j]),)
                d_taps += (tl.where(owned & (j <= age), summed[j] + xs[j] * d_z, summed[j]),)
            d_bias, age, done = tl.where(owned, d_bias + d_z, d_bias), age + 1, token - (TAPS - 1)
            at = tile_at(begin + done, tl.where(done < start, 0, stop - done), column, WIDTH, 1)
            put_tile(d_x, WIDTH, at, d_xs[TAPS - 1])
    part = (tl.program_id(0) // ACROSS).to(tl.int64) * (TAPS + 1)
    for j in tl.static_range(TAPS + 1):
        put_tile(parts, WIDTH, tile_at(part + j, 1, column, WIDTH, 1), (d_taps + (d_bias,))[j])  # noqa: RUF005


@triton.jit
def _shifted(lines: Block, newest: Block, TAPS: tl.constexpr) -> Block:
    shifted = (newest,)
    for distance in tl.static_range(TAPS - 1):
        shifted += (lines[distance],)
    return shifted


def _shape(weight: Tensor) -> dict[str, int]:
    if weight.shape[1] > MAX_TAPS:
        raise ValueError(f"{weight.shape[1]} taps are past the convolution kernel's limit of {MAX_TAPS}")
    return {"WIDTH": weight.shape[0], "TAPS": weight.shape[1]}


def _lanes(x: Tensor, programs: int, rows: int) -> int:
    """Enough to fill the GPU, while each has `rows` rows."""
    return min(triton.cdiv(x.shape[1], rows), triton.cdiv(WAVES * multiprocessors(x), programs))


def resume(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, context: Tensor | Carried | None) -> Tensor:
    out, walk, tile = fresh(x), Walk.of(x, context), FORWARD | _shape(weight)
    tile |= DECODING if walk.decoding else {}
    programs = walk.stretches * triton.cdiv(len(weight), tile["COLUMNS"])
    lanes = _lanes(x, programs, tile["ROWS"])
    if isinstance(context, Carried):  # most stretches are short or empty, and a few may be long
        lanes = 1 if walk.decoding else max(lanes, 8)
    launch(
        _convolve, programs * lanes,
        out, *strided(x), weight.contiguous(), dense(bias), *walk.where, *walk.memory, lanes, SILU=silu, **tile,
    )  # fmt: skip
    return out


@custom_op("causal_conv")
def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, opens: Tensor | None) -> Tensor:
    return resume(x, weight, bias, silu, opens)


@custom_op("causal_conv_backward")
def backward(
    d_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, opens: Tensor | None
) -> list[Tensor]:
    walk, d_x, tile = Walk.of(x, opens), fresh(x), BACKWARD | _shape(weight)
    programs = len(x) * triton.cdiv(len(weight), tile["COLUMNS"])
    lanes = _lanes(x, programs, 32)
    parts = x.new_empty(len(x) * lanes, tile["TAPS"] + 1, len(weight), dtype=torch.float32)
    launch(
        _convolve_back, programs * lanes,
        parts, d_x, *strided(d_out, x), weight.T.contiguous(), dense(bias), *walk.where, lanes, SILU=silu, **tile,
    )  # fmt: skip
    sums = parts.sum(0)
    return [d_x, fresh(weight).copy_(sums[:-1].flip(0).T), *([] if bias is None else [fresh(bias).copy_(sums[-1])])]


register(forward, backward, shaped_like=0)
