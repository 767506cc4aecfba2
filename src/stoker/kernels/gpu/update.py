"""Triton kernels for gradient clipping and the optimizer updates. With g the gradient times the clipping scale:

AdamW    m += (1 - β1) (g - m)      v += (1 - β2) (g² - v)      direction = m̂ / (√v̂ + eps)
Muon     m = g + β (m - g)          direction = g + β (m - g), which the caller orthogonalises
both     w -= lr_scale (decay w + lr direction)

m̂ and v̂ are m / (1 - β1^t) and v / (1 - β2^t). All buffers are flat, and each program takes BLOCK elements. A scale
of NaN masks out every element, which skips the update with no wait on the host.

Muon scales its matrices before and after it orthogonalises them. Both scalings take the same two kernels.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, empty_like, launch
from stoker.kernels.gpu.library import custom_op

BLOCK = tl.constexpr(1024)
MAX_PARTIALS = tl.constexpr(2048)
BLOCK_M, BLOCK_N = tl.constexpr(16), tl.constexpr(128)  # neurons, and the elements of each


@triton.jit
def _block_offsets() -> Block:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _sum_squares_kernel(partials: Pointer, grad: Pointer, size: Scalar, rounds: Scalar) -> None:
    """Up to MAX_PARTIALS programs take turns at the blocks, and each writes its sum of squares."""
    acc = tl.zeros((BLOCK,), tl.float32)
    offsets = _block_offsets()
    for _ in range(rounds):
        g = tl.load(grad + offsets, offsets < size, other=0.0).to(tl.float32)
        acc += g * g
        offsets += MAX_PARTIALS * BLOCK
    tl.store(partials + tl.program_id(0), tl.sum(acc))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["divisor"])
def _clip_scale_kernel(out: Pointer, partials: Pointer, divisor: Pointer, count: Scalar, max_norm: Scalar) -> None:
    """A single program adds up the partial sums, and writes the norm and the clipping scale."""
    offsets = tl.arange(0, MAX_PARTIALS)
    denominator = tl.load(divisor).to(tl.float32)
    norm = tl.sqrt(tl.sum(tl.load(partials + offsets, offsets < count, other=0.0))) / denominator
    tl.store(out, norm)
    tl.store(
        out + 1, tl.where(norm < float("inf"), tl.minimum(max_norm / (norm + 1e-6), 1.0) / denominator, float("nan"))
    )


@triton.jit
def _update_weights(
    master: Pointer,
    copy: Pointer,
    offsets: Block,
    mask: Block,
    direction: Block,
    lr_scale: Scalar,
    lr: Scalar,
    decay: Scalar,
) -> None:
    weight = tl.load(master + offsets, mask, other=0.0)
    weight -= lr_scale * (decay * weight + lr * direction)
    tl.store(master + offsets, weight, mask)
    if copy is not None:
        tl.store(copy + offsets, weight, mask)


@triton.jit
def _adamw_kernel(
    master: Pointer,
    copy: Pointer,
    grad: Pointer,
    exp_avg: Pointer,
    exp_avg_sq: Pointer,
    lr_scale: Pointer,
    step: Pointer,
    scale: Pointer,
    size: Scalar,
    lr: Scalar,
    decay: Scalar,
    one_minus_beta1: Scalar,
    one_minus_beta2: Scalar,
    log_beta1: Scalar,
    log_beta2: Scalar,
    eps: Scalar,
) -> None:
    offsets = _block_offsets()
    factor = tl.load(scale)
    mask = offsets < tl.where(factor == factor, size, 0)
    g = tl.load(grad + offsets, mask, other=0.0).to(tl.float32) * factor
    m = tl.load(exp_avg + offsets, mask, other=0.0)
    v = tl.load(exp_avg_sq + offsets, mask, other=0.0)
    m += one_minus_beta1 * (g - m)
    v += one_minus_beta2 * (g * g - v)
    tl.store(exp_avg + offsets, m, mask)
    tl.store(exp_avg_sq + offsets, v, mask)
    t = tl.load(step).to(tl.float32)
    direction = m / (1 - tl.exp(t * log_beta1)) / (tl.sqrt(v / (1 - tl.exp(t * log_beta2))) + eps)
    _update_weights(master, copy, offsets, mask, direction, tl.load(lr_scale), lr, decay)


@triton.jit
def _muon_momentum_kernel(
    direction: Pointer, grad: Pointer, momentum: Pointer, scale: Pointer, betas: Pointer, size: Scalar
) -> None:
    offsets = _block_offsets()
    factor = tl.load(scale)
    mask = offsets < tl.where(factor == factor, size, 0)
    g = tl.load(grad + offsets, mask, other=0.0).to(tl.float32) * factor
    beta = tl.load(betas)
    m = g + beta * (tl.load(momentum + offsets, mask, other=0.0) - g)
    tl.store(momentum + offsets, m, mask)
    tl.store(direction + offsets, tl.where(mask, g + beta * (m - g), 0.0), offsets < size)


@triton.jit
def _muon_apply_kernel(
    master: Pointer, copy: Pointer, direction: Pointer, lr_scale: Pointer, size: Scalar, lr: Scalar, decay: Scalar
) -> None:
    offsets = _block_offsets()
    step = tl.load(direction + offsets, offsets < size, other=0.0).to(tl.float32)
    _update_weights(master, copy, offsets, offsets < size, step, tl.load(lr_scale), lr, decay)


@triton.jit
def _neuron_tile(neurons: Scalar) -> Block:
    """The index of the first neuron of this program's matrix, and its BLOCK_M neurons of that matrix as a column."""
    tiles = tl.cdiv(neurons, BLOCK_M)
    first = (tl.program_id(0) // tiles).to(tl.int64) * neurons
    return first, tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def _neuron_squares_kernel(
    squares: Pointer,
    moment: Pointer,
    x: Pointer,
    neurons: Scalar,
    size: Scalar,
    neuron_stride: Scalar,
    stride: Scalar,
    beta: Scalar,
) -> None:
    """x: (matrices, neurons, size). Writes each neuron's squared norm, and advances its running mean in `moment`."""
    first, neuron = _neuron_tile(neurons)
    x += first * size + neuron * neuron_stride
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, size, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        values = tl.load(x + column * stride, (neuron < neurons) & (column < size), other=0.0).to(tl.float32)
        acc += values * values
    square = tl.sum(acc, 1, keep_dims=True)
    tl.store(squares + first + neuron, square, neuron < neurons)
    if moment is not None:
        mean = tl.load(moment + first + neuron, neuron < neurons)
        tl.store(moment + first + neuron, square + beta * (mean - square), neuron < neurons)


@triton.jit
def _load_moment(moment: Pointer, neuron: Block, neurons: Scalar) -> Block:
    return tl.maximum(tl.load(moment + neuron, neuron < neurons, other=1.0), 1e-10)


@triton.jit
def _scale_neurons_kernel(
    out: Pointer,
    squares: Pointer,
    moment: Pointer,
    x: Pointer,
    neurons: Scalar,
    size: Scalar,
    neuron_stride: Scalar,
    stride: Scalar,
    margin: Scalar,
) -> None:
    """Divides each matrix by `margin` times its norm. Given `moment`, divides each neuron by the root of its own.

    The matrix then gets back the norm that it had. Every program adds up the squares of its whole matrix for itself.
    """
    first, neuron = _neuron_tile(neurons)
    before, after = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, neurons, BLOCK):
        each = start + tl.arange(0, BLOCK)
        square = tl.load(squares + first + each, each < neurons, other=0.0)
        before += square
        if moment is not None:
            after += square / _load_moment(moment + first, each, neurons)
    if moment is None:
        factor = 1 / tl.maximum(margin * tl.sqrt(tl.sum(before)), 1e-7)
    else:
        restore = tl.sum(before) / tl.maximum(tl.sum(after), 1e-10)
        factor = tl.sqrt(restore / _load_moment(moment + first, neuron, neurons))
    for start in range(0, size, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        offsets = first * size + neuron * neuron_stride + column * stride
        mask = (neuron < neurons) & (column < size)
        tl.store(out + offsets, tl.load(x + offsets, mask).to(tl.float32) * factor, mask)


def _blocks(buffer: Tensor) -> int:
    return triton.cdiv(buffer.numel(), BLOCK.value)


def _log(beta: float) -> float:
    return math.log(beta) if beta else -1e4


@custom_op("clip_scale", fake=lambda grad, *_: grad.new_empty(2, dtype=torch.float32))
def clip_scale(grad: Tensor, divisor: Tensor, max_norm: float) -> Tensor:
    programs = min(_blocks(grad), MAX_PARTIALS.value)
    rounds = triton.cdiv(_blocks(grad), MAX_PARTIALS.value)
    out = grad.new_empty(2, dtype=torch.float32)
    partials = grad.new_empty(programs, dtype=torch.float32)
    launch(_sum_squares_kernel, programs, partials, grad, grad.numel(), rounds)
    launch(_clip_scale_kernel, 1, out, partials, divisor, programs, min(max_norm, 1e30))
    return out


@custom_op("adamw_update", mutates=("master", "copy", "exp_avg", "exp_avg_sq"))
def adamw_update(
    master: Tensor,
    copy: Tensor | None,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr_scale: Tensor,
    step: Tensor,
    scale: Tensor,
    lr: float,
    decay: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    tensors = (master, copy, grad, exp_avg, exp_avg_sq, lr_scale, step, scale)
    betas = (1 - beta1, 1 - beta2, _log(beta1), _log(beta2))
    launch(_adamw_kernel, _blocks(master), *tensors, master.numel(), lr, decay, *betas, eps)


@custom_op("muon_momentum", mutates=("direction", "momentum"))
def muon_momentum(direction: Tensor, grad: Tensor, momentum: Tensor, scale: Tensor, beta: Tensor) -> None:
    launch(_muon_momentum_kernel, _blocks(grad), direction, grad, momentum, scale, beta, grad.numel())


@custom_op("muon_apply", mutates=("master", "copy"))
def muon_apply(
    master: Tensor, copy: Tensor | None, direction: Tensor, lr_scale: Tensor, lr: float, decay: float
) -> None:
    launch(_muon_apply_kernel, _blocks(master), master, copy, direction, lr_scale, master.numel(), lr, decay)


def _scale_neurons(x: Tensor, by_columns: bool, moment: Tensor | None, beta: float, margin: float) -> Tensor:
    x, out = x.contiguous(), empty_like(x)
    by_neuron = x.mT if by_columns else x
    matrices, neurons, size = by_neuron.shape
    squares = x.new_empty(matrices * neurons, dtype=torch.float32)
    programs = matrices * triton.cdiv(neurons, BLOCK_M.value)
    operands = (squares, moment, x, neurons, size, *by_neuron.stride()[1:])
    launch(_neuron_squares_kernel, programs, *operands, beta)
    launch(_scale_neurons_kernel, programs, out, *operands, margin)
    return out


@custom_op("normalize_matrices", fake=empty_like)
def normalize_matrices(x: Tensor, margin: float) -> Tensor:
    return _scale_neurons(x, False, None, 0.0, margin)


@custom_op("normuon_scale", fake=empty_like, mutates=("moment",))
def normuon_scale(x: Tensor, moment: Tensor, beta: float) -> Tensor:
    return _scale_neurons(x, x.shape[1] < x.shape[2], moment, beta, 1.0)
