"""GRPO's loss (Shao et al. 2024, equations 3 and 4).

Each batch is sampled from the present weights and makes one update, as in the paper. The ratio of the new policy to the
old is then 1, and is never clipped. A group's advantages add up to 0, so the loss's value is its KL term alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stoker import kernels
from stoker.model import ForwardContext, Transformer
from stoker.training.methods.grpo.settings import ReinforceSettings
from stoker.training.objective import Batch


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """(groups, group): in standard deviations from each group's mean, and 0 in a group whose rewards are all alike."""
    above_least = rewards - rewards.min(1, keepdims=True)  # exactly 0 among equals, which a mean would not give
    spread = above_least.std(1, keepdims=True)
    return (above_least - above_least.mean(1, keepdims=True)) / np.where(spread > 0, spread, 1)


def frozen_copy(network: nn.Module) -> Callable[..., Any]:
    """The network as it is now. It shares the weights that do not train, so with an adapter it costs almost nothing."""
    weights = {name: weight.detach().clone() for name, weight in network.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def run(*inputs: Any) -> Any:
        training = network.training
        try:
            return torch.func.functional_call(network.eval(), weights, inputs)
        finally:
            network.train(training)

    return run


class _HeadOperands(nn.Module):
    def __init__(self, network: Transformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.head_operands(self.network(tokens))


class GRPOLoss:
    """A batch's targets are its completions' tokens, and its one extra is each completion's advantage."""

    def __init__(self, settings: ReinforceSettings, vocab_size: int, cap: float) -> None:
        self._settings, self._vocab_size, self._cap = settings, vocab_size, cap
        self._reference: Callable[..., tuple[Tensor, Tensor]] | None = None
        self.counts_sequences = settings.equal != "tokens"

    def anchor(self, network: Transformer) -> None:
        """Take the present weights as those that the KL term pulls towards."""
        self._reference = frozen_copy(_HeadOperands(network)) if self._settings.kl else None

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return batch.tokens, ForwardContext(dropout_seeds=batch.dropout_seeds)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        heat, (advantage,) = self._settings.temperature, batch.extras

        def log_probabilities(hidden: Tensor, head: Tensor) -> Tensor:
            """Those that the engine drew from: at its temperature, and without a model's spare rows."""
            rows, weight = hidden if heat == 1 else hidden / heat, head[: self._vocab_size]
            return -kernels.linear_cross_entropy(rows, weight, batch.targets, "none", cap=self._cap / heat)

        start = log_probabilities(*self._reference(batch.tokens)) if self._reference else None
        now = log_probabilities(*model.head_operands(hidden))  # 0 without a label
        losses = -advantage[:, None] * (now - now.detach())
        if start is not None:
            gap = (start - now).clamp(max=20)  # beyond that, one token would overflow the whole batch's gradient
            losses = losses + self._settings.kl * (gap.expm1() - gap)
        lengths = (batch.targets >= 0).sum(1)
        if self._settings.equal == "tokens":
            return losses.sum(), lengths.sum()
        return (losses.sum(1) / lengths.clamp(min=1)).sum(), (lengths > 0).sum()
