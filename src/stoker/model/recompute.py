"""Activation recomputation (Chen et al. 2016): keep less for the backward pass, and compute it again there.

Dropout's masks are functions of seeds, and FP8's scales do not change within a step, so the second pass is exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker.model.context import LayerContext
from stoker.model.transformer import Block, Transformer

# `selective` forgets the inside of the feed-forward, which is most of the memory, and never repeats attention.
Recompute = Literal["none", "selective", "full"]


def _checkpointed(forward: Callable[..., Any], *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)


def _checkpointed_block(block: Block, x: Tensor | None, residual: Tensor | None, context: LayerContext) -> Any:
    """The block's two inputs are added first, so that one tensor is kept."""
    residual = block.mixer_norm.add(x, residual, context.dropout_seeds)
    return _checkpointed(partial(Block.forward, block), None, residual, context)


def recompute(model: Transformer, what: Recompute) -> Transformer:
    """It replaces `forward` and not the module, so names stay, and hooks that communicate stay outside it."""
    for block in model.blocks:
        if what == "full":
            block.forward = partial(_checkpointed_block, block)  # type: ignore[method-assign]
        elif what == "selective" and block.feed_forward is not None:
            block.feed_forward.forward = partial(_checkpointed, block.feed_forward.forward)  # type: ignore[method-assign]
    return model
