"""How a mixer sees the rest of the sequence: all of it at once in training, or through a cache in generation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from stoker import kernels
from stoker.kernels.attention import gate_heads
from stoker.kernels.packed import round_rows
from stoker.kernels.paged import store

Result = TypeVar("Result", Tensor, tuple[Tensor, Tensor])


class SequenceView(Protocol):
    """One layer's access to other positions. The view owns any state; the mixer owns only weights."""

    has_cache: ClassVar[bool]  # whether it holds earlier calls' tokens, as a `PagedView` does

    def attend(
        self,
        qkv: Tensor,
        kv_heads: int,
        dropout: float = 0.0,
        dropout_seeds: Tensor | None = None,
        salt: int = 0,
        prefix: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of new tokens over themselves and whatever came before them.

        The arguments and the result are those of `kernels.attend`, or with a `prefix` of `kernels.attend_after`.
        """
        ...

    def scan(self, name: str, op: Callable[..., Result], *operands: Any) -> Result:
        """One of the kernels' scans or their convolution, whose state goes by `name` in this layer."""
        ...


@dataclass(frozen=True)
class FullSequenceView:
    """The view for training and scoring: each row is complete, and nothing is remembered."""

    starts: Tensor | None  # the first position that each token sees; None: the first of its row
    cache_bits: int = 16  # with 8, keys and values are rounded as the engine's cache would round them
    opens_document: Tensor | None = None
    has_cache: ClassVar[bool] = False

    @classmethod
    def of(cls, tokens: Tensor, window: int, opens_document: Tensor | None, cache_bits: int = 16) -> Self:
        opens = opens_document
        if opens is None and 0 < window < tokens.shape[1]:
            opens = torch.zeros_like(tokens, dtype=torch.bool)
        starts = None if opens is None else kernels.visible_from(opens, window)
        return cls(starts, cache_bits, opens_document)

    def attend(
        self,
        qkv: Tensor,
        kv_heads: int,
        dropout: float = 0.0,
        dropout_seeds: Tensor | None = None,
        salt: int = 0,
        prefix: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        if self.cache_bits == 8:
            qkv = torch.cat([qkv[:, :, : -2 * kv_heads], _rounded(qkv[:, :, -2 * kv_heads :])], 2)
            prefix = None if prefix is None else _rounded(prefix)
        options: dict[str, Any] = {"starts": self.starts, "dropout": dropout, "keys": dropout_seeds, "salt": salt}
        if prefix is None:
            return kernels.attend(qkv, kv_heads, gates=gates, **options)
        return gate_heads(kernels.attend_after(prefix, qkv, kv_heads, **options), gates)

    def scan(self, name: str, op: Callable[..., Result], *operands: Any) -> Result:
        return op(*operands, opens_document=self.opens_document)


def _rounded(heads: Tensor) -> Tensor:
    levels, scales = round_rows(heads)
    return (levels * scales).to(heads.dtype)


@dataclass(frozen=True)
class PagedView:
    """The engine's view: one layer's memory, and where this step's tokens belong in it. They are one row."""

    cache: Tensor  # (positions, *cache_shape)
    pages: kernels.Pages
    scales: Tensor | None = None  # of a cache in 8 bits
    states: Mapping[str, kernels.Carried] = field(default_factory=dict)
    has_cache: ClassVar[bool] = True

    def attend(
        self,
        qkv: Tensor,
        kv_heads: int,
        dropout: float = 0.0,
        dropout_seeds: Tensor | None = None,
        salt: int = 0,
        prefix: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        self._require_cache(2 * kv_heads, qkv.shape[-1])
        if prefix is not None:  # in every step, because it may be in training
            store(self.cache, self.scales, slice(-len(prefix), None), prefix)
        return gate_heads(kernels.paged_attend(qkv[0], self.cache, self.pages, self.scales)[None], gates)

    def attend_shared(self, rows: Tensor, scale: float) -> Tensor:
        """Attention on rows of (1, tokens, heads + 1, size), whose last vector is every head's key and value."""
        return kernels.paged_attend(rows[0], self.cache, self.pages, self.scales, scale)[None]

    def scan(self, name: str, op: Callable[..., Result], *operands: Any) -> Result:
        if name not in self.states:
            raise ValueError(f"it scans with the state '{name}', which its state_shapes do not declare")
        return op(*operands, carried=self.states[name])

    def over_history(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Store the new tokens' inputs, run `function` on all that their sequences have stored, and pick their rows."""
        self._require_cache(*inputs.shape[2:])
        pages = replace(self.pages, window=0) if self.pages.window else self.pages
        store(self.cache, self.scales, pages.new_cells, inputs[0])
        outputs = []
        for rows, cells, _ in pages.groups:
            history = self.cache[cells]  # (sequences, length, *cache_shape); padding at the end is never seen
            if self.scales is not None:
                history = history * self.scales[cells][..., None]
            positions = pages.positions[rows].view(len(cells), -1).long()
            sequences = torch.arange(len(cells), device=positions.device)[:, None]
            outputs.append(function(history.to(inputs.dtype))[sequences, positions].flatten(0, 1))
        return torch.cat(outputs)[None]

    def _require_cache(self, *shape: int) -> None:
        if self.cache.shape[1:] != shape:
            raise ValueError(f"it keeps {shape} of each token, so it must declare that pair as its cache_shape")


def by_document(function: Callable[..., Tensor], *inputs: Tensor, opens_document: Tensor | None = None) -> Tensor:
    """A scan that runs a causal function of whole sequences on each packed document alone."""
    if opens_document is None:
        return function(*inputs)
    opens = opens_document.clone()
    opens[:, 0] = True
    starts = opens.flatten().nonzero()[:, 0].tolist()
    lengths = [stop - start for start, stop in pairwise([*starts, opens.numel()])]
    documents = zip(*(x.flatten(0, 1)[None].split(lengths, 1) for x in inputs), strict=True)
    return torch.cat([function(*document) for document in documents], 1)[0].unflatten(0, opens.shape)


def recurrence(
    step: Callable[..., tuple[Tensor, Tensor]],
    state_shape: tuple[int, ...],
    *inputs: Tensor,
    opens_document: Tensor | None = None,
    carried: kernels.Carried | None = None,
) -> Tensor:
    """A scan in plain PyTorch, of `output, state = step(state, *inputs)` for one token of each sequence at a time."""
    if carried is not None:
        return _resume_recurrence(step, [x[0] for x in inputs], carried)[None]
    dtype = torch.promote_types(inputs[0].dtype, torch.float32)
    state, outputs = inputs[0].new_zeros(len(inputs[0]), *state_shape, dtype=dtype), []
    for position, token in enumerate(zip(*(x.unbind(1) for x in inputs), strict=True)):
        opens = None if opens_document is None else opens_document[:, position]
        output, state = _take_step(step, state, opens, token)
        outputs.append(output)
    return torch.stack(outputs, 1)


def _resume_recurrence(
    step: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor], carried: kernels.Carried
) -> Tensor:
    stretches = carried.stretches

    def advance(rows: Tensor | slice) -> Tensor:
        """The rows are of different sequences, but for those that pad a batch, whose state nobody reads."""
        slots, token = stretches.slots[rows].long(), tuple(x[rows] for x in inputs)
        output, carried.state[slots] = _take_step(step, carried.state[slots], stretches.resets[rows], token)
        return output

    if not stretches.has_runs:  # decoding never waits for the device, so a CUDA graph can hold it
        return advance(slice(None))
    starts, stops = stretches.bounds[:-1].long(), stretches.bounds[1:]
    turns = [(starts + offset)[starts + offset < stops] for offset in range(int((stops - starts).max()))]
    return torch.cat([advance(rows) for rows in turns])[torch.cat(turns).argsort()]


def _take_step(
    step: Callable[..., tuple[Tensor, Tensor]], state: Tensor, opens: Tensor | None, token: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    if opens is not None:  # a slot's old state may be NaN, so it is replaced and not multiplied
        state = state.masked_fill(opens.view(-1, *(1 for _ in state.shape[1:])), 0)
    result = step(state, *token)
    if not (isinstance(result, tuple) and len(result) == 2 and result[1].shape == state.shape):
        raise ValueError(f"a step must return its output and a new state of (batch, *{tuple(state.shape[1:])})")
    return result[0].to(token[0].dtype), result[1].to(state.dtype)
