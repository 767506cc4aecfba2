"""Supervised fine-tuning: chats and pairs are packed into sequences, and only their replies are learnt."""

from dataclasses import dataclass

from torch import Tensor

from stoker.data import Dataset
from stoker.data.packing import Examples, PackedRows
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.model import ForwardContext, Transformer
from stoker.registry import register
from stoker.scoring.perplexity import ReplyWindows
from stoker.tokenizer import Tokenizer
from stoker.training.methods.base import TrainingData, TrainingMethod
from stoker.training.objective import Batch, Objective
from stoker.training.settings import RunSettings


@dataclass(frozen=True)
class SFTLoss(Objective):
    """Each example of a row is computed as if it were alone (Krell et al. 2021).

    A batch's one extra is each token's position within its example.
    """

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


@register("method", "sft")
class SupervisedFineTuning(TrainingMethod):
    priority = 1

    @classmethod
    def accepts(cls, data: Dataset) -> bool:
        return data.train.has_replies

    @classmethod
    def read_data(cls, data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingData:
        context, spec = settings.context, settings.model
        examples = Examples(data.train, context, tokenizer.begin_id if settings.train.begin_sequences else None)
        held_out = Examples(data.val, context, tokenizer.begin_id)
        require_replies(examples, "training", context, spec.context)
        require_replies(held_out, "validation", context, spec.context)
        rows = PackedRows(examples, context, settings.train.seed, data.mixture)
        _log_packing(examples, rows)
        objective = SFTLoss(spec.positions == "learned", settings.train.z_loss)
        if not len(held_out):
            return TrainingData(rows, objective, None, examples.shortest_prompt())
        return TrainingData(rows, objective, ReplyWindows(held_out, tokenizer), held_out.shortest_prompt())

    @classmethod
    def pass_tokens(cls, data: Dataset, settings: RunSettings) -> list[int]:
        context = settings.context
        examples = Examples(data.train, context)
        if not len(examples):
            require_replies(examples, "training", context, settings.model.context)
        return [sequences * context for sequences in PackedRows(examples, context, 0, data.mixture).sequences]


def _log_packing(examples: Examples, rows: PackedRows) -> None:
    contents = plural(int((~examples.is_text).sum()), "example")
    if documents := len(set(examples.documents[examples.is_text].tolist())):
        contents += f" and {plural(documents, 'document')}"
    log.info("Packed: %s in %s, %.0f%% full", contents, plural(sum(rows.sequences), "sequence"), 100 * rows.fill)


def require_replies(examples: Examples, split: str, context: int, model_context: int) -> None:
    """Warn of the examples that the context cuts, and refuse one that leaves no reply at all."""
    remedy = f"Set train.context={min(model_context, examples.longest)}" if context < model_context else "Shorten them"
    if examples.left_out and examples.is_text.all():
        raise StokerError(
            f"In every {split} example, the prompt alone fills the context of {context:,} tokens. "
            f"{remedy}, or choose a model with a longer context."
        )
    if examples.cut or examples.left_out:
        too_long = plural(examples.cut + examples.left_out, f"{split} example")
        log.warning(
            f"The context of {context:,} tokens is too short for {too_long}: {examples.cut:,} are cut off in a reply, "
            f"and {examples.left_out:,} left out. {remedy}."
        )
