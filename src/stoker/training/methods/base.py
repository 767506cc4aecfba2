"""What a run learns from, and how: the part of a job that differs between the kinds of training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset, Sampler
from stoker.data.packing import AsPacked, Blend, Examples, PackedRows, WithEnds
from stoker.data.sampler import BatchSource
from stoker.errors import StokerError
from stoker.messages import count, log, plural
from stoker.scoring import Windows
from stoker.scoring.replies import ReplyWindows
from stoker.tokenizer import Tokenizer
from stoker.training.base import open_start, saved_tokenizer, starting_weights
from stoker.training.callback import Notes
from stoker.training.callbacks import forgetting
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.guard.spike_detector import SpikeDetector
from stoker.training.methods.distill.objective import with_teacher
from stoker.training.methods.sft import SFTLoss, require_replies
from stoker.training.objective import CausalLMLoss, Objective
from stoker.training.replay import replayed
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, Trainer

# Called on every rank with the trainer, the run's steps and the event logger, once the weights have been restored.
CallbackFactory = Callable[[Trainer, int, EventLogger], Callback]


@dataclass(frozen=True)
class TrainingMethod:
    tokenizer: Tokenizer  # it is saved with the model
    rows: BatchSource
    objective: Objective
    validation: Windows | None  # None: nothing is held out
    prompt: Sequence[int] = ()  # for the samples that the model writes
    start: Mapping[str, Tensor] | None = None  # the first weights; None: random
    callbacks: tuple[CallbackFactory, ...] = ()  # they come after validation and before the checkpoints
    attach: Callable[[Trainer], None] | None = None  # called while the trainer has its first weights
    notes: Notes | None = None
    blamed: BatchSource | None = None  # what the guard shows of a batch, if not its rows
    detector: type[SpikeDetector] = SpikeDetector
    also_scored: int = 0  # the tokens that its callbacks score at each validation
    sampling: Mapping[str, Any] | None = None  # the base's defaults, which are saved with the model


def method_for(settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device) -> TrainingMethod:
    base, replay = open_start(settings), replayed(settings, run)
    tokenizer = saved_tokenizer(base.tokenizer, data, replay) if base else data.tokenizer
    if settings.train.begin_sequences and not (base or data.train.has_replies):
        tokenizer = tokenizer.with_prompt_prefix()  # the model will never see a text without it
    method = _method_on(data, settings, tokenizer)
    if method.validation and method.validation.tokens < 200:
        few = method.validation.tokens
        log.warning("There are only %d tokens to validate on, so the best checkpoint is a rough choice.", few)
    scored = {forgetting.DOMAIN: (data, method.validation)} if method.validation else {}
    if replay:
        if not replay.train.has_replies and len(replay.train) <= settings.context:
            raise StokerError(f"--replay has only {len(replay.train):,} tokens, too few for one sequence. Add text.")
        general, share = _method_on(replay, settings, tokenizer), settings.base.replay_share
        log.info("Replay: %g%% of the sequences, from %s tokens", 100 * share, count(len(replay.train)))
        method = _blended(method, general, share, settings)
        if general.validation:
            scored[forgetting.REPLAY] = (replay, general.validation)
    if base:
        method = on_base(method, base, scored, settings)
    return replace(method, objective=with_teacher(method.objective, settings, tokenizer.vocab_size, device))


def _method_on(data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingMethod:
    return (_on_examples if data.train.has_replies else _on_text)(data, settings, tokenizer)


def _on_text(data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingMethod:
    train, context, begin_id = settings.train, settings.context, data.tokenizer.begin_id
    rows: BatchSource = Sampler(data.train, context, train.seed, data.mixture, train.wrap_text)
    if begin_id is not None and tokenizer.end_id not in (None, begin_id):
        rows = WithEnds(rows, begin_id, tokenizer.end_id or 0)
    documents = (ids[int(begin_id is not None) :] for ids in data.val.documents())
    windows = Windows(documents, data.val.text_bytes, data.tokenizer, context) if len(data.val) else None
    if windows and not windows.tokens:
        raise StokerError("The validation text is too short to score. Add text, or give more with --val.")
    separator, begin = (begin_id if used else None for used in (train.mask_documents, train.begin_sequences))
    return TrainingMethod(tokenizer, rows, CausalLMLoss(separator, begin, train.z_loss), windows)


def _on_examples(data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingMethod:
    context, spec = settings.context, settings.model
    examples = Examples(data.train, context, tokenizer.begin_id if settings.train.begin_sequences else None)
    held_out = Examples(data.val, context, tokenizer.begin_id)
    for side, each in (("training", examples), ("validation", held_out)):
        require_replies(each, side, context, spec.context)
    rows = PackedRows(examples, context, settings.train.seed, data.mixture)
    windows = ReplyWindows(held_out, tokenizer) if len(held_out) else None
    packed = plural(int((~examples.is_text).sum()), "example")
    if documents := len(set(examples.documents[examples.is_text].tolist())):
        packed += f" and {plural(documents, 'document')}"
    log.info("Packed: %s in %s, %.0f%% full", packed, plural(rows.tokens // context, "sequence"), 100 * rows.fill)
    objective = SFTLoss(spec.positions == "learned", settings.train.z_loss)
    return TrainingMethod(tokenizer, rows, objective, windows, (held_out if windows else examples).shortest_prompt())


def _blended(main: TrainingMethod, other: TrainingMethod, share: float, settings: RunSettings) -> TrainingMethod:
    """One objective takes the rows of both, so beside examples, text takes their form."""
    objective = other.objective if isinstance(other.objective, SFTLoss) else main.objective

    def rows_of(method: TrainingMethod) -> BatchSource:
        if isinstance(objective, SFTLoss) and isinstance(text := method.objective, CausalLMLoss):
            return AsPacked(method.rows, text.separator, text.begin)
        return method.rows

    rows = Blend(rows_of(main), rows_of(other), share, settings.train.seed)
    return replace(main, rows=rows, objective=objective)


def on_base(
    method: TrainingMethod, base: Bundle, scored: Mapping[str, tuple[Dataset, Windows]], settings: RunSettings
) -> TrainingMethod:
    method = replace(method, start=starting_weights(base, settings.model, method.tokenizer), sampling=base.sampling)
    if not settings.base.compare:
        return method
    texts = {name: windows for name, (_, windows) in scored.items()}
    texts |= forgetting.general_windows(settings, method.tokenizer, settings.context)
    if not texts:
        return method
    original = forgetting.original(base, method.tokenizer, scored, settings)
    others = sum(windows.tokens for name, windows in texts.items() if name != forgetting.DOMAIN)
    return replace(
        method, callbacks=(*method.callbacks, partial(forgetting.Forgetting, texts, original)), also_scored=others
    )
