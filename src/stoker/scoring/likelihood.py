"""The probability of continuations. A prefix that several share goes through the matmuls once, and padding never."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.kernels.attention import gate_heads
from stoker.model import ForwardContext, Transformer
from stoker.model.view import SequenceView
from stoker.tokenizer import Tokenizer

BATCH_TOKENS = {"cuda": 2**15, "mps": 2**13, "cpu": 2**11}
_LOGITS = 2**26  # the most that exist at once
_MAX_SHARING = 8  # the most continuations that count as sharing a context, since attention holds a copy for each


class Request(NamedTuple):
    """A continuation to score after a context. Neither is empty."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]
    rest: tuple["Request", ...] = ()  # the later pieces of a continuation that was cut; the caller scores those too

    def within(self, positions: int) -> "Request":
        """Cut the start off the context, if the model has too few positions. The last token needs none."""
        return Request(self.context[max(0, self.length - positions) :], self.continuation)

    def in_pieces(self, positions: int) -> "Request":
        """`within`, for a continuation of any length. A piece leaves half of the positions to its context."""
        whole = self.continuation
        step = len(whole) if len(whole) <= positions else max(1, positions // 2)
        first, *rest = (
            Request(self.context + whole[:at], whole[at : at + step]).within(positions)
            for at in range(0, len(whole), step)
        )
        return first._replace(rest=tuple(rest))

    @property
    def length(self) -> int:
        return len(self.context) + len(self.continuation) - 1


class Likelihood(NamedTuple):
    logprob: float
    greedy: bool  # whether each token was the likeliest


def encode_requests(tokenizer: Tokenizer, context: str, continuations: Sequence[str]) -> list[Request]:
    """Each whole text is encoded as training would see it, and all are cut at one token so that they compare.

    White space at the context's end belongs to the continuation, and so does a token that spans the two.
    """
    start = tokenizer.encode(context.rstrip())
    wholes = [tokenizer.encode(context + continuation) for continuation in continuations]
    cut = min(len(start), *(len(whole) - 1 for whole in wholes))
    while cut > 0 and any(whole[:cut] != start[:cut] for whole in wholes):
        cut -= 1
    shared = tuple([*tokenizer.prompt_prefix, *start[:cut]] or tokenizer.opening())
    return [Request(shared, tuple(whole[cut:])) for whole in wholes]


def batches(requests: Sequence[Request], batch_tokens: int) -> Iterator[list[int]]:
    """Indices of requests of about one length, the longest first. Those with one context stay together."""
    by_context: dict[tuple[int, ...], list[int]] = {}
    for index, request in enumerate(requests):
        by_context.setdefault(request.context, []).append(index)
    groups = [
        indices[start : start + _MAX_SHARING]
        for indices in by_context.values()
        for start in range(0, len(indices), _MAX_SHARING)
    ]
    lengths = [max(requests[index].length for index in group) for group in groups]
    batch, tokens, longest = list[int](), 0, 0
    for length, group in sorted(zip(lengths, groups, strict=True), reverse=True):
        group_tokens = len(requests[group[0]].context) + sum(len(requests[index].continuation) - 1 for index in group)
        attention_tokens = longest * (len(batch) + len(group)) // _MAX_SHARING  # it sees padded rows
        if batch and max(tokens + group_tokens, attention_tokens) > batch_tokens:
            yield batch
            batch, tokens, longest = [], 0, 0
        batch += group
        tokens += group_tokens
        longest = max(longest, length)
    if batch:
        yield batch


@dataclass(frozen=True)
class Rows:
    """Requests as the rows of a table."""

    ids: np.ndarray  # (requests, length), padded with -1
    scored: np.ndarray  # (targets,): where in the flattened table each target is predicted
    targets: np.ndarray  # (targets,)
    starts: np.ndarray  # (requests,): the first of each one's targets

    @classmethod
    def of(cls, requests: Sequence[Request], multiple: int = 1) -> "Rows":
        longest = max(request.length for request in requests)
        ids, scored = np.full((len(requests), longest + -longest % multiple), -1, np.int64), []
        for row, request in enumerate(requests):
            ids[row, : request.length] = request.context + request.continuation[:-1]
            scored.append(row * ids.shape[1] + np.arange(len(request.context) - 1, request.length))
        targets = np.concatenate([request.continuation for request in requests])
        return cls(ids, np.concatenate(scored), targets, np.cumsum([0, *map(len, scored[:-1])]))

    def results(self, target_scores: Tensor) -> list[Likelihood]:
        """Sum what `score_targets` gives for each target, by request."""
        sums = np.add.reduceat(target_scores.cpu().double().numpy(), self.starts)
        return [Likelihood(logprob, not misses) for logprob, misses in sums.tolist()]


@dataclass(frozen=True)
class _PrefixTreeView:
    """The view of one flat row that holds each distinct prefix's last token. Attention and scans see the table."""

    table: SequenceView
    nodes: Tensor  # (requests, length): each cell's place in the flat row
    cells: Tensor  # (nodes,): the first cell of each, in the flattened table
    has_cache: ClassVar[bool] = False

    def attend(self, qkv: Tensor, *arguments: Any, gates: Tensor | None = None, **options: Any) -> Tensor:
        return gate_heads(self._as_row(self.table.attend(qkv[0, self.nodes], *arguments, **options)), gates)

    def scan(self, name: str, op: Callable[..., Any], *operands: Any) -> Any:
        """An operand of three dimensions or more has a row for each token, and the others are parameters."""
        spread = (x[0, self.nodes] if isinstance(x, Tensor) and x.dim() > 2 else x for x in operands)
        result = self.table.scan(name, op, *spread)
        return tuple(map(self._as_row, result)) if isinstance(result, tuple) else self._as_row(result)

    def _as_row(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None, self.cells]


def score_targets(logits: Tensor, targets: Tensor) -> Tensor:
    """(targets, 2): the log-probability, and 1 where another token is likelier."""
    logprobs = logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)
    return torch.stack([logprobs, (logits.argmax(1) != targets).float()], 1)


def targets_at_once(vocab_size: int) -> int:
    return max(1, _LOGITS // vocab_size)


@torch.no_grad()
def score_batch(network: Transformer, requests: Sequence[Request]) -> list[Likelihood]:
    """Run each distinct prefix of the requests once. `network` must be in evaluation mode."""
    # Sorted, a request shares its longest common prefix with the row above it.
    order = sorted(range(len(requests)), key=lambda index: requests[index].context + requests[index].continuation)
    rows = Rows.of([requests[index] for index in order])
    is_new = rows.ids >= 0
    is_new[1:] &= np.logical_or.accumulate(rows.ids[1:] != rows.ids[:-1], axis=1)
    # A cell that is not new repeats the one above. Padding gets any node, since nothing attends to it.
    nodes = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, 0), axis=0)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(network.device)

    tokens, positions = on_device(rows.ids[is_new]), on_device(is_new.nonzero()[1]).contiguous()
    table, cells = on_device(nodes), on_device(np.flatnonzero(is_new))
    scored, targets = on_device(nodes.ravel()[rows.scored]), on_device(rows.targets)
    views: list[Any] = [_PrefixTreeView(view, table, cells) for view in network.full_views(table)]
    hidden = network(tokens[None], ForwardContext(positions[None], views=views))
    step = targets_at_once(network.spec.vocab_size)
    parts = zip(hidden[0, scored].split(step), targets.split(step), strict=True)
    found = rows.results(
        torch.cat([score_targets(network.logits(states, torch.float32), ids) for states, ids in parts])
    )
    return [found[index] for index in np.argsort(order)]
