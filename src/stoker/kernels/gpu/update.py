"""Triton kernels for clipping and the optimizer updates. `stoker.kernels.update` has the mathematics."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, launch
from stoker.kernels.gpu.library import custom_op

BLOCK = tl.constexpr(1024)
PARTIALS = tl.constexpr(2048)


@triton.jit
def _my_elements() -> Block:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _sum_squares(partials: Pointer, grad: Pointer, size: Scalar, rounds: Scalar) -> None:
    total = tl.zeros((BLOCK,), tl.float32)
    at = _my_elements()
    for _ in range(rounds):
        g = tl.load(grad + at, at < size, other=0.0).to(tl.float32)
        total += g * g
        at += PARTIALS * BLOCK
    tl.store(partials + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["divisor"])
def _finish_clip(out: Pointer, partials: Pointer, divisor: Pointer, count: Scalar, max_norm: Scalar) -> None:
    at = tl.arange(0, PARTIALS)
    by = tl.load(divisor).to(tl.float32)
    norm = tl.sqrt(tl.sum(tl.load(partials + at, at < count, other=0.0))) / by
    tl.store(out, norm)
    tl.store(out + 1, tl.where(norm < float("inf"), tl.minimum(max_norm / (norm + 1e-6), 1.0) / by, float("nan")))


@triton.jit
def _descend(
    master: Pointer, copy: Pointer, at: Block, inside: Block, direction: Block,
    rate: Scalar, lr: Scalar, shrink: Scalar,
) -> None:  # fmt: skip
    weight = tl.load(master + at, inside, other=0.0)
    weight -= rate * (shrink * weight + lr * direction)
    tl.store(master + at, weight, inside)
    if copy is not None:
        tl.store(copy + at, weight, inside)


@triton.jit
def _adamw(
    master: Pointer, copy: Pointer, grad: Pointer, mean: Pointer, square: Pointer,
    rate: Pointer, step: Pointer, scale: Pointer, size: Scalar, lr: Scalar, shrink: Scalar,
    rest1: Scalar, rest2: Scalar, log_beta1: Scalar, log_beta2: Scalar, eps: Scalar,
) -> None:  # fmt: skip
    at = _my_elements()
    factor = tl.load(scale)
    inside = at < tl.where(factor == factor, size, 0)
    g = tl.load(grad + at, inside, other=0.0).to(tl.float32) * factor
    m = tl.load(mean + at, inside, other=0.0)
    v = tl.load(square + at, inside, other=0.0)
    m += rest1 * (g - m)
    v += rest2 * (g * g - v)
    tl.store(mean + at, m, inside)
    tl.store(square + at, v, inside)
    t = tl.load(step).to(tl.float32)
    direction = m / (1 - tl.exp(t * log_beta1)) / (tl.sqrt(v / (1 - tl.exp(t * log_beta2))) + eps)
    _descend(master, copy, at, inside, direction, tl.load(rate), lr, shrink)


@triton.jit
def _muon_momentum(
    direction: Pointer, grad: Pointer, momentum: Pointer, scale: Pointer, betas: Pointer, size: Scalar
) -> None:
    at = _my_elements()
    factor = tl.load(scale)
    inside = at < tl.where(factor == factor, size, 0)
    g = tl.load(grad + at, inside, other=0.0).to(tl.float32) * factor
    beta = tl.load(betas)
    m = g + beta * (tl.load(momentum + at, inside, other=0.0) - g)
    tl.store(momentum + at, m, inside)
    tl.store(direction + at, tl.where(inside, g + beta * (m - g), 0.0), at < size)


@triton.jit
def _muon_apply(
    master: Pointer,
    copy: Pointer,
    direction: Pointer,
    rate: Pointer,
    size: Scalar,
    lr: Scalar,
    shrink: Scalar,
) -> None:
    at = _my_elements()
    step = tl.load(direction + at, at < size, other=0.0).to(tl.float32)
    _descend(master, copy, at, at < size, step, tl.load(rate), lr, shrink)


def _programs(buffer: Tensor) -> int:
    return triton.cdiv(buffer.numel(), BLOCK.value)


def _log(beta: float) -> float:
    return math.log(beta) if beta else -1e4


@custom_op("clip_scale")
def clip_scale(grad: Tensor, divisor: Tensor, max_norm: float) -> Tensor:
    count, rounds = min(_programs(grad), PARTIALS.value), triton.cdiv(_programs(grad), PARTIALS.value)
    out, partials = grad.new_empty(2, dtype=torch.float32), grad.new_empty(count, dtype=torch.float32)
    launch(_sum_squares, count, partials, grad, grad.numel(), rounds)
    launch(_finish_clip, 1, out, partials, divisor, count, min(max_norm, 1e30))
    return out


clip_scale.register_fake(lambda grad, *_: grad.new_empty(2, dtype=torch.float32))


@custom_op("adamw_update", mutates=("master", "copy", "mean", "square"))
def adamw_update(
    master: Tensor, copy: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor,
    rate: Tensor, step: Tensor, scale: Tensor, lr: float, shrink: float, beta1: float, beta2: float, eps: float,
) -> None:  # fmt: skip
    launch(
        _adamw, _programs(master), master, copy, grad, mean, square, rate, step, scale, master.numel(),
        lr, shrink, 1 - beta1, 1 - beta2, _log(beta1), _log(beta2), eps,
    )  # fmt: skip


@custom_op("muon_momentum", mutates=("direction", "momentum"))
def muon_momentum(direction: Tensor, grad: Tensor, momentum: Tensor, scale: Tensor, beta: Tensor) -> None:
    launch(_muon_momentum, _programs(grad), direction, grad, momentum, scale, beta, grad.numel())


@custom_op("muon_apply", mutates=("master", "copy"))
def muon_apply(master: Tensor, copy: Tensor | None, direction: Tensor, rate: Tensor, lr: float, shrink: float) -> None:
    launch(_muon_apply, _programs(master), master, copy, direction, rate, master.numel(), lr, shrink)


for _update in (adamw_update, muon_momentum, muon_apply):
    _update.register_fake(lambda *_: None)
