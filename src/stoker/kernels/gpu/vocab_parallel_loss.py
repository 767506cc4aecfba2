"""`vocab_parallel_cross_entropy`: the two phases of `cross_entropy.py`, with the ranks' exchange between.

It is no custom op, because those cannot take a function.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoker.kernels.cross_entropy import total_loss
from stoker.kernels.gpu.cross_entropy import (
    chunks,
    gradient_lift,
    gradients,
    multiply,
    over_logits,
    pad_vocabulary,
    per_row,
    sum_gradient,
)

# From this part's log-sum-exps, targets' logits and which of those it holds, to the first two over all parts.
Join = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class SplitLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, columns: Tensor, largest: int, join: Join, grad_enabled: bool, own: bool,
        cap: float, z_loss: float,
    ) -> Tensor:  # fmt: skip
        """A target in another part has the column `len(weight)`, which gives its row no one-hot term."""
        padded, vocab, lift = pad_vocabulary(weight), len(weight), gradient_lift(x)
        (lses, picked), held = per_row(x), columns < vocab
        lifts = torch.full_like(lses, lift)

        def score(part: slice, room: Tensor) -> Tensor:
            logits, (my_lses, my_losses) = multiply(room, x[part], padded.T, own), per_row(room)
            over_logits(logits, vocab, columns[part], my_lses, my_losses, None, False, cap, z_loss=0.0)
            lses[part], picked[part] = join(my_lses, my_lses - my_losses, held[part])
            return logits

        def differentiate(part: slice, room: Tensor) -> tuple[Tensor, Tensor]:
            logits = score(part, room)
            return over_logits(logits, vocab, columns[part], lses[part], None, lifts[part], True, cap, z_loss), x[part]

        if grad_enabled and any(ctx.needs_input_grad):
            d_x, d_weight = gradients(x, padded, vocab, differentiate, ctx.needs_input_grad[1], own, largest)
            ctx.save_for_backward(1 / lifts, d_x, d_weight)
        else:
            for part, room in chunks(x, padded, largest):
                score(part, room)
        return total_loss(lses, picked, columns, z_loss)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return sum_gradient(ctx, *upstream)
