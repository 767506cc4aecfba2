"""The modules that adapters add to a frozen model. A prefix is a parameter of the attention that it goes with."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import kernels
from stoker.model.adapters.settings import AdapterSettings
from stoker.model.linear import Linear, fused_feed_forward
from stoker.model.sublayer import declaration, parameter

_ALIGNMENT = 64  # columns, as the matmuls want them
_PREFIX_RATE = 40.0  # a prefix's usual learning rate, as a multiple of a LoRA's


class LoRALinear(Linear):
    """A frozen layer, packed or not, with a low-rank update for each of its segments that the adapter targets.

    `lora_b` starts at zero, so that a new one changes nothing.
    """

    def __init__(self, linear: Linear, adapter: AdapterSettings) -> None:
        self._take_over(linear)
        info = declaration(linear.weight).info
        self.spans, self.scale = adapter.spans(info), adapter.scale
        rows = tuple(stop - start for start, stop in self.spans)
        ranks, inputs = (adapter.rank,) * len(rows), self.in_features
        split_a, split_b = ("every", "rows") if info.split == "rows" else ("columns", "every")
        self.lora_a = parameter("matrix", ranks, inputs, std=(3 * inputs) ** -0.5, split=split_a, adapter=True)
        self.lora_b = parameter("matrix", rows, adapter.rank, split=split_b, adapter=True)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.frozen_linear(x, self.as_frozen(), self.bias)

    def as_frozen(self) -> kernels.Frozen:
        return kernels.Frozen(self.weight, self.lora_a, self.lora_b, self.spans, self.scale, self.layout)

    @property
    def is_dense(self) -> bool:
        return False


class Bottleneck(nn.Module):
    """An adapter on a sublayer's output (Houlsby et al. 2019). `widen` starts at zero, so a new one changes nothing."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.narrow = Linear(width, rank, bias=True, std=(3 * width) ** -0.5, split="every", adapter=True)
        self.widen = Linear(rank, width, bias=True, split="every", adapter=True)

    def forward(self, x: Tensor) -> Tensor:
        return x + fused_feed_forward(x, self.narrow, self.widen, "gelu")


def padded_count(tokens: int) -> int:
    """The columns that so many tokens add to the head."""
    return tokens + -tokens % _ALIGNMENT


class TokenRows(nn.Module):
    """Updates to a few rows of a frozen embedding or head, by which an adapter learns tokens that its base never did.

    Row `i` of `weight` is added to the row of token `tokens[i]`. No gradient of the whole table is ever made.

    Its products are PyTorch's own. `kernels.linear` may finish a weight's gradient on another stream, and here the
    backward pass goes on to read that gradient.
    """

    ids: Tensor  # the tokens' rows in this rank's part of the table, and then -1 up to the alignment

    def __init__(self, adapter: AdapterSettings, width: int) -> None:
        super().__init__()
        self.tokens, self.first_token = adapter.tokens or (), 0
        slower = _PREFIX_RATE if adapter.kind == "prefix" else 1.0  # that rate would throw a row of the head about
        self.weight = parameter("bias", len(self.tokens), width, mup_width_mult=slower, adapter=True)
        self.place_buffers(self.weight.device)

    def place_buffers(self, device: torch.device) -> None:
        """The ids go to the device ahead of time, since a CUDA graph cannot hold a copy from the host."""
        ids = [token - self.first_token for token in self.tokens]
        ids += [-1] * (padded_count(len(ids)) - len(ids))
        self.register_buffer("ids", torch.tensor(ids, device=device), persistent=False)

    def _padded(self) -> Tensor:
        return F.pad(self.weight, (0, 0, 0, len(self.ids) - len(self.tokens)))

    def _one_hot(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.ids).to(self.weight.dtype)

    def embed(self, tokens: Tensor) -> Tensor:
        """What to add to the tokens' embeddings."""
        return self._one_hot(tokens) @ self._padded()

    def widened(self, hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden states and a frozen head whose product is the logits of the updated head.

        The updates' logits become further columns of the hidden states, and one-hot columns of the head send each to
        its token. So every fused loss works unchanged, and the updates get their gradient through the hidden states.
        """
        more_hidden, more_head = self.factors(hidden, len(head))
        return torch.cat([hidden, more_hidden], -1), torch.cat([head, more_head], -1)

    def factors(self, hidden: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Those further columns alone: (..., ids) and (vocabulary, ids)."""
        logits = F.linear(hidden, self._padded().to(hidden.dtype))
        return logits, self._one_hot(torch.arange(vocabulary, device=hidden.device))
