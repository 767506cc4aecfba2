"""The sequence view for generation."""

from torch import Tensor

from stoker import kernels


class KeyValueCache:
    """One layer's fused projections of the tokens so far. It doubles its room as it fills."""

    def __init__(self, window: int = 0) -> None:
        self._store: Tensor | None = None  # (batch, room, heads + 2 kv_heads, size)
        self._window, self.length = window, 0

    def attend(self, qkv: Tensor, kv_heads: int, dropout: float, keys: Tensor | None, salt: int) -> Tensor:
        batch, new = qkv.shape[:2]
        past, self.length = self.length, self.length + new
        if self._store is None or self._store.shape[1] < self.length:
            larger = qkv.new_empty(batch, 2 * self.length, *qkv.shape[2:])
            if self._store is not None:
                larger[:, :past] = self._store[:, :past]
            self._store = larger
        self._store[:, past : self.length] = qkv
        starts = None
        if 0 < self._window < self.length:
            starts = kernels.visible_from(qkv.new_zeros(batch, self.length).bool(), self._window)[:, past:]
        return kernels.attend(self._store[:, : self.length], kv_heads, offset=past, starts=starts)
