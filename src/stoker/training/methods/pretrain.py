"""Pretraining, and continued pretraining: predicting each token of running text."""

from stoker.data import Dataset, Sampler
from stoker.data.packing import AsPacked, WithEnds
from stoker.data.sampler import BatchSource, windows_in_a_pass
from stoker.errors import StokerError
from stoker.registry import register
from stoker.scoring.perplexity import Windows
from stoker.tokenizer import Tokenizer
from stoker.training.methods.base import TrainingData, TrainingMethod
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings


@register("method", "pretrain")
class Pretraining(TrainingMethod):
    priority = 1
    supports_sampled_softmax = True

    @classmethod
    def accepts(cls, data: Dataset) -> bool:
        return not data.train.has_replies

    @classmethod
    def read_data(cls, data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingData:
        train, begin_id = settings.train, data.tokenizer.begin_id
        rows: BatchSource = Sampler(data.train, settings.context, train.seed, data.mixture, train.wrap_text)
        if begin_id is not None and tokenizer.end_id is not None and tokenizer.end_id != begin_id:
            rows = WithEnds(rows, begin_id, tokenizer.end_id)
        separator = begin_id if train.mask_documents else None
        begin = begin_id if train.begin_sequences else None
        objective = CausalLMLoss(separator, begin, train.z_loss)
        validation = _validation_windows(data, settings.context)
        return TrainingData(rows, objective, validation, as_packed=AsPacked(rows, separator, begin))

    @classmethod
    def pass_tokens(cls, data: Dataset, settings: RunSettings) -> list[int]:
        sizes = [source.tokens for source in data.mixture] or [len(data.train)]
        if settings.train.wrap_text:
            return [windows_in_a_pass(tokens, settings.context) * settings.context for tokens in sizes]
        return sizes


def _validation_windows(data: Dataset, context: int) -> Windows | None:
    if not len(data.val):
        return None
    start = 0 if data.tokenizer.begin_id is None else 1  # each window gets a begin token of its own
    windows = Windows((ids[start:] for ids in data.val.documents()), data.val.text_bytes, data.tokenizer, context)
    if not windows.tokens:
        raise StokerError("The validation text is too short to score. Add text, or give more with --val.")
    return windows
