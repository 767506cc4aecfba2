"""Penalties, biases, top-k and top-p, for rows of logits that each have their own settings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.engine.sampling import Sampling
from stoker.pinning import upload


def _columns(rows: Sequence[Sequence[float]], like: Tensor) -> tuple[Tensor, ...]:
    return upload(torch.tensor(rows, dtype=torch.float32), like.device).split(1, dim=1)


def penalise(logits: Tensor, samplings: Sequence[Sampling], seen: Tensor, written: Tensor, tokens: Tensor) -> Tensor:
    """tokens: (rows, length), each row's sequence. `seen` marks those before the draw, and `written` the completion."""
    settings = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
    repetition, presence, frequency = _columns(settings, logits)
    anywhere, times = (torch.zeros_like(logits).scatter_add_(1, tokens, mask.float()) for mask in (seen, written))
    logits = torch.where(anywhere > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - presence * (times > 0) - frequency * times


def bias(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    places = [(row, token) for row, sampling in enumerate(samplings) for token in sampling.logit_bias]
    values = [value for sampling in samplings for value in sampling.logit_bias.values()]
    at, by = (upload(torch.tensor(each), logits.device) for each in (places, values))
    return logits.index_put((at[:, 0], at[:, 1]), by, accumulate=True)


def truncate(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Rule out all but the top k tokens, and of those all but the top p (Holtzman et al. 2020). Ties stay together."""
    vocab = logits.shape[1]
    # A top-p of 2 keeps every token, however the sum of their probabilities rounds.
    settings = [(s.temperature or 1, min(s.top_k or vocab, vocab), s.top_p if s.top_p < 1 else 2) for s in samplings]
    temperature, top_k, top_p = _columns(settings, logits)
    most = max(k for _, k, _ in settings)
    ranked = logits.topk(most).values if most < vocab else logits.sort(descending=True).values
    in_top_k = torch.arange(most, device=logits.device) < top_k
    scaled = (ranked - ranked[:, :1]) / temperature.clamp(min=1e-30)
    probabilities = scaled.masked_fill(~in_top_k, -torch.inf).softmax(1)
    kept = (in_top_k & (probabilities.cumsum(1) - probabilities < top_p)).sum(1, keepdim=True)
    return logits.masked_fill(logits < ranked.gather(1, (kept - 1).clamp(min=0)), -torch.inf)
