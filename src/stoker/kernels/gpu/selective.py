"""`selective_scan`, token by token, with the state of a few channels in one warp's registers.

    a = exp(Δ A)        h⁻ = a h        h = h⁻ + Δ x B        y = h · C

The gradient takes two walks, and stores no token's state. The first runs forward. It carries ∂h/∂A beside h, which
gives dA, and it gives dC. The second runs backward with the state's gradient, λ = λ⁺ + dy C and λ⁺ = a λ of the next
token, which gives dx and dB. Only the part of dΔ that passes through a needs both: g = Σ A λ h⁻, summed over modes.
But from one token to the one before it, g changes by

    dy Σ A C h⁻ - Δ x Σ A B λ⁺

and each of these comes from one walk. So that rounding cannot pile up, the first walk keeps h at every SPAN tokens,
where the second computes g afresh.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Walk,
    Warp,
    fresh,
    gathered,
    get_tile,
    my_cells,
    my_slot,
    my_stretch,
    over_channels,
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

SPAN = 64
FORWARD, BACKWARD = Warp(16, 1, 4, 3), Warp(4, 4, 2, 4)
# Where a document opens, the state fades as over this much time, and no rate is slow enough to outlast it.
FOREVER, SLOWEST = tl.constexpr(1e30), tl.constexpr(1e-25)


@triton.jit
def _get_rates(rates: Pointer, cell: Block, has_cell: Block) -> Block:
    """In base 2."""
    rate = tl.load(rates + cell, has_cell, other=0.0).to(tl.float32) * LOG2_E
    return tl.where(tl.abs(rate) < SLOWEST, -SLOWEST, rate)[None]


@triton.jit
def _times(step: Block, x: Block, opens: Pointer, at: Block, left: Scalar) -> Block:
    """Δ, and the time over which the state fades. Past the stretch's end they are 0, which keeps the state."""
    row, offset, _, inside = at
    e = tl.exp2(-tl.abs(step) * LOG2_E)
    # log(1 + e) is 2 atanh(s). The series is shorter than a logarithm, and does not lose a small e.
    s = e / (2 + e)
    z = s * s
    series = s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))))
    delta = tl.where(inside, tl.where(step < 0, 0.0, step) + series, 0.0)
    # Were it a function of one 16-bit tile, Triton would spread that tile and compute all this in every thread.
    time = tl.where(x == x, delta, x)
    if opens is not None:
        time = tl.where(tl.load(opens + row + offset, offset < left, other=False), FOREVER, time)
    return delta, time


@triton.jit(do_not_specialize=["length"])
def _select(
    out: Pointer, x: Pointer, x_stride: Scalar, step: Pointer, step_stride: Scalar, gate: Pointer, gate_stride: Scalar,
    b: Pointer, b_stride: Scalar, c: Pointer, c_stride: Scalar, rates: Pointer, skips: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, state: Pointer, slots: Pointer, slot_stride: Scalar,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    _, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    if length == 0:
        return
    column, cell, has_cell = my_cells(mine, WIDTH, MODES, GROUPS, INNER, LANES)
    rate, skip = _get_rates(rates, cell, has_cell), tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    h = tl.zeros_like(rate)
    if state is not None:
        slot, counts = my_slot(state, slots, slot_stride, opens, begin)
        h = tl.where(counts, tl.load(slot + cell, has_cell, other=0.0), 0.0)[None]
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        at = tile_at(begin + first, length - first, column, WIDTH, STEPS)
        modes = tile_at(begin + first, length - first, tl.arange(0, INNER), MODES, STEPS)
        xs, gates = get_tile(x, x_stride, at), get_tile(gate, gate_stride, at)
        delta, time = _times(get_tile(step, step_stride, at), xs, opens, at, length - first)
        bs, cs = get_tile(b, b_stride, modes)[:, None, :, None], get_tile(c, c_stride, modes)[:, None, :, None]
        times, inputs = spread(time, GROUPS), spread(delta * xs, GROUPS)
        ys = tl.zeros_like(times)
        for t in tl.static_range(STEPS):
            h = tl.exp2(pick(times, t) * rate) * h + pick(inputs, t) * pick(bs, t)
            ys = place(ys, t, over_modes(h * pick(cs, t)))
        silu = value_and_slope(gates.to(gate.dtype.element_ty), "swiglu")[0]
        put_tile(out, WIDTH, at, (skip * xs + gathered(ys)) * silu)
    if state is not None:
        tl.store(slot + cell, tl.sum(h, 0), has_cell)


@triton.jit(do_not_specialize=["length"])
def _select_again(
    d_gate: Pointer, d_c: Pointer, d_rates: Pointer, d_skips: Pointer, gains: Pointer, kept: Pointer,
    d_out: Pointer, d_out_stride: Scalar,
    x: Pointer, x_stride: Scalar, step: Pointer, step_stride: Scalar, gate: Pointer, gate_stride: Scalar,
    b: Pointer, b_stride: Scalar, c: Pointer, c_stride: Scalar, rates: Pointer, skips: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, SPAN: tl.constexpr,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient's first walk. `gains` gets dy Σ A C h⁻ in base 2, and `kept` the state before each span."""
    stretch, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, cell, has_cell = my_cells(mine, WIDTH, MODES, GROUPS, INNER, LANES)
    rate, skip = _get_rates(rates, cell, has_cell), tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    h, slope, d_rate = tl.zeros_like(rate), tl.zeros_like(rate), tl.zeros_like(rate)
    d_skip = tl.zeros((STEPS, GROUPS * LANES), tl.float32)
    spans = tl.cdiv(length, SPAN)
    d_c += (tl.program_id(0) - stretch) * length * MODES  # each program has its own rows
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        at = tile_at(begin + first, length - first, column, WIDTH, STEPS)
        modes = tile_at(begin + first, length - first, tl.arange(0, INNER), MODES, STEPS)
        xs, gates = get_tile(x, x_stride, at), get_tile(gate, gate_stride, at)
        delta, time = _times(get_tile(step, step_stride, at), xs, opens, at, length - first)
        bs, cs = get_tile(b, b_stride, modes)[:, None, :, None], get_tile(c, c_stride, modes)[:, None, :, None]
        d_outs = get_tile(d_out, d_out_stride, at)
        silu, silu_slope = value_and_slope(gates.to(gate.dtype.element_ty), "swiglu")
        d_y = d_outs * silu
        if first % SPAN == 0:
            tl.store(kept + (stretch * spans + first // SPAN) * (WIDTH * MODES) + cell, tl.sum(h, 0), has_cell)
        times, inputs, d_ys = spread(time, GROUPS), spread(delta * xs, GROUPS), spread(d_y, GROUPS)
        ys, gained, d_cs = tl.zeros_like(times), tl.zeros_like(times), tl.zeros_like(cs)
        for t in tl.static_range(STEPS):
            passed, read, d = pick(times, t), pick(cs, t), pick(d_ys, t)
            a = tl.exp2(passed * rate)
            faded = a * h
            h, slope = faded + pick(inputs, t) * pick(bs, t), a * slope + passed * faded
            d_rate += d * read * slope
            ys, gained = place(ys, t, over_modes(h * read)), place(gained, t, over_modes(rate * read * faded))
            d_cs = place(d_cs, t, over_channels(d * h))
        d_skip += d_y * xs
        put_tile(d_gate, WIDTH, at, d_outs * silu_slope * (skip * xs + gathered(ys)))
        put_tile(gains, WIDTH, at, d_y * gathered(gained))
        put_tile(d_c, MODES, modes, gathered(d_cs))
    tl.store(d_rates + stretch * (WIDTH * MODES) + cell, tl.sum(d_rate, 0), has_cell)
    tl.store(d_skips + stretch * WIDTH + column, tl.sum(d_skip, 0), column < WIDTH)


@triton.jit(do_not_specialize=["length"])
def _select_back(
    d_x: Pointer, d_step: Pointer, d_b: Pointer, gains: Pointer, kept: Pointer, d_out: Pointer, d_out_stride: Scalar,
    x: Pointer, x_stride: Scalar, step: Pointer, step_stride: Scalar, gate: Pointer, gate_stride: Scalar,
    b: Pointer, b_stride: Scalar, c: Pointer, c_stride: Scalar, rates: Pointer, skips: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, SPAN: tl.constexpr,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient's second walk."""
    stretch, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, cell, has_cell = my_cells(mine, WIDTH, MODES, GROUPS, INNER, LANES)
    rate, skip = _get_rates(rates, cell, has_cell), tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    later, g = tl.zeros_like(rate), tl.zeros((1, GROUPS, 1, LANES), tl.float32)
    spans = tl.cdiv(length, SPAN)
    d_b += (tl.program_id(0) - stretch) * length * MODES  # each program has its own rows
    for turn in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - turn
        at = tile_at(begin + first, length - first, column, WIDTH, STEPS)
        modes = tile_at(begin + first, length - first, tl.arange(0, INNER), MODES, STEPS)
        xs, gates = get_tile(x, x_stride, at), get_tile(gate, gate_stride, at)
        steps = get_tile(step, step_stride, at)
        delta, time = _times(steps, xs, opens, at, length - first)
        bs, cs = get_tile(b, b_stride, modes)[:, None, :, None], get_tile(c, c_stride, modes)[:, None, :, None]
        d_y = get_tile(d_out, d_out_stride, at) * value_and_slope(gates.to(gate.dtype.element_ty), "swiglu")[0]
        times, inputs, d_ys = spread(time, GROUPS), spread(delta * xs, GROUPS), spread(d_y, GROUPS)
        gs = spread(get_tile(gains, WIDTH, at), GROUPS)
        d_inputs, d_bs = tl.zeros_like(times), tl.zeros_like(bs)
        for t in tl.static_range(STEPS - 1, -1, -1):
            passed, write, written = pick(times, t), pick(bs, t), pick(inputs, t)
            g += pick(gs, t) - written * over_modes(rate * write * later)
            if opens is not None:
                g = tl.where(passed == FOREVER, 0.0, g)
            d_h = later + pick(d_ys, t) * pick(cs, t)
            later = tl.exp2(passed * rate) * d_h
            gs, d_inputs = place(gs, t, g), place(d_inputs, t, over_modes(d_h * write))
            d_bs = place(d_bs, t, over_channels(written * d_h))
        d_input = gathered(d_inputs)
        put_tile(d_x, WIDTH, at, delta * d_input + skip * d_y)
        put_tile(d_step, WIDTH, at, tl.sigmoid(steps) * (xs * d_input + gathered(gs) * (1 / LOG2_E)))
        put_tile(d_b, MODES, modes, gathered(d_bs))
        if first % SPAN == 0:
            h = tl.load(kept + (stretch * spans + first // SPAN) * (WIDTH * MODES) + cell, has_cell, other=0.0)[None]
            g = over_modes(rate * later * h)


def _walk(operands: tuple[Tensor, ...], context: Tensor | Carried | None) -> Tensor:
    x, step, rate, b, c, skip, gate = operands
    out, walk = fresh(x), Walk.of(x, context)
    across, tile = FORWARD.plan(walk, *rate.shape)
    if not walk.decoding:  # or every thread would widen them again
        b, c = b.float(), c.float()
    launch(
        _select, walk.stretches * across,
        out, *strided(x, step, gate, b, c), rate.contiguous(), skip.contiguous(), *walk.where, *walk.memory,
        **tile,
    )  # fmt: skip
    return out


def resume(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, gate: Tensor, carried: Carried
) -> Tensor:
    return _walk((x, step, rate, b, c, skip, gate), carried)


@custom_op("selective_scan")
def forward(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, gate: Tensor, opens: Tensor | None
) -> Tensor:
    return _walk((x, step, rate, b, c, skip, gate), opens)


@custom_op("selective_scan_backward")
def backward(
    d_out: Tensor, x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, gate: Tensor,
    opens: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    walk, (batch, length, modes), gains = Walk.of(x, opens), b.shape, fresh(x, torch.float32)
    across, tile = BACKWARD.plan(walk, *rate.shape)
    d_x, d_step, d_gate = fresh(x), fresh(step), fresh(gate)
    d_b, d_c = (gains.new_empty(batch, across, length, modes) for _ in range(2))
    d_rate, d_skip = (gains.new_empty(batch, *parameter.shape) for parameter in (rate, skip))
    kept = gains.new_empty(batch, triton.cdiv(length, SPAN), *rate.shape)
    shared = gains, kept, *strided(d_out, x, step, gate, b.float(), c.float()), rate.contiguous(), skip.contiguous()
    launch(_select_again, batch * across, d_gate, d_c, d_rate, d_skip, *shared, *walk.where, SPAN=SPAN, **tile)
    launch(_select_back, batch * across, d_x, d_step, d_b, *shared, *walk.where, SPAN=SPAN, **tile)
    d_rate, d_b, d_c, d_skip = d_rate.sum(0), d_b.sum(1), d_c.sum(1), d_skip.sum(0)
    return [d_x, d_step, d_rate.to(rate.dtype), d_b.to(b.dtype), d_c.to(c.dtype), d_skip.to(skip.dtype), d_gate]


register(forward, backward, shaped_like=0)
