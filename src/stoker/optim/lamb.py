"""LAMB (You et al. 2020): Adam's direction with decay, scaled in each tensor to a share of that tensor's length.

    u = m̂ / (√v̂ + ε) + λ x        x ← x - η φ(‖x‖) u / ‖u‖

The paper's φ has a lower bound. Here it is the length at GPT-2's initial size, so that a tensor of zeros can grow.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.model.parameters import GPT2_STD
from stoker.optim.layout import Rule
from stoker.optim.settings import OptimizerSettings


class Layer(NamedTuple):
    """This rank's part of one parameter."""

    rule: Rule
    whole_size: int
    master: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor


def update(
    layers: Sequence[Layer],
    rate: Tensor,
    step: Tensor,
    scale: Tensor,
    settings: OptimizerSettings,
    over_ranks: Callable[[Tensor], Tensor],
) -> None:
    """`over_ranks` adds up a row for each layer over its parts. A `scale` of NaN leaves the moments alone."""
    (beta1, beta2), live = settings.betas, ~scale.isnan()
    rest1, rest2 = live * (1 - beta1), live * (1 - beta2)
    bias1, bias2 = 1 - beta1**step, 1 - beta2**step

    def direction(layer: Layer) -> Tensor:  # found twice, because keeping it would take 4 bytes for each weight
        adam = layer.mean / bias1 / (layer.square / bias2).sqrt_().add_(settings.eps)
        return adam.add_(layer.master, alpha=layer.rule.shrink / layer.rule.lr)

    squares = []
    for layer in layers:
        grad = (layer.grad * scale).nan_to_num_()
        layer.mean.lerp_(grad, rest1)
        layer.square.lerp_(grad.square_(), rest2)
        squares += [layer.master.square().sum(), direction(layer).square_().sum()]
    for layer, (weight, length) in zip(layers, over_ranks(torch.stack(squares).view(-1, 2)).sqrt(), strict=True):
        trust = weight.clamp(min=GPT2_STD * layer.whole_size**0.5) / length.clamp(min=1e-20)
        layer.master.addcmul_(direction(layer), rate * trust, value=-layer.rule.lr)
