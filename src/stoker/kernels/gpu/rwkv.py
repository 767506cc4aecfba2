"""`wkv`, token by token, with a thread for each channel. With w the decay and u the bonus:

    y = (A + exp(u + k) v) / Z        Z = B + exp(u + k)        A ← exp(w) A + exp(k) v        B ← exp(w) B + exp(k)

A and B are held as a and b, multiples of exp(top), where top is the largest exponent in them.

For the gradient, a first walk keeps the state before each tile. A second takes the tiles from the end, recomputes one
in registers, and goes back through it. The tops cancel, so they count as constants.
"""

# A kernel's tuples grow as its loops unroll.
# mypy: disable-error-code="assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Walk,
    Warp,
    fresh,
    gathered,
    get_opens,
    get_tile,
    my_slot,
    my_stretch,
    pick,
    place,
    put_tile,
    register,
    spread,
    strided,
    tile_at,
)
from stoker.kernels.recurrence import Carried

FORWARD, BACKWARD = Warp(1, 1, 16, 3), Warp(1, 1, 8, 3)
EMPTY = tl.constexpr(-1e38)  # the top of sums that hold nothing


@triton.jit
def _shares(top: Block, top_shift: Block, key: Block, key_shift: Block) -> Block:
    """exp(top + top_shift) and exp(key + key_shift) as multiples of the larger, and its exponent.

    The shifts are added last, so that a slow decay is not rounded away beside a large top.
    """
    larger = tl.maximum(top + top_shift, key + key_shift)
    return tl.exp2((top - larger + top_shift) * LOG2_E), tl.exp2((key - larger + key_shift) * LOG2_E), larger


@triton.jit
def _step(state: Block, k: Block, v: Block, decay: Block, bonus: Block, opens: Scalar) -> Block:
    """The next state and y. Then what weighs a and v in y, and what weighs them in the next a."""
    a, b, top = state[0], state[1], tl.where(opens != 0, EMPTY, state[2])
    past, own, _ = _shares(top, 0.0, k, bonus)
    inverse = 1 / (past * b + own)
    old, new, top = _shares(top, decay, k, 0.0)
    return (
        (old * a + new * v, old * b + new, top),
        (past * a + own * v) * inverse,
        past * inverse,
        own * inverse,
        old,
        new,
    )


@triton.jit
def _get_line(x: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    return tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)[None, None, None, :]


@triton.jit
def _put_line(x: Pointer, column: Block, WIDTH: tl.constexpr, line: Block) -> None:
    tl.store(x + column, tl.sum(tl.sum(tl.sum(line, 0), 0), 0), column < WIDTH)


@triton.jit
def _get_state(x: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    return _get_line(x, column, WIDTH), _get_line(x + WIDTH, column, WIDTH), _get_line(x + 2 * WIDTH, column, WIDTH)


@triton.jit
def _put_state(x: Pointer, column: Block, WIDTH: tl.constexpr, state: Block) -> None:
    for part in tl.static_range(3):
        _put_line(x + part * WIDTH, column, WIDTH, state[part])


@triton.jit(do_not_specialize=["length"])
def _average(
    k: Pointer, k_stride: Scalar, v: Pointer, v_stride: Scalar, decays: Pointer, bonuses: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, state: Pointer, slots: Pointer, slot_stride: Scalar,
    out: Pointer, kept: Pointer,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """With `kept` in place of `out`, this is the gradient's first walk."""
    stretch, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, LANES))
    if length == 0:
        return
    column = mine * LANES + tl.arange(0, LANES)
    decay, bonus = _get_line(decays, column, WIDTH), _get_line(bonuses, column, WIDTH)
    sums = tl.zeros_like(decay), tl.zeros_like(decay), tl.zeros_like(decay) + EMPTY
    if state is not None:
        slot, counts = my_slot(state, slots, slot_stride, opens, begin)
        if counts:
            sums = _get_state(slot, column, WIDTH)
    for first in tl.range(0, length, STEPS, num_stages=STAGES):
        row, left = begin + first, length - first
        at, opening = tile_at(row, left, column, WIDTH, STEPS), get_opens(opens, row, left, STEPS)
        ks, vs = spread(get_tile(k, k_stride, at), 1), spread(get_tile(v, v_stride, at), 1)
        if kept is not None:
            _put_state(kept + (stretch * tl.cdiv(length, STEPS) + first // STEPS) * (3 * WIDTH), column, WIDTH, sums)
        ys = vs
        for t in tl.static_range(STEPS):
            stepped = _step(sums, pick(ks, t), pick(vs, t), decay, bonus, opening >> t & 1)
            ys = place(ys, t, stepped[1])
            if state is None or t < left:
                sums = stepped[0]
        if out is not None:
            put_tile(out, WIDTH, at, gathered(ys))
    if state is not None:
        _put_state(slot, column, WIDTH, sums)


@triton.jit(do_not_specialize=["length"])
def _average_back(
    k: Pointer, k_stride: Scalar, v: Pointer, v_stride: Scalar, decays: Pointer, bonuses: Pointer,
    opens: Pointer, bounds: Pointer, length: Scalar, kept: Pointer, d_out: Pointer, d_out_stride: Scalar,
    d_k: Pointer, d_v: Pointer, d_decays: Pointer, d_bonuses: Pointer,
    WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr, LANES: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    stretch, mine, begin, length = my_stretch(bounds, length, tl.cdiv(WIDTH, LANES))
    column = mine * LANES + tl.arange(0, LANES)
    decay, bonus = _get_line(decays, column, WIDTH), _get_line(bonuses, column, WIDTH)
    zero = tl.zeros_like(decay)
    d_a, d_b, d_decay, d_bonus = zero, zero, zero, zero
    for turn in tl.range(0, length, STEPS, num_stages=STAGES):
        first = (length - 1) // STEPS * STEPS - turn
        row, left = begin + first, length - first
        at, opening = tile_at(row, left, column, WIDTH, STEPS), get_opens(opens, row, left, STEPS)
        ks, vs = spread(get_tile(k, k_stride, at), 1), spread(get_tile(v, v_stride, at), 1)
        d_ys = spread(get_tile(d_out, d_out_stride, at), 1)
        slot = kept + (stretch * tl.cdiv(length, STEPS) + first // STEPS) * (3 * WIDTH)
        states, steps = (_get_state(slot, column, WIDTH),), ()
        for t in tl.static_range(STEPS):
            steps += (_step(states[t], pick(ks, t), pick(vs, t), decay, bonus, opening >> t & 1),)
            states += (steps[t][0],)
        d_ks, d_vs = ks, vs
        for t in tl.static_range(STEPS - 1, -1, -1):
            _, y, past, own, old, new = steps[t]
            d_y, value = pick(d_ys, t), pick(vs, t)
            d_own = d_y * own * (value - y)
            d_ks, d_vs = place(d_ks, t, new * (value * d_a + d_b) + d_own), place(d_vs, t, new * d_a + d_y * own)
            d_bonus, d_decay = d_bonus + d_own, d_decay + old * (states[t][0] * d_a + states[t][1] * d_b)
            d_a, d_b = old * d_a + d_y * past, old * d_b - d_y * past * y
        put_tile(d_k, WIDTH, at, gathered(d_ks))
        put_tile(d_v, WIDTH, at, gathered(d_vs))
    _put_line(d_decays + stretch * WIDTH, column, WIDTH, d_decay)
    _put_line(d_bonuses + stretch * WIDTH, column, WIDTH, d_bonus)


def resume(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, context: Tensor | Carried | None) -> Tensor:
    out, walk = fresh(v), Walk.of(v, context)
    across, tile = FORWARD.plan(walk, len(decay))
    operands = *strided(k, v), decay.contiguous(), bonus.contiguous(), *walk.where
    launch(_average, walk.stretches * across, *operands, *walk.memory, out, None, **tile)
    return out


@custom_op("wkv")
def forward(k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, opens: Tensor | None) -> Tensor:
    return resume(k, v, decay, bonus, opens)


@custom_op("wkv_backward")
def backward(d_out: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, opens: Tensor | None) -> list[Tensor]:
    walk, d_k, d_v, (batch, length, width) = Walk.of(v, opens), fresh(k), fresh(v), v.shape
    across, tile = BACKWARD.plan(walk, width)
    kept = v.new_empty(batch, triton.cdiv(length, tile["STEPS"]), 3, width, dtype=torch.float32)
    d_decay, d_bonus = (kept.new_empty(batch, width) for _ in range(2))
    operands = *strided(k, v), decay.contiguous(), bonus.contiguous(), *walk.where
    launch(_average, batch * across, *operands, *walk.memory, None, kept, **tile)
    launch(_average_back, batch * across, *operands, kept, *strided(d_out), d_k, d_v, d_decay, d_bonus, **tile)
    return [d_k, d_v, d_decay.sum(0).to(decay.dtype), d_bonus.sum(0).to(bonus.dtype)]


register(forward, backward, shaped_like=1)
