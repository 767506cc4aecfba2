"""Scaling laws: the loss of N parameters after D tokens, the split of a budget that it favours, and known models."""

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


def _effective(amount: float, fresh: float, decay: float) -> float:
    return amount if amount <= fresh else fresh * (1 - decay * math.expm1((1 - amount / fresh) / decay))


@dataclass(frozen=True)
class AdjustedLaw:
    """A law for a text of `unique_tokens` tokens, and a model that will go on to read and write `inference` tokens."""

    law: Law
    unique_tokens: float = math.inf
    inference: float = 0.0

    @property
    def _useful_size(self) -> float:
        return self.law.size_for(self.unique_tokens)

    def loss(self, parameters: float, tokens: float) -> float:
        effective_parameters = _effective(parameters, self._useful_size, _WEIGHT_REPEATS)
        effective_tokens = _effective(tokens, self.unique_tokens, _DATA_REPEATS)
        return float(self.law.loss(effective_parameters, effective_tokens))

    def _too_small(self, parameters: float, tokens: float) -> bool:
        """Whether a larger model would reach the same loss for fewer FLOPs in all, 6 N D + 2 N inference.

        That is the condition of Sardana et al. 2024. Without inference it is Chinchilla's.
        """

        def log_gain(amount: float, fresh: float, decay: float, scale: float, power: float) -> float:
            fading = min(0.0, (1 - amount / fresh) / decay)
            return math.log(power * scale * amount) - (power + 1) * math.log(_effective(amount, fresh, decay)) + fading

        law = self.law
        by_size = log_gain(parameters, self._useful_size, _WEIGHT_REPEATS, law.A, law.alpha)
        by_tokens = log_gain(tokens, self.unique_tokens, _DATA_REPEATS, law.B, law.beta)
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


# Training FLOPs, as Epoch AI's table of notable models gives them. GPT-4's is its estimate.
KNOWN = {
    "AlexNet (2012)": 4.7e17,
    "the first Transformer (2017)": 7.4e18,
    "BERT-Large (2018)": 2.9e20,
    "GPT-2 1.5B (2019)": 1.9e21,
    "Llama 2 7B (2023)": 8.4e22,
    "GPT-3 (2020)": 3.1e23,
    "Chinchilla (2022)": 5.8e23,
    "DeepSeek-V3 (2024)": 3.4e24,
    "GPT-4 (2023)": 2.1e25,
    "Llama 3.1 405B (2024)": 3.8e25,
}
# Open models that Stoker can continue: parameters and training tokens, from their model cards.
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M": (135e6, 2e12),
    "HuggingFaceTB/SmolLM2-360M": (362e6, 4e12),
    "HuggingFaceTB/SmolLM2-1.7B": (1.71e9, 11e12),
    "Qwen/Qwen2.5-7B": (7.6e9, 18e12),
    "Qwen/Qwen2.5-32B": (32.5e9, 18e12),
    "Qwen/Qwen2.5-72B": (72.7e9, 18e12),
}
_LEAST_TOKENS = 1e6  # of continuing, which the budget has to buy


def _times(ratio: float) -> str:
    return f"{ratio:.2g}" if ratio < 10 else f"{float(f'{ratio:.2g}'):,.0f}"


def compared_with_known_models(flops: float) -> str:
    def beside(name: str) -> str:
        if 0.9 < (ratio := flops / KNOWN[name]) < 1.1:
            return f"about that of {name}"
        return f"{_times(ratio)} times that of {name}" if ratio > 1 else f"1/{_times(1 / ratio)} of that of {name}"

    below = [name for name, used in KNOWN.items() if used <= flops]
    return f"Its compute is {', and '.join(map(beside, below[-1:] + list(KNOWN)[len(below) :][:1]))}."


def pretrained_alternative(parameters: float, tokens: float, unique_tokens: float) -> str | None:
    """The largest open model that Chinchilla's law puts ahead of this run, if it is not too large for the budget."""
    ours = AdjustedLaw(CHINCHILLA, unique_tokens).loss(parameters, tokens)
    for index, (name, (size, seen)) in reversed(list(enumerate(PRETRAINED.items()))):
        affordable = size <= 1.25 * parameters or (not index and parameters * tokens / size >= _LEAST_TOKENS)
        if affordable and CHINCHILLA.loss(size, seen) < ours:
            return (
                f"Continuing a pretrained model is the better buy, unless your text is unlike the web's or the model "
                f"must be all your own. {name} has had {_times(size * seen / (parameters * tokens))} times this "
                f"compute, and by Chinchilla's law it starts at a lower loss ({CHINCHILLA.loss(size, seen):.2f}) "
                f"than this run would reach by that law ({ours:.2f}):\nstoker train DATA --out run --from {name}"
            )
    return None
