"""The sequence view for generation."""

import torch
from torch import Tensor

from stoker import kernels


class KeyValueCache:
    """One layer's keys and values for the tokens so far. It doubles its room as it fills."""

    def __init__(self) -> None:
        self._store: Tensor | None = None  # (2, batch, room, kv_heads, size)
        self.length = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        start, self.length = self.length, self.length + k.shape[1]
        if self._store is None or self._store.shape[2] < self.length:
            larger = k.new_empty(2, k.shape[0], 2 * self.length, *k.shape[2:])
            if self._store is not None:
                larger[:, :, :start] = self._store[:, :, :start]
            self._store = larger
        self._store[:, :, start : self.length] = torch.stack([k, v])
        keys, values = self._store[:, :, : self.length]
        return kernels.attend(q, keys, values, dropout)
