"""Fine-tuning on packed examples: the objective, and what the context costs them."""

from dataclasses import dataclass

from torch import Tensor

from stoker.data.packing import Examples
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.model import ForwardContext, Transformer
from stoker.training.objective import Batch


@dataclass(frozen=True)
class SFTLoss:
    """Each example of a row is computed as if it were alone (Krell et al. 2021)."""

    learned_positions: bool  # rotary ones are relative, so they need not start again
    z_loss: float = 0.0

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        (positions,) = batch.extras
        return batch.tokens, ForwardContext(
            positions=positions if self.learned_positions else None,
            opens_document=positions == 0,
            dropout_seeds=batch.dropout_seeds,
        )

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return model.loss(hidden, batch.targets, self.z_loss), (batch.targets >= 0).sum()


def require_replies(examples: Examples, side: str, context: int, most: int) -> None:
    """Says what the context has cost. `most` is the model's own."""
    remedy = f"Set train.context={min(most, examples.longest)}" if context < most else "Shorten them"
    if examples.left_out and examples.is_text.all():
        raise StokerError(
            f"In every {side} example, the prompt alone fills the context of {context:,} tokens. "
            f"{remedy}, or choose a model with a longer context."
        )
    if examples.cut or examples.left_out:
        log.warning(
            "The context of %s tokens is too short for %s: %s are cut off in a reply, and %s left out. %s.",
            *(f"{context:,}", plural(examples.cut + examples.left_out, f"{side} example")),
            *(f"{examples.cut:,}", f"{examples.left_out:,}", remedy),
        )
