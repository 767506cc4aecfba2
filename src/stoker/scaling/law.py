"""The loss of N parameters after D tokens, and the split of a budget that it favours."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# Muennighoff et al. 2023: the repeats of a text, and of the weights that it can use, that are worth 1/e as much.
_DATA_REPEATS, _WEIGHT_REPEATS = 15.39, 5.31
_PETAFLOP_DAY = 8.64e19


class Law(NamedTuple):
    """L = E + A / N^alpha + B / D^beta (Hoffmann et al. 2022), where training takes 6 N D FLOPs.

    Kaplan et al. 2020 raise the sum of the two terms to a `power`. That changes no budget's best split.
    """

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    power: float = 1.0

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + (self.A * parameters**-self.alpha + self.B * tokens**-self.beta) ** self.power

    def __str__(self) -> str:
        terms = f"{self.A:.4g} / N^{self.alpha:.3f} + {self.B:.4g} / D^{self.beta:.3f}"
        return f"L = {self.E:.3f} + " + (terms if self.power == 1 else f"({terms})^{self.power:.3f}")

    def best_size(self, flops: Any) -> Any:
        return self._size(flops / 6, self.alpha + self.beta)

    def size_for(self, tokens: float) -> float:
        """The size for which these are the compute-optimal tokens."""
        return float(self._size(tokens, self.alpha))

    def _size(self, amount: Any, root: float) -> Any:
        """In logarithms and within bounds, because a poor fit's exponent may be near 0."""
        balance = math.log(self.alpha * self.A / (self.beta * self.B))
        return np.exp(np.clip((balance + self.beta * np.log(amount)) / root, 0, 100))


CHINCHILLA = Law(1.8169, 482.01, 2085.43, 0.3478, 0.3658)  # as Besiroglu et al. 2024 fitted it again
HOFFMANN = Law(1.69, 406.4, 410.7, 0.34, 0.28)  # as first published


def kaplan_size(flops: float) -> float:
    """Without the embeddings (Kaplan et al. 2020, Table 6)."""
    return float(1.3e9 * (flops / _PETAFLOP_DAY) ** 0.73)


def _worth(amount: float, fresh: float, decay: float) -> float:
    return amount if amount <= fresh else fresh * (1 - decay * math.expm1((1 - amount / fresh) / decay))


@dataclass(frozen=True)
class AdjustedLaw:
    """A law for a text of `unique` tokens, and a model that will go on to read and write `inference` tokens."""

    law: Law
    unique: float = math.inf
    inference: float = 0.0

    @property
    def _useful_size(self) -> float:
        return self.law.size_for(self.unique)

    def loss(self, parameters: float, tokens: float) -> float:
        effective = _worth(parameters, self._useful_size, _WEIGHT_REPEATS), _worth(tokens, self.unique, _DATA_REPEATS)
        return float(self.law.loss(*effective))

    def _too_small(self, parameters: float, tokens: float) -> bool:
        """Whether a larger model would reach the same loss for fewer FLOPs in all, 6 N D + 2 N inference.

        That is the condition of Sardana et al. 2024. Without inference it is Chinchilla's.
        """

        def log_gain(amount: float, fresh: float, decay: float, scale: float, power: float) -> float:
            fading = min(0.0, (1 - amount / fresh) / decay)
            return math.log(power * scale * amount) - (power + 1) * math.log(_worth(amount, fresh, decay)) + fading

        law = self.law
        by_size = log_gain(parameters, self._useful_size, _WEIGHT_REPEATS, law.A, law.alpha)
        by_tokens = log_gain(tokens, self.unique, _DATA_REPEATS, law.B, law.beta)
        return by_size - by_tokens > math.log1p(self.inference / (3 * tokens))

    def size_within(self, flops: float) -> float:
        return _boundary(lambda size: self._too_small(size, flops / (6 * size)))

    def size_for(self, tokens: float) -> float:
        return _boundary(lambda size: self._too_small(size, tokens))

    def tokens_for(self, parameters: float) -> float:
        return _boundary(lambda tokens: not self._too_small(parameters, tokens))


def _boundary(holds: Callable[[float], bool]) -> float:
    """Where a condition that holds for small amounts stops holding."""
    low, high = 1.0, 1e24
    for _ in range(50):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
