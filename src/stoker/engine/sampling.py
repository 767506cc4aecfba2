"""From logits to a token."""

import torch
from pydantic import Field
from torch import Tensor

from stoker.config import Section


class Sampling(Section):
    max_tokens: int = Field(ge=0)
    temperature: float = Field(ge=0)  # 0: always the likeliest token
    top_k: int | None = Field(ge=0)  # None or 0: no limit
    top_p: float = Field(gt=0, le=1)
    seed: int | None = Field(ge=0, lt=2**63)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """The probabilities to draw from: temperature, then top-k, then top-p (Holtzman et al. 2020)."""
    logits = logits.double()
    if sampling.temperature == 0:
        return torch.zeros_like(logits).index_fill(0, logits.argmax(), 1)
    scaled = (logits - logits.max()) / sampling.temperature
    if sampling.top_k and sampling.top_k < len(logits):
        values, kept = scaled.topk(sampling.top_k)
        scaled = torch.full_like(scaled, -torch.inf).scatter(0, kept, values)
    probabilities = scaled.softmax(0)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True, stable=True)
        probabilities[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = 0
    return probabilities / probabilities.sum()
