"""Triton kernels for `selective_scan`, token by token, with the state of a few channels in one warp's registers.

    a = exp(Δ A)        h⁻ = a h        h = h⁻ + Δ x B        y = h · C

The gradient takes two passes, and stores no token's state. The first runs forward. It carries ∂h/∂A beside h, which
gives dA, and it gives dC. The second runs backward with the state's gradient, λ = λ⁺ + dy C and λ⁺ = a λ of the next
token, which gives dx and dB. Only the part of dΔ that passes through a needs both: g = Σ A λ h⁻, summed over modes.
But from one token to the one before it, g changes by

    dy Σ A C h⁻ - Δ x Σ A B λ⁺

and each of these comes from one pass. So that rounding cannot pile up, the first pass saves h at every SPAN tokens,
where the second computes g afresh.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, empty_like, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Sequences,
    WarpTiling,
    fake_gradients,
    from_lanes,
    get_step,
    load_steps,
    program_channels,
    program_sequence,
    register_scan_gradient,
    set_step,
    state_slot,
    store_steps,
    sum_channels,
    sum_modes,
    tile_index,
    to_lanes,
    with_strides,
)
from stoker.kernels.paged import Carried

SPAN = 64
FORWARD = WarpTiling(modes=16, groups=1, steps=4, stages=3)
BACKWARD = WarpTiling(modes=4, groups=4, steps=2, stages=4)
# Where a document opens, the state decays as over the time FOREVER, and no rate is slow enough to outlast that.
FOREVER = tl.constexpr(1e30)
SLOWEST = tl.constexpr(1e-25)


@triton.jit
def _load_rates(rates: Pointer, offsets: Block, state_mask: Block) -> Block:
    """Returns A in base 2."""
    rate = tl.load(rates + offsets, state_mask, other=0.0).to(tl.float32) * LOG2_E
    return tl.where(tl.abs(rate) < SLOWEST, -SLOWEST, rate)[None]


@triton.jit
def _step_sizes(step: Block, x: Block, resets: Pointer, index: Block, remaining: Scalar) -> Block:
    """Returns Δ, and the time over which the state decays. Past the end both are 0, which keeps the state."""
    row, offset, _, mask = index
    e = tl.exp2(-tl.abs(step) * LOG2_E)
    # log(1 + e) is 2 atanh(s). The series is shorter than a logarithm, and does not lose a small e.
    s = e / (2 + e)
    z = s * s
    series = s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))))
    delta = tl.where(mask, tl.where(step < 0, 0.0, step) + series, 0.0)
    # Were it a function of one 16-bit tile, Triton would spread that tile and compute all this in every thread.
    time = tl.where(x == x, delta, x)
    if resets is not None:
        time = tl.where(tl.load(resets + row + offset, offset < remaining, other=False), FOREVER, time)
    return delta, time


@triton.jit(do_not_specialize=["length"])
def _selective_scan_kernel(
    out: Pointer,
    x: Pointer,
    x_stride: Scalar,
    step: Pointer,
    step_stride: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    c: Pointer,
    c_stride: Scalar,
    rates: Pointer,
    skips: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    state: Pointer,
    slots: Pointer,
    slot_stride: Scalar,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """x, step, gate and out: (rows, WIDTH). b and c: (rows, MODES). rates: (WIDTH, MODES).

    Each program takes GROUPS · LANES channels of one sequence, STEPS tokens at a time.
    """
    _, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    if length == 0:
        return
    column, offsets, state_mask = program_channels(program, WIDTH, MODES, GROUPS, PADDED_MODES, LANES)
    rate = _load_rates(rates, offsets, state_mask)
    skip = tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    h = tl.zeros_like(rate)
    if state is not None:
        slot, continues = state_slot(state, slots, slot_stride, resets, begin)
        h = tl.where(continues, tl.load(slot + offsets, state_mask, other=0.0), 0.0)[None]
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        index = tile_index(begin + first, length - first, column, WIDTH, STEPS)
        mode_index = tile_index(begin + first, length - first, tl.arange(0, PADDED_MODES), MODES, STEPS)
        xs = load_steps(x, x_stride, index)
        gates = load_steps(gate, gate_stride, index)
        delta, time = _step_sizes(load_steps(step, step_stride, index), xs, resets, index, length - first)
        bs = load_steps(b, b_stride, mode_index)[:, None, :, None]
        cs = load_steps(c, c_stride, mode_index)[:, None, :, None]
        times = to_lanes(time, GROUPS)
        inputs = to_lanes(delta * xs, GROUPS)
        ys = tl.zeros_like(times)
        for t in tl.static_range(STEPS):
            h = tl.exp2(get_step(times, t) * rate) * h + get_step(inputs, t) * get_step(bs, t)
            ys = set_step(ys, t, sum_modes(h * get_step(cs, t)))
        silu = activation_and_derivative(gates.to(gate.dtype.element_ty), "swiglu")[0]
        store_steps(out, WIDTH, index, (skip * xs + from_lanes(ys)) * silu)
    if state is not None:
        tl.store(slot + offsets, tl.sum(h, 0), state_mask)


@triton.jit(do_not_specialize=["length"])
def _selective_scan_recompute_kernel(
    d_gate: Pointer,
    d_c: Pointer,
    d_rates: Pointer,
    d_skips: Pointer,
    g_terms: Pointer,
    checkpoints: Pointer,
    d_out: Pointer,
    d_out_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    step: Pointer,
    step_stride: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    c: Pointer,
    c_stride: Scalar,
    rates: Pointer,
    skips: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradient's first pass. `g_terms` gets dy Σ A C h⁻ in base 2, and `checkpoints` the state before each span."""
    sequence, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, offsets, state_mask = program_channels(program, WIDTH, MODES, GROUPS, PADDED_MODES, LANES)
    rate = _load_rates(rates, offsets, state_mask)
    skip = tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    h = tl.zeros_like(rate)
    dh_drate = tl.zeros_like(rate)
    d_rate = tl.zeros_like(rate)
    d_skip = tl.zeros((STEPS, GROUPS * LANES), tl.float32)
    spans = tl.cdiv(length, SPAN)
    d_c += (tl.program_id(0) - sequence) * length * MODES  # each program has its own rows
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        index = tile_index(begin + first, length - first, column, WIDTH, STEPS)
        mode_index = tile_index(begin + first, length - first, tl.arange(0, PADDED_MODES), MODES, STEPS)
        xs = load_steps(x, x_stride, index)
        gates = load_steps(gate, gate_stride, index)
        delta, time = _step_sizes(load_steps(step, step_stride, index), xs, resets, index, length - first)
        bs = load_steps(b, b_stride, mode_index)[:, None, :, None]
        cs = load_steps(c, c_stride, mode_index)[:, None, :, None]
        d_outs = load_steps(d_out, d_out_stride, index)
        silu, silu_derivative = activation_and_derivative(gates.to(gate.dtype.element_ty), "swiglu")
        d_y = d_outs * silu
        if first % SPAN == 0:
            tl.store(
                checkpoints + (sequence * spans + first // SPAN) * (WIDTH * MODES) + offsets, tl.sum(h, 0), state_mask
            )
        times = to_lanes(time, GROUPS)
        inputs = to_lanes(delta * xs, GROUPS)
        d_ys = to_lanes(d_y, GROUPS)
        ys = tl.zeros_like(times)
        g_term = tl.zeros_like(times)
        d_cs = tl.zeros_like(cs)
        for t in tl.static_range(STEPS):
            dt = get_step(times, t)
            c_t = get_step(cs, t)
            dy_t = get_step(d_ys, t)
            a = tl.exp2(dt * rate)
            decayed = a * h
            h = decayed + get_step(inputs, t) * get_step(bs, t)
            dh_drate = a * dh_drate + dt * decayed
            d_rate += dy_t * c_t * dh_drate
            ys = set_step(ys, t, sum_modes(h * c_t))
            g_term = set_step(g_term, t, sum_modes(rate * c_t * decayed))
            d_cs = set_step(d_cs, t, sum_channels(dy_t * h))
        d_skip += d_y * xs
        store_steps(d_gate, WIDTH, index, d_outs * silu_derivative * (skip * xs + from_lanes(ys)))
        store_steps(g_terms, WIDTH, index, d_y * from_lanes(g_term))
        store_steps(d_c, MODES, mode_index, from_lanes(d_cs))
    tl.store(d_rates + sequence * (WIDTH * MODES) + offsets, tl.sum(d_rate, 0), state_mask)
    tl.store(d_skips + sequence * WIDTH + column, tl.sum(d_skip, 0), column < WIDTH)


@triton.jit(do_not_specialize=["length"])
def _selective_scan_backward_kernel(
    d_x: Pointer,
    d_step: Pointer,
    d_b: Pointer,
    g_terms: Pointer,
    checkpoints: Pointer,
    d_out: Pointer,
    d_out_stride: Scalar,
    x: Pointer,
    x_stride: Scalar,
    step: Pointer,
    step_stride: Scalar,
    gate: Pointer,
    gate_stride: Scalar,
    b: Pointer,
    b_stride: Scalar,
    c: Pointer,
    c_stride: Scalar,
    rates: Pointer,
    skips: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradient's second pass, from the last tile to the first. It writes dx, dB and the gradient of `step`."""
    sequence, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, GROUPS * LANES))
    column, offsets, state_mask = program_channels(program, WIDTH, MODES, GROUPS, PADDED_MODES, LANES)
    rate = _load_rates(rates, offsets, state_mask)
    skip = tl.load(skips + column, column < WIDTH).to(tl.float32)[None, :]
    d_h_next = tl.zeros_like(rate)
    g = tl.zeros((1, GROUPS, 1, LANES), tl.float32)
    spans = tl.cdiv(length, SPAN)
    d_b += (tl.program_id(0) - sequence) * length * MODES  # each program has its own rows
    for offset in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - offset
        index = tile_index(begin + first, length - first, column, WIDTH, STEPS)
        mode_index = tile_index(begin + first, length - first, tl.arange(0, PADDED_MODES), MODES, STEPS)
        xs = load_steps(x, x_stride, index)
        gates = load_steps(gate, gate_stride, index)
        steps = load_steps(step, step_stride, index)
        delta, time = _step_sizes(steps, xs, resets, index, length - first)
        bs = load_steps(b, b_stride, mode_index)[:, None, :, None]
        cs = load_steps(c, c_stride, mode_index)[:, None, :, None]
        d_y = (
            load_steps(d_out, d_out_stride, index)
            * activation_and_derivative(gates.to(gate.dtype.element_ty), "swiglu")[0]
        )
        times = to_lanes(time, GROUPS)
        inputs = to_lanes(delta * xs, GROUPS)
        d_ys = to_lanes(d_y, GROUPS)
        gs = to_lanes(load_steps(g_terms, WIDTH, index), GROUPS)
        d_inputs, d_bs = tl.zeros_like(times), tl.zeros_like(bs)
        for t in tl.static_range(STEPS - 1, -1, -1):
            dt = get_step(times, t)
            b_t = get_step(bs, t)
            u_t = get_step(inputs, t)
            g += get_step(gs, t) - u_t * sum_modes(rate * b_t * d_h_next)
            if resets is not None:
                g = tl.where(dt == FOREVER, 0.0, g)
            d_h = d_h_next + get_step(d_ys, t) * get_step(cs, t)
            d_h_next = tl.exp2(dt * rate) * d_h
            gs = set_step(gs, t, g)
            d_inputs = set_step(d_inputs, t, sum_modes(d_h * b_t))
            d_bs = set_step(d_bs, t, sum_channels(u_t * d_h))
        d_input = from_lanes(d_inputs)
        store_steps(d_x, WIDTH, index, delta * d_input + skip * d_y)
        store_steps(d_step, WIDTH, index, tl.sigmoid(steps) * (xs * d_input + from_lanes(gs) * (1 / LOG2_E)))
        store_steps(d_b, MODES, mode_index, from_lanes(d_bs))
        if first % SPAN == 0:
            h = tl.load(
                checkpoints + (sequence * spans + first // SPAN) * (WIDTH * MODES) + offsets, state_mask, other=0.0
            )[None]
            g = sum_modes(rate * d_h_next * h)


def forward(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: Tensor,
    context: Tensor | Carried | None,
) -> Tensor:
    out = empty_like(x)
    sequences = Sequences.of(x, context)
    channel_tiles, tile = FORWARD.plan(sequences, *rate.shape)
    if not sequences.decoding:  # or every thread would convert them again
        b, c = b.float(), c.float()
    inputs = (*with_strides(x, step, gate, b, c), rate.contiguous(), skip.contiguous(), *sequences.extents)
    launch(_selective_scan_kernel, sequences.number * channel_tiles, out, *inputs, *sequences.states, **tile)
    return out


@custom_op("selective_scan", fake=empty_like)
def selective_scan(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, skip: Tensor, gate: Tensor, resets: Tensor | None
) -> Tensor:
    return forward(x, step, rate, b, c, skip, gate, resets)


@custom_op("selective_scan_backward", fake=fake_gradients)
def selective_scan_backward(
    d_out: Tensor,
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    gate: Tensor,
    resets: Tensor | None,
) -> list[Tensor]:
    batch, length, modes = b.shape
    sequences = Sequences.of(x, resets)
    channel_tiles, tile = BACKWARD.plan(sequences, *rate.shape)
    g_terms = x.new_empty(x.shape, dtype=torch.float32)
    checkpoints = g_terms.new_empty(batch, triton.cdiv(length, SPAN), *rate.shape)
    d_x, d_step, d_gate = empty_like(x), empty_like(step), empty_like(gate)
    # Each program writes its own part of these four, and the parts are summed below.
    d_b = g_terms.new_empty(batch, channel_tiles, length, modes)
    d_c = empty_like(d_b)
    d_rate = g_terms.new_empty(batch, *rate.shape)
    d_skip = g_terms.new_empty(batch, *skip.shape)

    rows = with_strides(d_out, x, step, gate, b.float(), c.float())
    inputs = (g_terms, checkpoints, *rows, rate.contiguous(), skip.contiguous(), *sequences.extents, SPAN)
    launch(_selective_scan_recompute_kernel, batch * channel_tiles, d_gate, d_c, d_rate, d_skip, *inputs, **tile)
    launch(_selective_scan_backward_kernel, batch * channel_tiles, d_x, d_step, d_b, *inputs, **tile)
    d_rate, d_b, d_c, d_skip = d_rate.sum(0), d_b.sum(1), d_c.sum(1), d_skip.sum(0)
    return [d_x, d_step, d_rate.to(rate.dtype), d_b.to(b.dtype), d_c.to(c.dtype), d_skip.to(skip.dtype), d_gate]


register_scan_gradient(selective_scan, selective_scan_backward)
