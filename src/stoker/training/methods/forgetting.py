"""What continuing a model gained on the run's own text, and what it cost on general text."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from stoker import corpus
from stoker.checkpoint.bundle import Bundle
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.messages import count, log
from stoker.model import build
from stoker.records import Reading
from stoker.scoring import Score, Windows
from stoker.scoring.perplexity import english_sample
from stoker.tokenizer import Tokenizer
from stoker.training.callback import Callback, RunContext
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

DOMAIN, REPLAY, GENERAL, SAMPLE = "validation", "replay", "general", "English sample"

HeldOut = Mapping[str, tuple[Dataset, Windows]]  # the run's datasets with their validation windows, by name


def general_text(settings: RunSettings) -> list[str]:
    """The start of `--general`, as long as validation text may be."""
    if settings.base.general is None:
        return []
    (source,) = corpus.as_paths(settings.base.general)
    if isinstance(source, str) and corpus.shown(source) != source:
        raise StokerError("A run stores the address of --general, so it can have no password or query. Download it.")
    documents, left = list[str](), settings.data.val_max_bytes
    reading = Reading.of(roles=settings.data.field, ignored=settings.data.ignore_field)
    for blocks in corpus.read_documents(corpus.find_files([source]), reading):
        documents.append("")
        for block in blocks:
            documents[-1] += block.encode()[:left].decode(errors="ignore")
            left -= len(block.encode())
            if left <= 0:
                return documents
    return documents


def general_windows(settings: RunSettings, tokenizer: Tokenizer, context: int) -> dict[str, Windows]:
    given = settings.base.general
    documents = general_text(settings) if given else english_sample(tokenizer)
    windows = Windows.of_texts(documents, tokenizer, context)
    if windows.tokens:
        return {GENERAL if given else SAMPLE: windows}
    if given:
        raise StokerError(f"--general {given} is too short to score. Give more text.")
    return {}


@dataclass(frozen=True)
class Comparison:
    """The texts on which a model is scored before and after a run, by name."""

    texts: Mapping[str, Windows]
    # The base and the texts in its ids, if new tokens, rotary scaling or a prefix alter it before the first step.
    original: tuple[Bundle, Mapping[str, Windows]] | None

    @property
    def general_tokens(self) -> int:
        """The tokens that are scored at each validation, beside the validation text."""
        return sum(windows.tokens for name, windows in self.texts.items() if name != DOMAIN)


def comparison(base: Bundle, tokenizer: Tokenizer, held_out: HeldOut, settings: RunSettings) -> Comparison | None:
    """None if the run compares nothing. `tokenizer` is the run's, which may have more tokens than the base's."""
    if not settings.base.compare:
        return None
    texts = {name: windows for name, (_, windows) in held_out.items()}
    texts |= general_windows(settings, tokenizer, settings.context)
    if not texts:
        return None
    original_texts = _original_texts(base, tokenizer, held_out, settings)
    return Comparison(texts, None if original_texts is None else (base, original_texts))


def _original_texts(
    base: Bundle, tokenizer: Tokenizer, held_out: HeldOut, settings: RunSettings
) -> dict[str, Windows] | None:
    """None if step 0 is the base itself, or if the data cannot be written in the base's own tokens."""
    spec = settings.model
    grown = tokenizer.vocab_size > base.tokenizer.vocab_size
    moved = any(getattr(spec, key) != getattr(base.spec, key) for key in ("rope_base", "rope_scaling", "window"))
    new_prefix = spec.adapter.kind == "prefix" and not base.spec.adapter
    if not (grown or moved or new_prefix):
        return None
    if grown and (tokenizer.kind == "char" or any(data.val.has_replies for data, _ in held_out.values())):
        return None
    context, texts = min(settings.context, base.spec.context), {}
    for name, (data, windows) in held_out.items():
        start = 0 if data.tokenizer.begin_id is None else 1
        documents = (tokenizer.decode(ids[start:].tolist()) for ids in data.val.documents())
        texts[name] = windows if data.val.has_replies else Windows.of_texts(list(documents), base.tokenizer, context)
    return texts | general_windows(settings, base.tokenizer, context)


def _score_original(base: Bundle, texts: Mapping[str, Windows], trainer: Trainer) -> dict[str, Score] | None:
    """None if the base does not fit on the device beside the trainer."""
    try:
        weights = {name: weight.to(trainer.device, trainer.dtype) for name, weight in base.weights.items()}
        network, batch_tokens = build(base.spec, weights).eval(), trainer.settings.context
        return {
            name: windows.from_nats(windows.nats(network.summed_loss, trainer.device, windows.batches(batch_tokens)))
            for name, windows in texts.items()
        }
    except torch.OutOfMemoryError:
        log.warning("The base does not fit on one device, so 'before' is its altered copy, at step 0.")
        return None


class Forgetting(Callback):
    """Scores the texts before the first step and at each validation, which must come before it, or else at the end."""

    def __init__(self, comparison: Comparison, run: RunContext) -> None:
        self._texts, self._original = comparison.texts, comparison.original
        self._plan, self._logger = run.plan, run.logger

    def on_train_start(self, trainer: Trainer) -> None:
        recorded = self._logger.run.last_event("before") if self._logger.run else None
        if trainer.state.step or trainer.dist.broadcast_object(bool(recorded)):
            return
        tokens = sum(windows.tokens for windows in self._texts.values())
        log.info("Scoring the model as it starts, on %s tokens.", count(tokens))
        scores = _score_original(*self._original, trainer) if self._original and trainer.dist.is_main else None
        if not trainer.dist.broadcast_object(bool(scores)):
            scores = {name: trainer.score(windows) for name, windows in self._texts.items()}
        self._record("before", 0, scores or {})

    def on_sync(self, trainer: Trainer) -> None:
        val = trainer.state.val
        if val or trainer.state.step == self._plan.steps:
            others = {name: trainer.score(windows) for name, windows in self._texts.items() if name != DOMAIN}
            self._record("after", trainer.state.step, {DOMAIN: val} | others if val else others)

    def _record(self, when: str, step: int, scores: Mapping[str, Score]) -> None:
        figures = ("loss", "bits_per_byte", "tokens", "bytes")
        texts = {name: {key: getattr(score, key) for key in figures} for name, score in scores.items()}
        self._logger.event(when, step=step, texts=texts)
        for name, score in scores.items():
            if name != DOMAIN or not step:  # validation has said the rest
                log.info("step %d: %s loss %.4f, %.4f bits per byte", step, name, score.loss, score.bits_per_byte)
                self._logger.tracker.scalars(step, {f"{name.replace(' ', '_')}/loss": score.loss})
