"""What the scans' kernels share. Batch and length are one dimension of rows, and a program walks one stretch of them.

A stretch is a row of the batch, or, with a carried state, the new tokens of one sequence.

A scan that goes token by token gives each warp a few channels. Their values move to and from memory, and go through
whatever does not involve the state, in tiles of (STEPS, channels). For the recurrence, a tile is spread to (STEPS,
GROUPS, modes, LANES). Triton deals threads out from the last dimension, so each thread then holds every step and
group of one lane and a few modes: picking a step costs nothing, and most of each sum stays inside a thread.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, dense
from stoker.kernels.recurrence import Carried

MAX_MODES = 256


class Walk(NamedTuple):
    """The stretches of a call. A kernel takes `where`, and a forward kernel also `memory`."""

    stretches: int
    where: tuple[Tensor | None, Tensor | None, int]  # opens, bounds, length
    memory: tuple[Tensor | None, Tensor | None, int]  # state, slots, slot_stride
    decoding: bool  # most stretches are one row

    @classmethod
    def of(cls, x: Tensor, context: Tensor | Carried | None) -> "Walk":
        if not isinstance(context, Carried):
            return cls(len(x), (dense(context), None, x.shape[1]), (None, None, 0), False)
        state, rows = context
        memory = state, rows.slots, state.stride(0)
        return cls(len(rows.bounds) - 1, (rows.opens, rows.bounds, 0), memory, not rows.has_runs)


def strided(*tensors: Tensor) -> list[Tensor | int]:
    """Each (batch, length, ...) tensor as rows, followed by their stride. A slice of a projection is not copied."""
    return [part for rows in (as_rows(x.flatten(2)) for x in tensors) for part in (rows, rows.stride(0))]


def register(forward: Any, backward: Any, shaped_like: int) -> None:
    """The fakes and the gradient of a scan, whose output is shaped like one of its inputs.

    `backward` takes the output's gradient and `forward`'s arguments, and returns a gradient for each floating tensor.
    """

    def is_real(argument: Any) -> bool:
        return isinstance(argument, Tensor) and argument.is_floating_point()

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]

    def gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [option if x is None else x for x, option in zip(ctx.saved_tensors, ctx.options, strict=True)]
        gradients = iter(backward(d_out, *inputs))
        return tuple(next(gradients) if is_real(x) else None for x in inputs)

    forward.register_fake(lambda *inputs: fresh(inputs[shaped_like]))
    backward.register_fake(lambda d_out, *inputs: [fresh(x) for x in inputs if is_real(x)])
    forward.register_autograd(gradient, setup_context=save)


def fresh(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(like.shape, dtype=dtype)


@triton.jit
def my_stretch(bounds: Pointer, length: Scalar, PROGRAMS: Scalar) -> Scalar:
    """This program's stretch, its place among the stretch's programs, the first row, and the number of rows."""
    stretch = tl.program_id(0) // PROGRAMS
    if bounds is None:
        begin = stretch.to(tl.int64) * length
    else:
        begin = tl.load(bounds + stretch)
        length = tl.load(bounds + stretch + 1) - begin
    return stretch.to(tl.int64), tl.program_id(0) % PROGRAMS, begin.to(tl.int64), length


@triton.jit
def my_slot(state: Pointer, slots: Pointer, slot_stride: Scalar, opens: Pointer, begin: Scalar) -> Pointer:
    """Where the stretch's state is, and whether what lies there counts."""
    return state + tl.load(slots + begin).to(tl.int64) * slot_stride, not tl.load(opens + begin)


class Warp(NamedTuple):
    """How a warp holds its state, and how far it loads ahead."""

    modes: int  # of a channel, in each thread
    groups: int  # channels in each thread
    steps: int
    stages: int

    def plan(self, walk: Walk, width: int, modes: int = 1) -> tuple[int, dict[str, int]]:
        """The programs for each stretch, and the kernel's constants."""
        if modes > MAX_MODES:
            raise ValueError(f"{modes} modes are past the scan kernels' limit of {MAX_MODES}")
        inner = triton.next_power_of_2(modes)
        lanes = min(32, max(1, 32 * self.modes // inner))
        steps, stages = (1, 1) if walk.decoding else (self.steps, self.stages)
        sizes = {"WIDTH": width, "MODES": modes, "GROUPS": self.groups, "INNER": inner, "LANES": lanes}
        return triton.cdiv(width, self.groups * lanes), sizes | {"STEPS": steps, "STAGES": stages, "num_warps": 1}


@triton.jit
def my_cells(
    mine: Scalar, WIDTH: tl.constexpr, MODES: tl.constexpr, GROUPS: tl.constexpr, INNER: tl.constexpr,
    LANES: tl.constexpr,
) -> Block:  # fmt: skip
    """This program's channels. Then its cells of a (channels, modes) matrix, (GROUPS, INNER, LANES), and their mask."""
    first, mode = mine * (GROUPS * LANES), tl.arange(0, INNER)[None, :, None]
    channel = first + tl.arange(0, GROUPS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
    return first + tl.arange(0, GROUPS * LANES), channel * MODES + mode, (channel < WIDTH) & (mode < MODES)


@triton.jit
def tile_at(row: Scalar, left: Scalar, column: Block, WIDTH: tl.constexpr, STEPS: tl.constexpr) -> Block:
    """Where a tile lies that begins at `row`, from which the stretch has `left` rows."""
    step = tl.arange(0, STEPS)[:, None]
    return row, step.to(tl.int64), column[None, :], (step < left) & (column[None, :] < WIDTH)


@triton.jit
def get_tile(x: Pointer, stride: Scalar, at: Block) -> Block:
    row, step, column, inside = at
    return tl.load(x + row * stride + (step * stride + column), inside, other=0.0).to(tl.float32)


@triton.jit
def put_tile(x: Pointer, stride: Scalar, at: Block, tile: Block) -> None:
    row, step, column, inside = at
    tl.store(x + row * stride + (step * stride + column), tile, inside)


@triton.jit
def get_opens(opens: Pointer, row: Scalar, left: Scalar, STEPS: tl.constexpr) -> Scalar:
    """A bit for each step."""
    bits = 0
    if opens is not None:
        step = tl.arange(0, STEPS)
        bits = tl.sum(tl.load(opens + row + step, step < left, other=False).to(tl.int32) << step)
    return bits


@triton.jit
def spread(tile: Block, GROUPS: tl.constexpr) -> Block:
    return tl.reshape(tile, (tile.shape[0], GROUPS, tile.shape[1] // GROUPS))[:, :, None, :]


@triton.jit
def gathered(steps: Block) -> Block:
    """A tile again, of channels or of modes."""
    return tl.reshape(steps, (steps.shape[0], steps.numel // steps.shape[0]))


@triton.jit
def pick(steps: Block, t: tl.constexpr) -> Block:
    """The compiler drops an integer's sum with zeros, though not a float's."""
    chosen = tl.arange(0, steps.shape[0])[:, None, None, None] == t
    return tl.sum(tl.where(chosen, steps.to(tl.int32, bitcast=True), 0), 0)[None].to(tl.float32, bitcast=True)


@triton.jit
def place(steps: Block, t: tl.constexpr, value: Block) -> Block:
    return tl.where(tl.arange(0, steps.shape[0])[:, None, None, None] == t, value, steps)


@triton.jit
def over_modes(x: Block) -> Block:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def over_channels(x: Block) -> Block:
    return tl.sum(tl.sum(x, 1, keep_dims=True), 3, keep_dims=True)
