"""The kernel that forms W' = unpack(W) + s B A a tile at a time, and the fused feed-forward on such weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import lora
from stoker.kernels.dense import times
from stoker.kernels.gpu.common import Pointer, Scalar, as_rows, dense, launch
from stoker.kernels.gpu.dequantize import described, unpack_tile
from stoker.kernels.gpu.fused_activation import down_gradient, up_and_activate
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.lora import Frozen, factor_gradients
from stoker.kernels.overlap import on_side_stream
from stoker.kernels.packed import Layout

_TILE, _COLUMNS = 4096, 128  # a packed tile is at most one group wide
_UNPACKED = dict.fromkeys(["scales", "rest", "levels", "CODE", "GROUP"])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    out: Pointer, a: Pointer, b: Pointer, rows: Scalar, scale: Scalar,
    codes: Pointer, scales: Pointer, rest: Pointer, levels: Pointer,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `scales`, the codes are the weights themselves."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    mine = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    left_edge = tl.program_id(0) % ACROSS * COLUMNS
    row, column = mine[:, None], left_edge + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)

    if scales is None:
        w = tl.load(codes + row * STRIDE + column, inside, other=0.0).to(tl.float32)
    else:
        mine = tl.minimum(mine, rows - 1)
        w = unpack_tile(codes, scales, rest, levels, mine, left_edge, COLUMNS, CODE, WIDTH, GROUP, STRIDE)
    if a is not None:
        update = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, RANK, 16):
            inner = first + tl.arange(0, 16)
            left = tl.load(b + row * RANK + inner[None, :], (row < rows) & (inner[None, :] < RANK), other=0.0)
            right = tl.load(a + inner[:, None] * WIDTH + column, (inner[:, None] < RANK) & (column < WIDTH), other=0.0)
            update = tl.dot(left, right, update, input_precision="ieee")
        w += scale * update
    tl.store(out + row * WIDTH + column, w, inside)


@custom_op("expand")
def expand(
    values: Tensor, a: Tensor | None, b: Tensor | None, spans: list[int], scale: float, layout: list[int],
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`spans` and `layout` are those of a `Frozen`, as flat lists."""
    out, values = _fake_expand(values, a, b, spans, scale, layout, dtype), as_rows(values)
    across = min(_COLUMNS, Layout(*layout).group) if layout else _COLUMNS
    width, down = out.shape[1], _TILE // across

    def run(rows: slice, a: Tensor | None = None, b: Tensor | None = None) -> None:
        if count := rows.stop - rows.start:
            plain = _UNPACKED | {"codes": values[rows], "WIDTH": width, "STRIDE": values.stride(0)}
            launch(
                _expand, triton.cdiv(count, down) * triton.cdiv(width, across), out[rows], dense(a), dense(b), count,
                scale, **(described(values[rows], Layout(*layout)) if layout else plain),
                RANK=0 if a is None else len(a), ROWS=down, COLUMNS=across,
            )  # fmt: skip

    done = 0
    for rows, *factors in Frozen(values, a, b, tuple(zip(spans[::2], spans[1::2], strict=True))).updates():
        run(slice(done, rows.start))
        run(rows, *factors)
        done = rows.stop
    run(slice(done, len(out)))
    return out


def _fake_expand(values: Tensor, *rest: Any) -> Tensor:
    *_, layout, dtype = rest
    return values.new_empty(values.shape[0], layout[0] if layout else values.shape[1], dtype=dtype)


expand.register_fake(_fake_expand)


class FeedForward(torch.autograd.Function):
    """It keeps h, where full training of a wide model finds it again: here there is room, and the pass would show."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up_bias: Tensor | None, down_bias: Tensor | None, kind: str, own: bool,
        up_rest: tuple[Any, ...], down_rest: tuple[Any, ...], *tensors: Any,
    ) -> Tensor:  # fmt: skip
        up, down = Frozen(*tensors[:3], *up_rest), Frozen(*tensors[3:], *down_rest)
        h, z = up_and_activate(x, lora.expand(up, x.dtype), up_bias, kind)
        ctx.save_for_backward(x if up.spans else None, h if down.spans else None, z, *tensors)
        ctx.kind, ctx.own, ctx.rests = kind, own, (up_rest, down_rest)
        return times(h, lora.expand(down, x.dtype).T, own, down_bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, h, z, *tensors = ctx.saved_tensors
        up, down = Frozen(*tensors[:3], *ctx.rests[0]), Frozen(*tensors[3:], *ctx.rests[1])
        d_y = upstream.to(z.dtype)
        d_down = on_side_stream(factor_gradients, d_y, h, down, ctx.own)
        d_z, _ = down_gradient(d_y, lora.expand(down, z.dtype), z, False, ctx.kind)
        d_up = on_side_stream(factor_gradients, d_z, x, up, ctx.own)
        d_x = times(d_z, lora.expand(up, z.dtype), ctx.own) if ctx.needs_input_grad[0] else None
        return d_x, *[None] * 6, None, *d_up, None, *d_down
