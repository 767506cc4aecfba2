"""What a forward pass needs to know beside the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stoker.model.view import RouterStats, SequenceView


@dataclass(frozen=True)
class ForwardContext:
    """By default each row is one whole document from position 0, and nothing is dropped out."""

    positions: Tensor | None = None  # (length,) or (batch, length)
    opens_document: Tensor | None = None  # (batch, length) bool; without `views`, mixers stop at each true
    views: Sequence[SequenceView] | None = None  # one for each layer, such as the engine's caches
    dropout_seeds: Tensor | None = None  # (batch,) int32, which fix each row's masks
    router_stats: RouterStats | None = None  # with them, experts keep to their capacity and add their losses' gradients
