"""What a forward pass needs to know beside the tokens, and what it hands to each layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from stoker.model.view import PagedView, SequenceView, by_document, recurrence

RopeCache = tuple[Tensor, Tensor]  # cos and sin: ([batch,] length, rope_size / 2), in fp32


class RouterStats(NamedTuple):
    """What a training step shares with the layers that have losses of their own, which are the experts'."""

    weights: Tensor  # (batch, length), in fp32: each token's in the loss that is differentiated; 0 without a label
    loads: Tensor  # (layers, experts): the backward pass adds the labelled tokens that chose each


@dataclass(frozen=True)
class ForwardContext:
    """By default each row is one whole document from position 0, and nothing is dropped out."""

    positions: Tensor | None = None  # (length,) or (batch, length)
    opens_document: Tensor | None = None  # (batch, length) bool; without `views`, mixers stop at each true
    views: Sequence[SequenceView] | None = None  # one for each layer, such as the engine's caches
    dropout_seeds: Tensor | None = None  # (batch,) int32, which fix each row's masks
    earlier_tokens: Tensor | None = None  # for n-grams, if the `views` have a cache: see `NgramEmbedding`
    router_stats: RouterStats | None = None  # with them, experts keep to their capacity and add their losses' gradients
    max_window: int = 0  # without `views`, no layer attends to more positions than this; 0: no limit


@dataclass(frozen=True)
class LayerContext:
    """One layer's part of that. Its `view`, `recur` and `over_sequence` are the only ways to other positions."""

    view: SequenceView
    positions: Tensor | None = None  # (length,) or (batch, length)
    rope: RopeCache | None = None  # for `kernels.rotate`, if the mixer has a `rope_size`
    dropout_seeds: Tensor | None = None  # (batch, length): one for each token
    router_stats: RouterStats | None = None
    state_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    tokens: Tensor | None = None  # (batch, length)
    embedding: Tensor | None = None  # the first block's input, if the model has `embedding_skips`

    def recur(
        self,
        name: str,
        step: Callable[..., tuple[Tensor, Tensor]],
        *inputs: Tensor,
        parallel: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """Run `output, state = step(state, *inputs)` along each sequence, and return the outputs.

        The inputs are (batch, length, ...), and `step` gets one position of each. The state is (batch, *shape) for the
        shape that `state_shapes[name]` declares, and is zero at the start of a document. Training is faster with a
        `parallel` form: a function from the inputs of whole documents to the same outputs.
        """
        if name not in self.state_shapes:
            raise ValueError(f"it recurs on the state '{name}', which its state_shapes do not declare")
        if not inputs or any(x.dim() < 3 for x in inputs):
            raise ValueError("recur takes one or more inputs of (batch, length, ...), with at least three dimensions")
        if parallel is not None and not self.view.has_cache:
            return self.view.scan(name, partial(by_document, parallel), *inputs)
        return self.view.scan(name, partial(recurrence, step, self.state_shapes[name]), *inputs)

    def over_sequence(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Run a causal `function` from (batch, length, *cache_shape) to (batch, length, ...) on whole documents.

        In generation the inputs are cached, and it runs over all of them for each new token.
        """
        if isinstance(self.view, PagedView):
            return self.view.over_history(function, inputs)
        return self.view.scan("", partial(by_document, function), inputs)
