"""What the scans share: where their sequences begin, the state between calls, and the loop of their references.

Each scan takes tensors of (batch, length, ...) and one of two keywords. `opens_document`, (batch, length) bool, is true
where the state starts again from zero. With `carried`, the one row holds the new tokens of many sequences, each of
which goes on from its slot's state and leaves its new state there. That form has no gradient.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stoker.kernels.backend import upcast
from stoker.kernels.paged import Pages

Advanced = tuple[Tensor, Tensor]  # the outputs of a few tokens, and the state after them
Advance = Callable[..., Advanced]  # from the state before them, their `opens_document` and their inputs


class Stretches:
    """A step's rows, cut where the sequence changes. Make one for each step, and share it between the layers.

    A slot's rows must be consecutive. The cuts are found on the device, so a graph that holds this serves any batch.
    """

    def __init__(self, pages: Pages) -> None:
        self.slots, self.opens, self.has_runs = pages.slots, pages.positions == 0, bool(pages.runs)
        cuts, most = self.slots != self.slots.roll(1), len(self.slots)
        if self.has_runs:
            most = min(most, len(pages.table))
        else:
            cuts |= self.opens  # or the rows that pad a decoding step would be walked one after another
        cuts[:1].zero_()
        # Stretch i is the rows from bounds[i] to before bounds[i + 1]. The last ones may be empty.
        self.bounds = torch.searchsorted(cuts.cumsum(0), torch.arange(most + 1, device=cuts.device), out_int32=True)

    @cached_property
    def groups(self) -> list[tuple[slice, int]]:
        """For the references: the rows of neighbouring stretches of one length, and that length."""
        bounds, groups, first = self.bounds.tolist(), [], 0
        if bounds[-1] != len(self.slots):
            raise ValueError("the rows of each slot must be consecutive")
        for length, alike in groupby(end - begin for begin, end in pairwise(bounds) if end > begin):
            groups.append((slice(first, first := first + length * len(list(alike))), length))
        return groups


class Carried(NamedTuple):
    """One layer's state for one op, (slots, ...) in fp32. At position 0 a slot's contents are ignored."""

    state: Tensor
    stretches: Stretches


def check_shapes(**operands: tuple[Tensor | None, Sequence[int]]) -> None:
    for name, (tensor, shape) in operands.items():
        if tensor is not None and tensor.shape != tuple(shape):
            raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_rows(
    x: Tensor, dimensions: int, state_shape: Sequence[int], opens_document: Tensor | None, carried: Carried | None
) -> None:
    if x.dim() != dimensions or not x.numel():
        raise ValueError(f"the input must have {dimensions} dimensions, none of them empty, not {tuple(x.shape)}")
    if opens_document is not None and (opens_document.shape != x.shape[:2] or opens_document.dtype != torch.bool):
        raise ValueError(f"opens_document must be bool of the shape {tuple(x.shape[:2])}")
    if carried is None:
        return
    state, rows, dtype = carried.state, len(carried.stretches.slots), torch.promote_types(x.dtype, torch.float32)
    if opens_document is not None:
        raise ValueError("give opens_document or carried, not both")
    if x.shape[:2] != (1, rows):
        raise ValueError(f"carried describes one row of {rows} tokens, and the input has {tuple(x.shape[:2])}")
    if state.shape[1:] != tuple(state_shape) or state.dtype != dtype or not state[0].is_contiguous():
        raise ValueError(f"each slot's state must be contiguous {dtype} of the shape {tuple(state_shape)}")


def scan_reference(
    advance: Advance,
    inputs: Sequence[Tensor],
    state_shape: Sequence[int],
    opens_document: Tensor | None,
    carried: Carried | None,
    chunk: int,
    recompute: bool = False,
) -> Tensor:
    """`advance` over `chunk` tokens at a time, in at least fp32. With `recompute`, only chunks' states are kept."""

    def walk(state: Tensor, *sequences: Tensor) -> Advanced:
        outputs = []
        for parts in zip(*(sequence.split(chunk, 1) for sequence in sequences), strict=True):
            if recompute and torch.is_grad_enabled():
                out, state = checkpoint(advance, state, *parts, use_reentrant=False, preserve_rng_state=False)
            else:
                out, state = advance(state, *parts)
            outputs.append(out)
        return torch.cat(outputs, 1), state

    inputs = [upcast(tensor) for tensor in inputs]
    if carried is None:
        opens = inputs[0].new_zeros(inputs[0].shape[:2], dtype=torch.bool)
        opens[:, 0] = True
        state = inputs[0].new_zeros(len(opens), *state_shape)
        return walk(state, opens if opens_document is None else opens | opens_document, *inputs)[0]
    outputs, stretches = [], carried.stretches
    with torch.no_grad():
        for rows, length in stretches.groups:
            opens, slots = stretches.opens[rows].view(-1, length), stretches.slots[rows][::length].long()
            state = carried.state[slots].masked_fill_(opens[:, 0].view(-1, *[1] * len(state_shape)), 0)
            out, carried.state[slots] = walk(state, opens, *(x[0, rows].unflatten(0, opens.shape) for x in inputs))
            outputs.append(out.flatten(0, 1))
    return torch.cat(outputs)[None]


def reach(opens: Tensor) -> tuple[Tensor, Tensor]:
    """In a chunk: whether token i sees token j, (batch, i, j), and whether it sees the state before the chunk."""
    document = opens.cumsum(1)
    return (document[:, :, None] == document[:, None]).tril(), document == 0


def recur(state: Tensor, factors: Tensor, terms: Tensor) -> Tensor:
    """Every `state = factor * state + term` along dimension 1."""
    steps = zip(factors.unbind(1), terms.unbind(1), strict=True)
    return torch.stack([state := torch.addcmul(term, factor, state) for factor, term in steps], 1)
