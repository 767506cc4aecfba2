"""Activation recomputation (Chen et al. 2016): keep less for the backward pass, and compute it again there.

Dropout's masks are functions of keys, and FP8's scales do not change within a step, so the second pass is exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker.model.transformer import Block, Transformer

# `selective` forgets the inside of the feed-forward, which is most of the memory, and never repeats attention.
Recompute = Literal["none", "selective", "full"]


def _again(forward: Callable[..., Any], *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)


def _block_again(block: Block, x: Tensor | None, stream: Tensor | None, *rest: Any) -> Any:
    """The block's two inputs are added first, so that one tensor is kept."""
    return _again(partial(Block.forward, block), None, block.mixer_norm.add(x, stream, rest[-1]), *rest)


def recompute(model: Transformer, what: Recompute) -> Transformer:
    """It replaces `forward` and not the module, so names stay, and hooks that communicate stay outside it."""
    for block in (module for module in model.modules() if isinstance(module, Block)):
        if what == "full":
            block.forward = partial(_block_again, block)  # type: ignore[method-assign]
        elif what == "selective" and block.feed_forward is not None:
            block.feed_forward.forward = partial(_again, block.feed_forward.forward)  # type: ignore[method-assign]
    return model
