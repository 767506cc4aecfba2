"""What the scans' kernels share. Batch and length are one dimension of rows, and a program scans one sequence of them.

A sequence is a row of the batch, or, with a carried state, one of the step's `Stretches`. `resets` is true at the rows
where the state starts again from zero.

A scan that goes token by token gives each warp a few channels. Their values move to and from memory, and go through
whatever does not involve the state, in tiles of (STEPS, channels). For the recurrence, a tile is reshaped to (STEPS,
GROUPS, modes, LANES). Triton assigns threads from the last dimension on, so each thread then holds every step and
group of one lane and a few modes: selecting a step costs nothing, and most of each sum stays inside a thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, contiguous, empty_like
from stoker.kernels.paged import Carried

MAX_MODES = 256


class Sequences(NamedTuple):
    """The sequences of one call. Every kernel takes `extents`, and a forward kernel also takes `states`."""

    number: int
    extents: tuple[Tensor | None, Tensor | None, int]  # resets, bounds, length
    states: tuple[Tensor | None, Tensor | None, int]  # state, slots, slot_stride
    decoding: bool  # whether most of them are one row

    @classmethod
    def of(cls, x: Tensor, context: Tensor | Carried | None) -> "Sequences":
        """`context` is a scan's `opens_document` or its `carried`."""
        if not isinstance(context, Carried):
            return cls(len(x), (contiguous(context), None, x.shape[1]), (None, None, 0), decoding=False)
        state, stretches = context
        extents = (stretches.resets, stretches.bounds, 0)
        states = (state, stretches.slots, state.stride(0))
        return cls(len(stretches.bounds) - 1, extents, states, decoding=not stretches.has_runs)


class WarpTiling(NamedTuple):
    """How a warp holds its state, and how far it loads ahead."""

    modes: int  # of a channel, in each thread
    groups: int  # channels in each thread
    steps: int  # tokens in a tile
    stages: int

    def plan(self, sequences: Sequences, width: int, modes: int = 1) -> tuple[int, dict[str, int]]:
        """Returns the number of programs for each sequence, and the kernel's constants."""
        if modes > MAX_MODES:
            raise ValueError(f"{modes} modes are past the scan kernels' limit of {MAX_MODES}")
        padded_modes = triton.next_power_of_2(modes)
        lanes = min(32, max(1, 32 * self.modes // padded_modes))
        steps, stages = (1, 1) if sequences.decoding else (self.steps, self.stages)
        sizes = {"WIDTH": width, "MODES": modes, "GROUPS": self.groups, "PADDED_MODES": padded_modes, "LANES": lanes}
        return triton.cdiv(width, self.groups * lanes), sizes | {"STEPS": steps, "STAGES": stages, "num_warps": 1}


def with_strides(*tensors: Tensor) -> list[Tensor | int]:
    """Each (batch, length, ...) tensor as rows, followed by their stride. A slice of a projection is not copied."""
    arguments: list[Tensor | int] = []
    for tensor in tensors:
        rows = as_rows(tensor.flatten(2))
        arguments += [rows, rows.stride(0)]
    return arguments


def _is_differentiable(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def fake_gradients(d_out: Tensor, *inputs: Any) -> list[Tensor]:
    return [empty_like(x) for x in inputs if _is_differentiable(x)]


def register_scan_gradient(forward: Any, backward: Callable[..., list[Tensor]]) -> None:
    """`backward` takes dy and `forward`'s arguments, and returns a gradient for each floating tensor among those."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.options = [None if isinstance(x, Tensor) else x for x in inputs]

    def gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [option if x is None else x for x, option in zip(ctx.saved_tensors, ctx.options, strict=True)]
        gradients = iter(backward(d_out, *inputs))
        return tuple(next(gradients) if _is_differentiable(x) else None for x in inputs)

    forward.register_autograd(gradient, setup_context=save)


@triton.jit
def program_sequence(bounds: Pointer, length: Scalar, PROGRAMS: Scalar) -> Scalar:
    """This program's sequence, its number among that sequence's PROGRAMS, the first row, and the number of rows."""
    sequence = tl.program_id(0) // PROGRAMS
    if bounds is None:
        begin = sequence.to(tl.int64) * length
    else:
        begin = tl.load(bounds + sequence)
        length = tl.load(bounds + sequence + 1) - begin
    return sequence.to(tl.int64), tl.program_id(0) % PROGRAMS, begin.to(tl.int64), length


@triton.jit
def state_slot(state: Pointer, slots: Pointer, slot_stride: Scalar, resets: Pointer, begin: Scalar) -> Pointer:
    """Where the sequence's state is, and whether it goes on from what lies there."""
    return state + tl.load(slots + begin).to(tl.int64) * slot_stride, not tl.load(resets + begin)


@triton.jit
def program_channels(
    program: Scalar,
    WIDTH: tl.constexpr,
    MODES: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_MODES: tl.constexpr,
    LANES: tl.constexpr,
) -> Block:
    """This program's channels, their offsets in a (channels, modes) matrix, and the mask of those offsets.

    The last two are (GROUPS, PADDED_MODES, LANES).
    """
    first = program * (GROUPS * LANES)
    mode = tl.arange(0, PADDED_MODES)[None, :, None]
    channel = first + tl.arange(0, GROUPS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
    return first + tl.arange(0, GROUPS * LANES), channel * MODES + mode, (channel < WIDTH) & (mode < MODES)


@triton.jit
def tile_index(row: Scalar, remaining: Scalar, column: Block, WIDTH: tl.constexpr, STEPS: tl.constexpr) -> Block:
    """The index of the tile that begins at `row`, for `load_steps` and `store_steps`."""
    step = tl.arange(0, STEPS)[:, None]
    return row, step.to(tl.int64), column[None, :], (step < remaining) & (column[None, :] < WIDTH)


@triton.jit
def load_steps(x: Pointer, stride: Scalar, index: Block) -> Block:
    row, step, column, mask = index
    return tl.load(x + row * stride + (step * stride + column), mask, other=0.0).to(tl.float32)


@triton.jit
def store_steps(x: Pointer, stride: Scalar, index: Block, tile: Block) -> None:
    row, step, column, mask = index
    tl.store(x + row * stride + (step * stride + column), tile, mask)


@triton.jit
def load_resets(resets: Pointer, row: Scalar, remaining: Scalar, STEPS: tl.constexpr) -> Scalar:
    """Returns an integer whose bit t says whether step t resets the state."""
    bits = 0
    if resets is not None:
        step = tl.arange(0, STEPS)
        bits = tl.sum(tl.load(resets + row + step, step < remaining, other=False).to(tl.int32) << step)
    return bits


@triton.jit
def to_lanes(tile: Block, GROUPS: tl.constexpr) -> Block:
    """Reshapes (STEPS, channels) to (STEPS, GROUPS, 1, LANES)."""
    return tl.reshape(tile, (tile.shape[0], GROUPS, tile.shape[1] // GROUPS))[:, :, None, :]


@triton.jit
def from_lanes(steps: Block) -> Block:
    """Reshapes the steps back to a tile of (STEPS, channels) or (STEPS, modes)."""
    return tl.reshape(steps, (steps.shape[0], steps.numel // steps.shape[0]))


@triton.jit
def get_step(steps: Block, t: tl.constexpr) -> Block:
    """Selects step t by a masked sum of its bits. The compiler drops an integer's sum with zeros, but not a float's."""
    chosen = tl.arange(0, steps.shape[0])[:, None, None, None] == t
    return tl.sum(tl.where(chosen, steps.to(tl.int32, bitcast=True), 0), 0)[None].to(tl.float32, bitcast=True)


@triton.jit
def set_step(steps: Block, t: tl.constexpr, value: Block) -> Block:
    return tl.where(tl.arange(0, steps.shape[0])[:, None, None, None] == t, value, steps)


@triton.jit
def sum_modes(x: Block) -> Block:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def sum_channels(x: Block) -> Block:
    return tl.sum(tl.sum(x, 1, keep_dims=True), 3, keep_dims=True)
