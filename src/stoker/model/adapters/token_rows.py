"""Updates to a few rows of a frozen embedding and head, by which an adapter learns tokens that its base never did."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ALIGNMENT = 64  # columns, as the matmuls want them


def padded_count(tokens: int) -> int:
    """The columns that so many tokens add to the head."""
    return tokens + -tokens % _ALIGNMENT


class TokenRows(nn.Module):
    """Row `i` of `weight` is added to the row of token `tokens[i]`. No gradient of the whole table is ever made.

    Its products are PyTorch's own. `kernels.linear` may finish a weight's gradient on another stream, and here the
    backward pass goes on to read that gradient.
    """

    ids: Tensor  # the tokens' rows in this rank's part of the table, and then -1 up to the alignment

    def __init__(self, tokens: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.tokens, self.first_token = tokens, 0
        self.weight = nn.Parameter(torch.empty(len(tokens), width))
        self.place_ids()

    def place_ids(self) -> None:
        """Beside the weight, ahead of time, since a CUDA graph cannot hold a copy from the host."""
        ids = [token - self.first_token for token in self.tokens]
        ids += [-1] * (padded_count(len(ids)) - len(ids))
        self.register_buffer("ids", torch.tensor(ids, device=self.weight.device), persistent=False)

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
