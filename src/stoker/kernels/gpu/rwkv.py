"""Triton kernels for `wkv`, token by token, with a thread for each channel. With w the decay and u the bonus:

    y = (A + exp(u + k) v) / Z        Z = B + exp(u + k)        A ← exp(w) A + exp(k) v        B ← exp(w) B + exp(k)

A and B are held as a and b, multiples of exp(p), where p is the largest exponent in them.

For the gradient, a first pass saves the state before each tile. A second takes the tiles from the end, recomputes one
in registers, and goes back through it. The exponents p cancel, so they count as constants.
"""

# A kernel's tuples grow as its loops unroll.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, empty_like, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Sequences,
    WarpTiling,
    fake_gradients,
    from_lanes,
    get_step,
    load_resets,
    load_steps,
    program_sequence,
    register_scan_gradient,
    set_step,
    state_slot,
    store_steps,
    tile_index,
    to_lanes,
    with_strides,
)
from stoker.kernels.paged import Carried

FORWARD = WarpTiling(modes=1, groups=1, steps=16, stages=3)
BACKWARD = WarpTiling(modes=1, groups=1, steps=8, stages=3)
EMPTY = tl.constexpr(-1e38)  # the exponent of sums that hold nothing


@triton.jit
def _relative_weights(p: Block, p_shift: Block, key: Block, key_shift: Block) -> Block:
    """Returns exp(p + p_shift) and exp(key + key_shift) as multiples of the larger, and the larger's exponent.

    The shifts are added last, so that a slow decay is not rounded away beside a large p.
    """
    larger = tl.maximum(p + p_shift, key + key_shift)
    return tl.exp2((p - larger + p_shift) * LOG2_E), tl.exp2((key - larger + key_shift) * LOG2_E), larger


@triton.jit
def _step(state: Block, k: Block, v: Block, decay: Block, bonus: Block, reset: Scalar) -> Block:
    """Returns the next state and y, then the weights of a and v in y, and then their weights in the next a."""
    a = state[0]
    b = state[1]
    p = tl.where(reset != 0, EMPTY, state[2])
    a_in_y, v_in_y, _ = _relative_weights(p, 0.0, k, bonus)
    inverse = 1 / (a_in_y * b + v_in_y)
    a_in_next, v_in_next, p = _relative_weights(p, decay, k, 0.0)
    return (
        (a_in_next * a + v_in_next * v, a_in_next * b + v_in_next, p),
        (a_in_y * a + v_in_y * v) * inverse,
        a_in_y * inverse,
        v_in_y * inverse,
        a_in_next,
        v_in_next,
    )


@triton.jit
def _load_channels(x: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    return tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)[None, None, None, :]


@triton.jit
def _store_channels(x: Pointer, column: Block, WIDTH: tl.constexpr, values: Block) -> None:
    tl.store(x + column, tl.sum(tl.sum(tl.sum(values, 0), 0), 0), column < WIDTH)


@triton.jit
def _load_state(x: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    return (
        _load_channels(x, column, WIDTH),
        _load_channels(x + WIDTH, column, WIDTH),
        _load_channels(x + 2 * WIDTH, column, WIDTH),
    )


@triton.jit
def _store_state(x: Pointer, column: Block, WIDTH: tl.constexpr, state: Block) -> None:
    for part in tl.static_range(3):
        _store_channels(x + part * WIDTH, column, WIDTH, state[part])


@triton.jit(do_not_specialize=["length"])
def _wkv_kernel(
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    decays: Pointer,
    bonuses: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    state: Pointer,
    slots: Pointer,
    slot_stride: Scalar,
    out: Pointer,
    checkpoints: Pointer,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """k, v and out: (rows, WIDTH). Each program takes LANES channels of one sequence, STEPS tokens at a time.

    With `checkpoints`: (batch, tiles, 3, WIDTH) in place of `out`, this is the gradient's first pass.
    """
    sequence, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, LANES))
    if length == 0:
        return
    column = program * LANES + tl.arange(0, LANES)
    decay = _load_channels(decays, column, WIDTH)
    bonus = _load_channels(bonuses, column, WIDTH)
    sums = tl.zeros_like(decay), tl.zeros_like(decay), tl.zeros_like(decay) + EMPTY
    if state is not None:
        slot, continues = state_slot(state, slots, slot_stride, resets, begin)
        if continues:
            sums = _load_state(slot, column, WIDTH)
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        row, remaining = begin + first, length - first
        index = tile_index(row, remaining, column, WIDTH, STEPS)
        reset_bits = load_resets(resets, row, remaining, STEPS)
        ks = to_lanes(load_steps(k, k_stride, index), 1)
        vs = to_lanes(load_steps(v, v_stride, index), 1)
        if checkpoints is not None:
            _store_state(
                checkpoints + (sequence * tl.cdiv(length, STEPS) + first // STEPS) * (3 * WIDTH), column, WIDTH, sums
            )
        ys = vs
        for t in tl.static_range(STEPS):
            stepped = _step(sums, get_step(ks, t), get_step(vs, t), decay, bonus, reset_bits >> t & 1)
            ys = set_step(ys, t, stepped[1])
            if state is None or t < remaining:
                sums = stepped[0]
        if out is not None:
            store_steps(out, WIDTH, index, from_lanes(ys))
    if state is not None:
        _store_state(slot, column, WIDTH, sums)


@triton.jit(do_not_specialize=["length"])
def _wkv_backward_kernel(
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    decays: Pointer,
    bonuses: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    checkpoints: Pointer,
    d_out: Pointer,
    d_out_stride: Scalar,
    d_k: Pointer,
    d_v: Pointer,
    d_decays: Pointer,
    d_bonuses: Pointer,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradient's second pass. It writes dk and dv, and each sequence's dw and du as (batch, WIDTH)."""
    sequence, program, begin, length = program_sequence(bounds, length, tl.cdiv(WIDTH, LANES))
    column = program * LANES + tl.arange(0, LANES)
    decay = _load_channels(decays, column, WIDTH)
    bonus = _load_channels(bonuses, column, WIDTH)
    zero = tl.zeros_like(decay)
    d_a, d_b, d_decay, d_bonus = zero, zero, zero, zero
    for offset in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - offset
        row, remaining = begin + first, length - first
        index = tile_index(row, remaining, column, WIDTH, STEPS)
        reset_bits = load_resets(resets, row, remaining, STEPS)
        ks = to_lanes(load_steps(k, k_stride, index), 1)
        vs = to_lanes(load_steps(v, v_stride, index), 1)
        d_ys = to_lanes(load_steps(d_out, d_out_stride, index), 1)
        slot = checkpoints + (sequence * tl.cdiv(length, STEPS) + first // STEPS) * (3 * WIDTH)
        states, steps = (_load_state(slot, column, WIDTH),), ()
        for t in tl.static_range(STEPS):
            steps += (_step(states[t], get_step(ks, t), get_step(vs, t), decay, bonus, reset_bits >> t & 1),)
            states += (steps[t][0],)
        d_ks, d_vs = ks, vs
        for t in tl.static_range(STEPS - 1, -1, -1):
            _, y, a_in_y, v_in_y, a_in_next, v_in_next = steps[t]
            d_y, value = get_step(d_ys, t), get_step(vs, t)
            d_current = d_y * v_in_y * (value - y)
            d_ks = set_step(d_ks, t, v_in_next * (value * d_a + d_b) + d_current)
            d_vs = set_step(d_vs, t, v_in_next * d_a + d_y * v_in_y)
            d_bonus = d_bonus + d_current
            d_decay = d_decay + a_in_next * (states[t][0] * d_a + states[t][1] * d_b)
            d_a = a_in_next * d_a + d_y * a_in_y
            d_b = a_in_next * d_b - d_y * a_in_y * y
        store_steps(d_k, WIDTH, index, from_lanes(d_ks))
        store_steps(d_v, WIDTH, index, from_lanes(d_vs))
    _store_channels(d_decays + sequence * WIDTH, column, WIDTH, d_decay)
    _store_channels(d_bonuses + sequence * WIDTH, column, WIDTH, d_bonus)


def forward(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, context: Tensor | Carried | None) -> Tensor:
    out = empty_like(v)
    sequences = Sequences.of(v, context)
    channel_tiles, tile = FORWARD.plan(sequences, len(decay))
    inputs = (*with_strides(k, v), decay.contiguous(), bonus.contiguous(), *sequences.extents)
    launch(_wkv_kernel, sequences.number * channel_tiles, *inputs, *sequences.states, out, None, **tile)
    return out


@custom_op("wkv", fake=lambda k, v, *_: empty_like(v))
def wkv(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, resets: Tensor | None) -> Tensor:
    return forward(k, v, decay, bonus, resets)


@custom_op("wkv_backward", fake=fake_gradients)
def wkv_backward(
    d_out: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, resets: Tensor | None
) -> list[Tensor]:
    batch, length, width = v.shape
    sequences = Sequences.of(v, resets)
    channel_tiles, tile = BACKWARD.plan(sequences, width)
    programs = batch * channel_tiles
    checkpoints = v.new_empty(batch, triton.cdiv(length, tile["STEPS"]), 3, width, dtype=torch.float32)
    d_k, d_v = empty_like(k), empty_like(v)
    d_decay, d_bonus = checkpoints.new_empty(batch, width), checkpoints.new_empty(batch, width)
    inputs = (*with_strides(k, v), decay.contiguous(), bonus.contiguous(), *sequences.extents)
    launch(_wkv_kernel, programs, *inputs, *sequences.states, None, checkpoints, **tile)
    launch(
        _wkv_backward_kernel, programs, *inputs, checkpoints, *with_strides(d_out), d_k, d_v, d_decay, d_bonus, **tile
    )
    return [d_k, d_v, d_decay.sum(0).to(decay.dtype), d_bonus.sum(0).to(bonus.dtype)]


register_scan_gradient(wkv, wkv_backward)
