"""Triton kernels for `linear_cross_entropy`, `sampled_cross_entropy` and `split_cross_entropy`.

    z = x Wᵀ        loss = lse(z) - z[target]        dz = softmax(z) - onehot(target)
    dx = dz W       dW = dzᵀ x

A z-loss adds λ lse² to the loss, which multiplies the softmax in dz by 1 + 2 λ lse. A cap puts c tanh(z / c) in
the place of z, which multiplies dz by 1 - tanh². A sampled softmax adds a bias to each column, after the cap.

Rows go through in chunks, and dz overwrites z, so one chunk of logits is all the memory that it takes. For a summed
loss the upstream gradient is one number, so dx and dW are computed in the forward pass and scaled later. That takes
three matmuls, and where it can, `fused_lm_head.py` takes this kernel's place. A loss for each row has to compute z
again, which makes four.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, empty_like, has_large_tiles, launch
from stoker.kernels.gpu.fused_lm_head import unscaled_gradient
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import matmul_into
from stoker.kernels.gpu.rows import scale_rows

CHUNK_LOGITS = 2**29  # 1 GiB in bf16


@triton.jit
def _tanh(x: Block, APPROXIMATE: tl.constexpr) -> Block:
    if APPROXIMATE:  # one instruction, and finer than the rounding of bf16 logits
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        e, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
        far = tl.where(x < 0, e - 1, 1 - e) / (1 + e)
        near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        tanh = tl.where(square < 1 / 16, near, far)  # near 0, `far` loses digits, and the cap magnifies that
    return tanh


@triton.jit
def soft_cap(stored: Block, CAP: tl.constexpr) -> Block:
    z = stored.to(tl.float32)
    if CAP > 0:
        z = _tanh(z * (1 / CAP), stored.dtype == tl.bfloat16) * CAP
    return z


@triton.jit
def _biased(z: Block, bias: Pointer, column: Block, VOCAB: tl.constexpr) -> Block:
    if bias is not None:
        z += tl.load(bias + column, (column >= 0) & (column < VOCAB), other=0.0)
    return z


@triton.jit(do_not_specialize=["rows"])
def _cross_entropy_kernel(
    logits: Pointer,
    bias: Pointer,
    targets: Pointer,
    lses: Pointer,
    losses: Pointer,
    d_losses: Pointer,
    rows: Scalar,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    GRADIENT: tl.constexpr,
    CAP: tl.constexpr,
    Z_LOSS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """logits: (rows, PADDED), of which VOCAB columns count. Each program passes over BLOCK_M rows, BLOCK_N at a time.

    It has two phases, which run together or apart. Given `losses`, the first writes them and `lses`, by an online
    log-sum-exp; otherwise it reads `lses`. If GRADIENT, the second overwrites the logits with dz times `d_losses`.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    valid, row_start = row < rows, logits + row * PADDED
    target = tl.load(targets + row, valid, other=-1)

    if losses is not None:
        row_max = tl.full((BLOCK_M, 1), -3e38, tl.float32)
        row_sum = tl.zeros((BLOCK_M, 1), tl.float32)
        for first in tl.static_range(0, PADDED, BLOCK_N):
            column = first + tl.arange(0, BLOCK_N)[None, :]
            z = tl.load(row_start + column, valid & (column < PADDED), other=0.0, eviction_policy="evict_last")
            z = _biased(soft_cap(z, CAP), bias, column, VOCAB)
            if first + BLOCK_N > VOCAB:
                z = tl.where(column < VOCAB, z, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(z, 1, keep_dims=True) * LOG2_E)
            row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(z * LOG2_E - new_max), 1, keep_dims=True)
            row_max = new_max
        lse = (row_max + tl.log2(row_sum)) / LOG2_E
        target_logit = soft_cap(tl.load(row_start + target, (target >= 0) & (target < VOCAB), other=float("nan")), CAP)
        target_logit = _biased(target_logit, bias, target, VOCAB)
        if Z_LOSS > 0:
            target_logit -= lse * lse * Z_LOSS
        tl.store(losses + row, tl.where(target >= 0, lse - target_logit, 0.0), valid)
        tl.store(lses + row, lse, valid)
        tl.debug_barrier()  # the target's logit must be read before any thread overwrites it
    else:
        lse = tl.load(lses + row, valid, other=0.0)

    if GRADIENT:
        factor = (target >= 0).to(tl.float32)
        if d_losses is not None:
            factor *= tl.load(d_losses + row, valid, other=0.0)
        target_column, softmax_factor = target.to(tl.int32), factor
        if Z_LOSS > 0:
            softmax_factor *= 1 + lse * (2 * Z_LOSS)
        for first in tl.static_range(0, PADDED, BLOCK_N):
            column = first + tl.arange(0, BLOCK_N)[None, :]
            mask = valid & (column < PADDED)
            z = soft_cap(tl.load(row_start + column, mask, other=0.0, eviction_policy="evict_first"), CAP)
            dz = tl.exp2(_biased(z, bias, column, VOCAB) * LOG2_E - lse * LOG2_E) * softmax_factor
            dz = tl.where(column == target_column, dz - factor, dz)
            if CAP > 0:
                dz *= 1 - z * z * (1 / (CAP * CAP))
            if first + BLOCK_N > VOCAB:
                dz = tl.where(column < VOCAB, dz, 0.0)
            tl.store(row_start + column, dz, mask, eviction_policy="evict_first")


def mm_into(out: Tensor, a: Tensor, b: Tensor, own: bool, add: bool = False) -> Tensor:
    """Writes `a @ b` into `out`, or adds it. `out` may be fp32 when the others are not. `own` is as in `mm`."""
    if own:
        return matmul_into(out[None], a[None], b[None], residual=out[None] if add else None)[0]
    options: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    return torch.addmm(out, a, b, beta=float(add), out=out, **options)


def pad_vocabulary(weight: Tensor) -> Tensor:
    """Tensor cores want aligned rows of logits, and vocabularies such as 65 and 50,257 are not."""
    extra = -len(weight) % 64
    return F.pad(weight, (0, 0, 0, extra)) if extra else weight


def _launch_cross_entropy(
    logits: Tensor,
    vocab: int,
    targets: Tensor,
    lses: Tensor,
    *,
    bias: Tensor | None = None,
    losses: Tensor | None = None,
    gradient: bool = False,
    d_losses: Tensor | None = None,
    cap: float,
    z_loss: float,
) -> None:
    rows, padded = logits.shape
    # The second phase should find its row in L2, so the longer the rows, the fewer may be in flight.
    widest = 16384 if cap else 32768  # with a cap, more would spill registers
    block_n = widest if padded > 65536 else min(8192, triton.next_power_of_2(padded))
    block_m = max(1, 2048 // block_n)
    launch(
        _cross_entropy_kernel,
        triton.cdiv(rows, block_m),
        logits,
        bias,
        targets,
        lses,
        losses,
        d_losses,
        rows,
        VOCAB=vocab,
        PADDED=padded,
        GRADIENT=gradient,
        CAP=cap,
        Z_LOSS=z_loss,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=16 if padded > 32768 else max(4, block_n // 1024),
    )


def chunks(x: Tensor, padded: Tensor, logits_per_row: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk's rows, and a buffer for its logits. Heads with one `logits_per_row` get the same chunks."""
    count = triton.cdiv(len(x) * (logits_per_row or len(padded)), CHUNK_LOGITS)
    size = triton.cdiv(max(len(x), 1), max(count, 1) * 128) * 128
    buffer = x.new_empty(min(size, len(x)), len(padded))
    for first in range(0, len(x), size):
        yield slice(first, first + size), buffer[: len(x) - first]


# Given a chunk's rows and a buffer for its logits, it returns the operands whose product is that chunk's dW: dz and x.
ChunkGradient = Callable[[slice, Tensor], tuple[Tensor, Tensor]]


def empty_gradients(x: Tensor, weight: Tensor, weight_grad: bool) -> tuple[Tensor, Tensor]:
    d_weight = x.new_empty(weight.shape[0] if weight_grad else 0, x.shape[1], dtype=torch.float32)
    return empty_like(x), d_weight


def chunked_gradients(
    x: Tensor,
    padded: Tensor,
    vocab: int,
    chunk_gradient: ChunkGradient,
    weight_grad: bool,
    own: bool,
    logits_per_row: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns dx, and dW in fp32, which is empty unless `weight_grad`."""
    d_x, d_weight = empty_gradients(x, padded, weight_grad)
    if not len(x):
        d_weight.zero_()
    for chunk, buffer in chunks(x, padded, logits_per_row):
        dz, rows = chunk_gradient(chunk, buffer)
        mm_into(d_x[chunk], dz, padded, own)
        if weight_grad:
            mm_into(d_weight, dz.T, rows, own, add=chunk.start > 0)
    return d_x, d_weight[:vocab]


def _fused_head_is_faster(x: Tensor, vocab: int, own: bool) -> bool:
    """A small vocabulary's logits cost less than the extra launches, and a wide head's less than leaving cuBLAS."""
    return x.dtype != torch.float16 and vocab > 1024 and (own or (has_large_tiles(x) and x.shape[1] <= 1024))


def gradient_scale(x: Tensor) -> float:
    """Most probabilities are below fp16's normal range, so there dz is scaled up until the backward pass."""
    return 256.0 if x.dtype == torch.float16 else 1.0


def empty_per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.float32)


def fake_summed_loss(x: Tensor, weight: Tensor, targets: Tensor, weight_grad: bool, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty((), dtype=torch.float32), empty_per_row(x), *empty_gradients(x, weight, weight_grad)


@custom_op("summed_loss", fake=fake_summed_loss)
def summed_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    weight_grad: bool,
    own: bool,
    cap: float,
    z_loss: float,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the loss, a factor for each row of dx, dx without those factors, and dW times `gradient_scale(x)`.

    `bias` is (vocabulary,) in fp32, and gets no gradient.
    """
    bias = None if bias is None else pad_vocabulary(bias[:, None]).contiguous()
    x = x.contiguous()
    padded = pad_vocabulary(weight).contiguous()
    targets = targets.contiguous()
    vocab = len(weight)
    losses, lses = empty_per_row(x), empty_per_row(x)
    scale = gradient_scale(x)
    factors = torch.full_like(losses, 1 / scale)
    scales = None if scale == 1 else torch.full_like(losses, scale)

    def chunk_gradient(chunk: slice, buffer: Tensor) -> tuple[Tensor, Tensor]:
        if not (cap or z_loss) and _fused_head_is_faster(x, vocab, own):
            e = unscaled_gradient(buffer, losses[chunk], factors[chunk], x[chunk], padded, bias, targets[chunk], vocab)
            return e, scale_rows(x[chunk], factors[chunk], x.dtype)
        logits = mm_into(buffer, x[chunk], padded.T, own)
        _launch_cross_entropy(
            logits,
            vocab,
            targets[chunk],
            lses[chunk],
            bias=bias,
            losses=losses[chunk],
            gradient=True,
            d_losses=None if scales is None else scales[chunk],
            cap=cap,
            z_loss=z_loss,
        )
        return logits, x[chunk]

    d_x, d_weight = chunked_gradients(x, padded, vocab, chunk_gradient, weight_grad, own)
    return losses.sum(), factors, d_x, d_weight


def save_summed_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def summed_loss_gradient(ctx: Any, d_loss: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The backward pass of any summed loss whose first inputs are x and the weight, and which saved the same."""
    factors, d_x, d_weight = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[1]:
        gradients[1] = scale_rows(d_weight, d_loss / gradient_scale(d_x), d_x.dtype)
    gradients[0] = scale_rows(d_x, factors * d_loss, d_x.dtype)
    return tuple(gradients)


summed_loss.register_autograd(summed_loss_gradient, setup_context=save_summed_loss)


@custom_op("row_losses", fake=lambda x, *_: (empty_per_row(x), empty_per_row(x)))
def row_losses(
    x: Tensor, weight: Tensor, targets: Tensor, own: bool, cap: float, z_loss: float
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and log-sum-exp."""
    padded = pad_vocabulary(weight)
    targets = targets.contiguous()
    vocab = len(weight)
    losses, lses = empty_per_row(x), empty_per_row(x)
    for chunk, buffer in chunks(x, padded):
        logits = mm_into(buffer, x[chunk], padded.T, own)
        _launch_cross_entropy(logits, vocab, targets[chunk], lses[chunk], losses=losses[chunk], cap=cap, z_loss=z_loss)
    return losses, lses


@custom_op("row_losses_backward", fake=lambda x, weight, weight_grad, *_: empty_gradients(x, weight, weight_grad))
def row_losses_backward(
    x: Tensor,
    weight: Tensor,
    weight_grad: bool,
    targets: Tensor,
    lses: Tensor,
    d_losses: Tensor,
    own: bool,
    cap: float,
    z_loss: float,
) -> tuple[Tensor, Tensor]:
    padded = pad_vocabulary(weight)
    targets, d_losses = targets.contiguous(), d_losses.contiguous()
    vocab = len(weight)

    def chunk_gradient(chunk: slice, buffer: Tensor) -> tuple[Tensor, Tensor]:
        logits = mm_into(buffer, x[chunk], padded.T, own)
        _launch_cross_entropy(
            logits, vocab, targets[chunk], lses[chunk], gradient=True, d_losses=d_losses[chunk], cap=cap, z_loss=z_loss
        )
        return logits, x[chunk]

    return chunked_gradients(x, padded, vocab, chunk_gradient, weight_grad, own)


def _save_row_losses(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, targets, *ctx.options = inputs
    ctx.save_for_backward(x, weight, targets, output[1])


def _row_losses_gradient(ctx: Any, d_losses: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    x, weight, targets, lses = ctx.saved_tensors
    weight_grad = ctx.needs_input_grad[1]
    d_x, d_weight = row_losses_backward(x, weight, weight_grad, targets, lses, d_losses, *ctx.options)
    return d_x, d_weight if weight_grad else None, None, None, None, None


row_losses.register_autograd(_row_losses_gradient, setup_context=_save_row_losses)

# It takes this shard's log-sum-exps, its targets' logits, and which targets it holds, and returns the first two for
# the whole vocabulary.
Combine = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class VocabParallelLoss(torch.autograd.Function):
    """The kernel's two phases, with the ranks' exchange between them. An operator could not take that function."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        largest_shard: int,
        combine: Combine,
        grad_enabled: bool,
        own: bool,
        cap: float,
        z_loss: float,
    ) -> Tensor:
        """A target in another shard is given as `len(weight)`, which leaves its row without a one-hot term."""
        padded = pad_vocabulary(weight)
        vocab = len(weight)
        lses, target_logits = empty_per_row(x), empty_per_row(x)
        is_local = targets < vocab
        scales = torch.full_like(lses, gradient_scale(x))

        def score(chunk: slice, buffer: Tensor) -> Tensor:
            logits = mm_into(buffer, x[chunk], padded.T, own)
            local_lses, local_losses = empty_per_row(logits), empty_per_row(logits)
            _launch_cross_entropy(logits, vocab, targets[chunk], local_lses, losses=local_losses, cap=cap, z_loss=0.0)
            lses[chunk], target_logits[chunk] = combine(local_lses, local_lses - local_losses, is_local[chunk])
            return logits

        def chunk_gradient(chunk: slice, buffer: Tensor) -> tuple[Tensor, Tensor]:
            logits = score(chunk, buffer)
            _launch_cross_entropy(
                logits,
                vocab,
                targets[chunk],
                lses[chunk],
                gradient=True,
                d_losses=scales[chunk],
                cap=cap,
                z_loss=z_loss,
            )
            return logits, x[chunk]

        if grad_enabled and any(ctx.needs_input_grad):
            weight_grad = ctx.needs_input_grad[1]
            d_x, d_weight = chunked_gradients(x, padded, vocab, chunk_gradient, weight_grad, own, largest_shard)
            ctx.save_for_backward(1 / scales, d_x, d_weight)
        else:
            for chunk, buffer in chunks(x, padded, largest_shard):
                score(chunk, buffer)
        losses = lses - target_logits + z_loss * lses.square()
        return losses.where(targets >= 0, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return summed_loss_gradient(ctx, d_loss)
