"""Fine-tuning on packed examples: the objective, and validation on the replies."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.data.packing import Examples
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.scoring import Windows
from stoker.tokenizer import Tokenizer
from stoker.training.objective import Batch


@dataclass(frozen=True)
class Packed:
    """Each example of a row is computed as if it were alone (Krell et al. 2021)."""

    learned_positions: bool  # rotary ones are relative, so they need not start again
    z_loss: float = 0.0

    def __call__(self, model: Callable[..., Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        (positions,) = batch.extras
        loss = model(
            batch.tokens,
            batch.targets,
            positions=positions if self.learned_positions else None,
            opens_document=positions == 0,
            dropout_keys=batch.dropout_keys,
            z_loss=self.z_loss,
        )
        return loss, (batch.targets >= 0).sum()


class ReplyWindows(Windows):
    """A window for each example, in which only the replies and their stop tokens are scored."""

    def __init__(self, examples: Examples, tokenizer: Tokenizer) -> None:
        super().__init__([], 0, tokenizer, 1)
        in_order = list(examples)
        longest_first = sorted(range(len(in_order)), key=lambda index: -len(in_order[index][0]))
        self._examples = [in_order[index] for index in longest_first]
        documents = examples.documents[longest_first].tolist()
        self._windows = [
            (int(ids[0]), targets, document) for (ids, targets), document in zip(self._examples, documents, strict=True)
        ]
        # The pieces of a document are decoded together, since a cut may fall inside a character.
        scored = defaultdict[int, list[int]](list)
        for document, (_, targets) in zip(examples.documents.tolist(), in_order, strict=True):
            scored[document] += targets[targets >= 0].tolist()
        replies = list(scored.values())
        texts = (tokenizer.decode([token for token in ids if token not in tokenizer.stop_ids]) for ids in replies)
        self.tokens, self.bytes = sum(map(len, replies)), max(1, sum(len(text.encode()) for text in texts))

    def tensors(self, batch: range, device: torch.device) -> tuple[Tensor, Tensor]:
        tokens, targets = super().tensors(batch, torch.device("cpu"))
        for row, (ids, _) in zip(tokens, self._examples[batch.start : batch.stop], strict=False):
            row[: len(ids)] = torch.from_numpy(ids)
        return tokens.to(device), targets.to(device)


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
