"""Routing for a mixture of experts: choosing each row's experts, moving the rows to them, and moving the results back.

    logits = x Rᵀ        scores = softmax(logits) or sigmoid(logits)        y = Σ gate · expert(x) over a row's choices

The rows are permuted into one buffer by a counting sort with no atomics. Each expert's rows are followed by zeros up to
a whole tile, so a tile of a grouped matmul has one expert and needs no mask. The buffer has room for the worst case,
so no size depends on the choices. What lies past the last expert's rows is never read.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, contiguous, dot_size, launch, row_tile
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import mm
from stoker.kernels.overlap import on_side_stream

_ROUTER_ROWS = 32  # for each program
_SORT_PROGRAMS = 64


@triton.jit(do_not_specialize=["rows"])
def _route_kernel(
    logits: Pointer,
    chosen: Pointer,
    gates: Pointer,
    x: Pointer,
    router: Pointer,
    bias: Pointer,
    rows: Scalar,
    scale: Scalar,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """x: (rows, WIDTH). router: (COUNT, WIDTH). Writes logits: (rows, COUNT), and chosen and gates: (rows, ACTIVE).

    Each program holds all the scores of BLOCK_M rows, and takes the best ACTIVE of each by repeated argmax.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    is_expert = expert < COUNT
    acc = tl.zeros((BLOCK_M, EXPERTS), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + row * WIDTH + inner[None, :], (row < rows) & (inner[None, :] < WIDTH), other=0.0)
        right = tl.load(router + expert * WIDTH + inner[:, None], is_expert & (inner[:, None] < WIDTH), other=0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(logits + row * COUNT + expert, acc, (row < rows) & is_expert)

    acc = tl.where(is_expert, acc, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(acc)
    else:
        scores = tl.exp(acc - tl.max(acc, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    priority = acc
    if bias is not None:
        priority = scores + tl.load(bias + expert, is_expert, other=0.0).to(tl.float32)
    # A row of NaN must still choose.
    priority = tl.where(is_expert, tl.where(priority > -1e38, priority, -1e38), float("-inf"))
    rank = tl.full((BLOCK_M, EXPERTS), -1, tl.int32)  # among the row's choices
    for choice in range(ACTIVE):
        best = expert == tl.argmax(priority, 1, keep_dims=True)
        rank = tl.where(best, choice, rank)
        priority = tl.where(best, float("-inf"), priority)
    if NORMALISED:
        scores /= tl.sum(tl.where(rank >= 0, scores, 0.0), 1, keep_dims=True) + 1e-30
    taken = (row < rows) & (rank >= 0)
    tl.store(chosen + row * ACTIVE + rank, expert, taken)
    tl.store(gates + row * ACTIVE + rank, scores * scale, taken)


def _empty_routes(
    x: Tensor, router: Tensor, bias: Tensor | None, active: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    logits, gates = (x.new_empty(x.shape[0], size, dtype=torch.float32) for size in (router.shape[0], active))
    return logits, torch.zeros_like(gates, dtype=torch.int64), gates  # valid indices while compiling ahead too


@custom_op("route", fake=_empty_routes)
def route(
    x: Tensor, router: Tensor, bias: Tensor | None, active: int, sigmoid: bool, normalised: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits in fp32, each row's experts, and their gates."""
    outputs = _empty_routes(x, router, bias, active)
    experts = dot_size(len(router))
    launch(
        _route_kernel,
        triton.cdiv(len(x), _ROUTER_ROWS),
        *outputs,
        x.contiguous(),
        router.contiguous(),
        contiguous(bias),
        len(x),
        scale,
        WIDTH=x.shape[1],
        COUNT=len(router),
        ACTIVE=active,
        SIGMOID=sigmoid,
        NORMALISED=normalised,
        BLOCK_M=_ROUTER_ROWS,
        EXPERTS=experts,
        BLOCK_K=16384 // (max(experts, _ROUTER_ROWS) * x.element_size()),
    )
    return outputs


class Router(torch.autograd.Function):
    """`route`, with a gradient for the logits alone. `gating` is its last four arguments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, router: Tensor, bias: Tensor | None, gating: tuple[Any, ...], own: bool) -> Any:
        logits, chosen, gates = route(x, router, bias, *gating)
        ctx.save_for_backward(x, router)
        ctx.mark_non_differentiable(chosen, gates)
        ctx.own = own
        return logits, chosen, gates

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, router = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        d_logits = d_out.to(x.dtype)
        d_router = on_side_stream(mm, d_logits.T, x, ctx.own) if needs_grad[1] else None
        d_x = mm(d_logits, router, ctx.own) if needs_grad[0] else None
        return d_x, d_router, None, None, None


class Permutation(NamedTuple):
    positions: Tensor  # (rows, active): where each choice is in the buffer, or -1
    sources: Tensor  # for each row of the buffer, its choice in flat order, or -1
    tile_experts: Tensor  # for each tile of the buffer, its expert
    bounds: Tensor  # (experts + 1,): where each expert's rows begin, and where the last one's tiles end


@triton.jit
def _load_one_hot(chosen: Pointer, index: Block, choices: Scalar, EXPERTS: tl.constexpr) -> Block:
    expert = tl.load(chosen + index, index < choices, other=-1).to(tl.int32)
    return expert, (expert[:, None] == tl.arange(0, EXPERTS)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["choices", "steps"])
def _count_choices_kernel(
    counts: Pointer, chosen: Pointer, choices: Scalar, steps: Scalar, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program takes `steps` blocks of the flat choices, and writes how many of them each expert has."""
    acc = tl.zeros((BLOCK, EXPERTS), tl.int32)
    for step in range(steps):
        acc += _load_one_hot(chosen, (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK), choices, EXPERTS)[
            1
        ]
    tl.store(counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), tl.sum(acc, 0))


@triton.jit(do_not_specialize=["choices", "steps", "count", "tile"])
def _assign_positions_kernel(
    positions: Pointer,
    sources: Pointer,
    tile_experts: Pointer,
    bounds: Pointer,
    counts: Pointer,
    chosen: Pointer,
    choices: Scalar,
    steps: Scalar,
    count: Scalar,
    tile: Scalar,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """Writes the `Permutation`. Each program takes the choices that it counted, and places them after earlier ones'."""
    experts = tl.arange(0, EXPERTS)
    program = tl.arange(0, PROGRAMS)[:, None]
    all_counts = tl.load(counts + program * EXPERTS + experts[None, :], program < tl.num_programs(0), other=0)
    sizes = (tl.sum(all_counts, 0) + tile - 1) // tile * tile
    ends = tl.cumsum(sizes, 0)
    if tl.program_id(0) == 0:
        tl.store(bounds, 0)
        tl.store(bounds + 1 + experts, ends, experts < count)
    next_position = ends - sizes + tl.sum(tl.where(program < tl.program_id(0), all_counts, 0), 0)
    for step in range(steps):
        index = (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK)
        expert, one_hot = _load_one_hot(chosen, index, choices, EXPERTS)
        position = tl.sum(one_hot * (next_position[None, :] + tl.cumsum(one_hot, 0)), 1) - 1
        tl.store(positions + index, position, index < choices)
        tl.store(sources + position, index, position >= 0)
        tl.store(tile_experts + position // tile, expert, (position >= 0) & (position % tile == 0))
        next_position += tl.sum(one_hot, 0)


def _empty_permutation(chosen: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tiles = chosen.numel() // tile + count
    positions = chosen.new_empty(chosen.shape, dtype=torch.int32)
    tile_experts = positions.new_empty(tiles)
    sources = tile_experts.new_full((tiles * tile,), -1)
    return positions, sources, tile_experts, positions.new_empty(count + 1)


@custom_op("sort_by_expert", fake=_empty_permutation)
def sort_by_expert(chosen: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of a `Permutation`, for `count` experts and tiles of `tile` rows."""
    permutation = _empty_permutation(chosen, count, tile)
    chosen = chosen.contiguous()
    choices = chosen.numel()
    experts = triton.next_power_of_2(max(count, 4))
    block = 4096 // experts
    blocks = max(1, triton.cdiv(choices, block))
    steps = triton.cdiv(blocks, _SORT_PROGRAMS)
    programs = triton.cdiv(blocks, steps)
    counts = chosen.new_empty(programs, experts, dtype=torch.int32)
    launch(_count_choices_kernel, programs, counts, chosen, choices, steps, EXPERTS=experts, BLOCK=block)
    constants = {"EXPERTS": experts, "BLOCK": block, "PROGRAMS": _SORT_PROGRAMS}
    launch(_assign_positions_kernel, programs, *permutation, counts, chosen, choices, steps, count, tile, **constants)
    return permutation


@triton.jit(do_not_specialize=["rows"])
def _permute_kernel(
    out: Pointer,
    d_gates: Pointer,
    x: Pointer,
    sources: Pointer,
    gates: Pointer,
    results: Pointer,
    rows: Scalar,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program fills BLOCK_M whole rows of the buffer `out` with the rows of x that `sources` names, or zeros.

    Given `gates`, x is dy. Each row is then multiplied by its gate, whose own gradient is dy · result.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    source = tl.load(sources + row, row < rows, other=-1).to(tl.int64)
    mask = (source >= 0) & (column < WIDTH)
    values = tl.load(x + source // ACTIVE * WIDTH + column, mask, other=0.0)
    if gates is not None:
        products = values.to(tl.float32) * tl.load(results + row * WIDTH + column, mask, other=0.0).to(tl.float32)
        tl.store(d_gates + source, tl.sum(products, 1, keep_dims=True), source >= 0)
        values = values.to(tl.float32) * tl.load(gates + source, source >= 0, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


def _empty_buffer(x: Tensor, sources: Tensor, active: int, gates: Tensor | None, _: Any) -> tuple[Tensor, Tensor]:
    d_gates = x.new_empty(0) if gates is None else gates.new_zeros(gates.shape)
    return x.new_empty(sources.shape[0], x.shape[1]), d_gates


@custom_op("permute_rows", fake=_empty_buffer)
def permute(
    x: Tensor, sources: Tensor, active: int, gates: Tensor | None, results: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the buffer of x's rows. With `gates` it is `unpermute`'s backward pass, and returns both gradients."""
    out, d_gates = _empty_buffer(x, sources, active, gates, results)
    tile = row_tile(x.shape[1], 4096)
    launch(
        _permute_kernel,
        triton.cdiv(len(out), tile["BLOCK_M"]),
        out,
        None if gates is None else d_gates,
        x.contiguous(),
        sources,
        contiguous(gates),
        results,
        len(out),
        ACTIVE=active,
        WIDTH=x.shape[1],
        **tile,
    )
    return out, d_gates


@triton.jit(do_not_specialize=["rows"])
def _unpermute_kernel(
    out: Pointer,
    results: Pointer,
    positions: Pointer,
    gates: Pointer,
    rows: Scalar,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program writes BLOCK_M whole rows of `out`, each the gated sum of ACTIVE rows of the buffer `results`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for choice in tl.range(ACTIVE, loop_unroll_factor=2):
        position = tl.load(positions + row * ACTIVE + choice, row < rows, other=-1).to(tl.int64)
        values = tl.load(results + position * WIDTH + column, (position >= 0) & (column < WIDTH), other=0.0).to(
            tl.float32
        )
        if gates is not None:
            values *= tl.load(gates + row * ACTIVE + choice, row < rows, other=0.0).to(tl.float32)
        acc += values
    tl.store(out + row * WIDTH + column, acc, (row < rows) & (column < WIDTH))


def _empty_rows(results: Tensor, positions: Tensor, gates: Tensor | None) -> Tensor:
    return results.new_empty(positions.shape[0], results.shape[1])


@custom_op("unpermute_rows", fake=_empty_rows)
def unpermute(results: Tensor, positions: Tensor, gates: Tensor | None) -> Tensor:
    out = _empty_rows(results, positions, gates)
    rows, width = out.shape
    tile = row_tile(width, 2048)
    programs = triton.cdiv(rows, tile["BLOCK_M"])
    constants = {"ACTIVE": positions.shape[1], "WIDTH": width, **tile}
    launch(_unpermute_kernel, programs, out, results, positions, contiguous(gates), rows, **constants)
    return out
