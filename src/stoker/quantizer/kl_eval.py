"""How far one model's predictions are from another's, on the same text."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.kernels.packed import SLAB
from stoker.messages import with_progress
from stoker.quantizer.layerwise import Activations, Placement, product
from stoker.scoring import Windows
from stoker.scoring.uncertainty import ratio_error

_LOGITS = {"cuda": 2**25, "mps": 2**24, "cpu": 2**23}  # of each model at once


@dataclass(frozen=True)
class Fidelity:
    tokens: int
    loss_before: float  # nats for each token
    loss_after: float
    loss_change_stderr: float | None  # from the difference in each window. One window has none
    perplexity_before: float
    perplexity_after: float
    kl_divergence: float  # of the second model's next token from the first's, in nats for each token
    top_token_agreement: float  # the share of positions at which both find the same token likeliest


class Predictions:
    """A model's last hidden states on a text, in host memory. Its logits would be far too many to hold."""

    @torch.inference_mode()
    def __init__(self, model: Bundle, text: Windows, placement: Placement, what: str) -> None:
        self._model, self._placement = model, placement
        self._activations = Activations(text, placement.device)
        for layer in with_progress(range(model.spec.layers), f"Running {what}"):
            self._activations.advance(placement.stage(model.spec, model.weights, layer))

    @property
    def finite(self) -> bool:
        return all(batch.residual is not None and batch.residual.isfinite().all() for batch in self._activations)

    def _head(self) -> Tensor:
        head = self._placement.put(
            self._model.weights["embedding.weight" if self._model.spec.tied_head else "head.weight"]
        )
        return head.float() if head.is_cpu else head

    def _logprobs(self, hidden: Tensor, head: Tensor) -> Tensor:
        """In fp32: rounding logits to bf16 would add as much divergence as 8-bit weights do."""
        hidden, cap = hidden.to(head.device).float(), self._model.spec.logit_cap
        logits = torch.cat([product(hidden, rows.float()) for rows in head.split(SLAB // head.shape[1])], 1)
        return (cap * torch.tanh(logits / cap) if cap else logits).log_softmax(1)

    @torch.inference_mode()
    def against(self, first: "Predictions") -> Fidelity:
        heads = first._head(), self._head()
        step = max(1, _LOGITS[self._placement.device.type] // self._model.spec.vocab_size)
        windows = []  # of each: its tokens, the two losses, the divergence and the agreements, summed
        for theirs, ours in with_progress(list(zip(first._activations, self._activations, strict=True)), "Comparing"):
            assert theirs.residual is not None and ours.residual is not None
            unpadded, measures = ours.targets >= 0, []
            parts = (each[unpadded].split(step) for each in (theirs.residual, ours.residual, ours.targets))
            for before, after, targets in zip(*parts, strict=True):
                p, q = first._logprobs(before, heads[0]), self._logprobs(after, heads[1])
                losses = [-each.gather(1, targets.to(p.device)[:, None])[:, 0] for each in (p, q)]
                agree = p.argmax(1) == q.argmax(1)
                divergence = torch.sub(p, q, out=q).mul_(p.exp_()).sum(1)
                measures.append(torch.stack([torch.ones_like(divergence), *losses, divergence, agree.float()], 1))
            windows += [each.sum(0) for each in torch.cat(measures).cpu().double().split(unpadded.sum(1).tolist())]
        return _summary(torch.stack(windows).numpy())


def _summary(windows: np.ndarray) -> Fidelity:
    tokens, nats_before, nats_after = windows.T[:3]
    before, after, divergence, agreement = (windows.sum(0)[1:] / tokens.sum()).tolist()
    first, second = (math.exp(min(loss, 700)) for loss in (before, after))
    error = ratio_error(nats_after - nats_before, tokens)
    return Fidelity(int(tokens.sum()), before, after, error, first, second, max(divergence, 0.0), agreement)
