"""The router in one kernel: its logits in fp32, the best experts of each row, and their gates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.dense import times
from stoker.kernels.experts import Gating
from stoker.kernels.gpu.common import Pointer, Scalar, dense, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.overlap import on_side_stream

_ROWS = 32


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: Pointer, chosen: Pointer, gates: Pointer, x: Pointer, router: Pointer, bias: Pointer,
    rows: Scalar, scale: Scalar,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, ACTIVE: tl.constexpr, SIGMOID: tl.constexpr, NORMALISED: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    real = expert < COUNT
    total = tl.zeros((ROWS, EXPERTS), tl.float32)
    for at in range(0, WIDTH, K):
        inner = at + tl.arange(0, K)
        left = tl.load(x + row * WIDTH + inner[None, :], (row < rows) & (inner[None, :] < WIDTH), other=0.0)
        right = tl.load(router + expert * WIDTH + inner[:, None], real & (inner[:, None] < WIDTH), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(logits + row * COUNT + expert, total, (row < rows) & real)

    total = tl.where(real, total, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(total)
    else:
        scores = tl.exp(total - tl.max(total, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = total
    if bias is not None:
        merits = scores + tl.load(bias + expert, real, other=0.0).to(tl.float32)
    merits = tl.where(real, tl.where(merits > -1e38, merits, -1e38), float("-inf"))  # a row of NaN still chooses
    place = tl.full((ROWS, EXPERTS), -1, tl.int32)  # among the row's choices
    for turn in range(ACTIVE):
        best = expert == tl.argmax(merits, 1, keep_dims=True)
        place, merits = tl.where(best, turn, place), tl.where(best, float("-inf"), merits)
    if NORMALISED:
        scores /= tl.sum(tl.where(place >= 0, scores, 0.0), 1, keep_dims=True) + 1e-30
    taken = (row < rows) & (place >= 0)
    tl.store(chosen + row * ACTIVE + place, expert, taken)
    tl.store(gates + row * ACTIVE + place, scores * scale, taken)


def _outputs(x: Tensor, router: Tensor, bias: Tensor | None, active: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logits, gates = (x.new_empty(x.shape[0], size, dtype=torch.float32) for size in (router.shape[0], active))
    return logits, torch.zeros_like(gates, dtype=torch.int64), gates  # valid indices while compiling ahead too


@custom_op("route")
def _routes(
    x: Tensor, router: Tensor, bias: Tensor | None, active: int, sigmoid: bool, normalised: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, experts = _outputs(x, router, bias, active), max(16, triton.next_power_of_2(len(router)))
    launch(
        _route, triton.cdiv(len(x), _ROWS), *outputs, x.contiguous(), router.contiguous(), dense(bias), len(x), scale,
        WIDTH=x.shape[1], COUNT=len(router), ACTIVE=active, SIGMOID=sigmoid, NORMALISED=normalised,
        ROWS=_ROWS, EXPERTS=experts, K=16384 // (max(experts, _ROWS) * x.element_size()),
    )  # fmt: skip
    return outputs


_routes.register_fake(_outputs)


class Router(torch.autograd.Function):
    """Only the logits have a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, router: Tensor, bias: Tensor | None, gating: Gating, own: bool) -> Any:
        logits, chosen, gates = _routes(x, router, bias, *gating)
        ctx.save_for_backward(x, router)
        ctx.mark_non_differentiable(chosen, gates)
        ctx.own = own
        return logits, chosen, gates

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (x, router), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_logits = upstream.to(x.dtype)
        d_router = on_side_stream(times, d_logits.T, x, ctx.own) if wanted[1] else None
        return times(d_logits, router, ctx.own) if wanted[0] else None, d_router, None, None, None
