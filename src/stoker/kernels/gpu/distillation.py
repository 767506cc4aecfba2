"""The Triton kernel for `linear_distillation`.

With the student's logits z, the teacher's u, the temperature T and the soft share a:

    p = softmax(u / T)        q = softmax(z / T)        KL = Σ p (u - z) / T - lse(u / T) + lse(z / T)
    loss = (1 - a) (lse(z) - z[target]) + a T² KL       dz = (1 - a) (softmax(z) - onehot(target)) + a T (q - p)

The caps, the z-loss and the matmuls around the kernel are as in `cross_entropy.py`, so this costs one matmul more than
that: the teacher's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, launch
from stoker.kernels.gpu.cross_entropy import (
    chunked_gradients,
    chunks,
    empty_gradients,
    empty_per_row,
    fake_summed_loss,
    gradient_scale,
    mm_into,
    pad_vocabulary,
    save_summed_loss,
    soft_cap,
    summed_loss_gradient,
)
from stoker.kernels.gpu.library import custom_op

TILE_COLUMNS = 8192
_ABSENT = tl.constexpr(-1e30)  # the logit of a token that is not there: with -inf, 0 * inf would be NaN


@triton.jit
def _load_logits(row: Pointer, column: Block, valid: Block, VOCAB: tl.constexpr, CAP: tl.constexpr) -> Block:
    """Returns logits in base 2. Whole groups of 64 are loaded, since a ragged mask would stop wide loads."""
    stored = tl.load(row + column, valid & (column < (VOCAB + 63) // 64 * 64), other=0.0)
    return tl.where(column < VOCAB, soft_cap(stored, CAP) * LOG2_E, _ABSENT)


@triton.jit(do_not_specialize=["rows"])
def _distillation_kernel(
    logits: Pointer,
    teacher: Pointer,
    targets: Pointer,
    losses: Pointer,
    rows: Scalar,
    share: Scalar,
    grad_scale: Scalar,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    TEACHER_VOCAB: tl.constexpr,
    TEACHER_PADDED: tl.constexpr,
    T: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    Z_LOSS: tl.constexpr,
    HARD_VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """logits: (rows, PADDED). teacher: (rows, TEACHER_PADDED). Each program takes BLOCK_M rows, BLOCK_N at a time.

    One pass over both finds the sums, with running maxima. If GRADIENT, a second overwrites z with dz.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    target = tl.load(targets + row, row < rows, other=-1)
    labelled = target >= 0
    z_row = logits + row * PADDED
    u_row = teacher + row * TEACHER_PADDED

    z_max = tl.full((BLOCK_M, 1), _ABSENT, tl.float32)
    u_max = tl.full((BLOCK_M, 1), _ABSENT, tl.float32)
    hard_sum = tl.zeros((BLOCK_M, 1), tl.float32)  # Σ exp(z)
    q_sum = tl.zeros((BLOCK_M, 1), tl.float32)  # Σ exp(z / T)
    p_sum = tl.zeros((BLOCK_M, 1), tl.float32)  # Σ exp(u / T)
    gap_sum = tl.zeros((BLOCK_M, 1), tl.float32)  # Σ exp(u / T) (u - z)
    for first in range(0, PADDED, BLOCK_N):
        column = first + tl.arange(0, BLOCK_N)[None, :]
        z = _load_logits(z_row, column, labelled, VOCAB, CAP)
        u = _load_logits(u_row, column, labelled, TEACHER_VOCAB, TEACHER_CAP)
        new_z_max = tl.maximum(z_max, tl.max(z, 1, keep_dims=True))
        new_u_max = tl.maximum(u_max, tl.max(u, 1, keep_dims=True))
        hard_sum = hard_sum * tl.exp2(z_max - new_z_max) + tl.sum(tl.exp2(z - new_z_max), 1, keep_dims=True)
        if T == 1:
            q_sum = hard_sum
        else:
            q = tl.exp2((z - new_z_max) * (1 / T))
            q_sum = q_sum * tl.exp2((z_max - new_z_max) * (1 / T)) + tl.sum(q, 1, keep_dims=True)
        rescale = tl.exp2((u_max - new_u_max) * (1 / T))
        p = tl.exp2((u - new_u_max) * (1 / T))
        p_sum = p_sum * rescale + tl.sum(p, 1, keep_dims=True)
        gap_sum = gap_sum * rescale + tl.sum(p * (u - z), 1, keep_dims=True)
        z_max, u_max = new_z_max, new_u_max

    lse = (z_max + tl.log2(hard_sum)) / LOG2_E
    target_logit = soft_cap(tl.load(z_row + target, labelled & (target < VOCAB), other=float("nan")), CAP)
    loss = lse - target_logit
    if not HARD_VALUE:
        divergence = ((gap_sum / p_sum + (z_max - u_max)) * (1 / T) + tl.log2(q_sum / p_sum)) / LOG2_E
        loss = (1 - share) * loss + share * (T * T) * divergence
    loss += Z_LOSS * lse * lse
    tl.store(losses + row, tl.where(labelled, loss, 0.0), row < rows)

    if GRADIENT:
        tl.debug_barrier()  # the target's logit must be read before any thread overwrites it
        factor = labelled.to(tl.float32) * grad_scale
        target_column = target.to(tl.int32)
        hard_factor = factor * (1 - share + lse * (2 * Z_LOSS)) / hard_sum
        q_factor = factor * share * T / q_sum
        p_factor = factor * share * T / p_sum
        for first in range(0, PADDED, BLOCK_N):
            column = first + tl.arange(0, BLOCK_N)[None, :]
            z = _load_logits(z_row, column, labelled, VOCAB, CAP)
            u = _load_logits(u_row, column, labelled, TEACHER_VOCAB, TEACHER_CAP)
            if T == 1:
                dz = tl.exp2(z - z_max) * (hard_factor + q_factor)
            else:
                dz = tl.exp2(z - z_max) * hard_factor + tl.exp2((z - z_max) * (1 / T)) * q_factor
            dz -= tl.exp2((u - u_max) * (1 / T)) * p_factor
            dz = tl.where(column == target_column, dz - factor * (1 - share), dz)
            if CAP > 0:
                tanh = tl.where(column < VOCAB, z * (1 / (CAP * LOG2_E)), 0.0)
                dz *= 1 - tanh * tanh
            tl.store(z_row + column, dz, (row < rows) & (column < PADDED), eviction_policy="evict_first")


@custom_op("distilled_loss", fake=fake_summed_loss)
def distilled_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    weight_grad: bool,
    any_grad: bool,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    own: bool,
    share: float,
    temperature: float,
    cap: float,
    teacher_cap: float,
    z_loss: float,
    hard_value: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns what `summed_loss` does."""
    x, teacher_x, targets = x.contiguous(), teacher_x.contiguous(), targets.contiguous()
    padded = pad_vocabulary(weight).contiguous()
    teacher_padded = pad_vocabulary(teacher_weight).contiguous()
    losses = empty_per_row(x)
    scale = gradient_scale(x)
    logits_per_row = 2 * len(padded)  # two models share a chunk's memory
    teacher_chunks = chunks(teacher_x, teacher_padded, logits_per_row)
    block_n = min(TILE_COLUMNS, triton.next_power_of_2(len(padded)))
    block_m = max(1, 2048 // block_n)

    def chunk_gradient(chunk: slice, buffer: Tensor) -> tuple[Tensor, Tensor]:
        logits = mm_into(buffer, x[chunk], padded.T, own)
        _, teacher_buffer = next(teacher_chunks)
        teacher_logits = mm_into(teacher_buffer, teacher_x[chunk], teacher_padded.T, own)
        launch(
            _distillation_kernel,
            triton.cdiv(len(logits), block_m),
            logits,
            teacher_logits,
            targets[chunk],
            losses[chunk],
            len(logits),
            share,
            scale,
            VOCAB=len(weight),
            PADDED=len(padded),
            TEACHER_VOCAB=len(teacher_weight),
            TEACHER_PADDED=len(teacher_padded),
            T=temperature,
            CAP=cap,
            TEACHER_CAP=teacher_cap,
            Z_LOSS=z_loss,
            HARD_VALUE=hard_value,
            GRADIENT=any_grad,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            num_warps=max(4, block_n // 512),
        )
        return logits, x[chunk]

    if any_grad:
        d_x, d_weight = chunked_gradients(x, padded, len(weight), chunk_gradient, weight_grad, own, logits_per_row)
    else:
        d_x, d_weight = empty_gradients(x, weight, False)
        for chunk, buffer in chunks(x, padded, logits_per_row):
            chunk_gradient(chunk, buffer)
    return losses.sum(), torch.full_like(losses, 1 / scale), d_x, d_weight


distilled_loss.register_autograd(summed_loss_gradient, setup_context=save_summed_loss)
