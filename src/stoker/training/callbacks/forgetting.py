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
from stoker.scoring.text import english_sample
from stoker.tokenizer import Tokenizer
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, Trainer

DOMAIN, REPLAY, GENERAL, SAMPLE = "validation", "replay", "general", "English sample"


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
            if (left := left - len(block.encode())) <= 0:
                return documents
    return documents


def general_windows(settings: RunSettings, tokenizer: Tokenizer, context: int) -> dict[str, Windows]:
    given = settings.base.general
    documents = general_text(settings) if given else english_sample(tokenizer)
    if (windows := Windows.of_texts(documents, tokenizer, context)).tokens:
        return {GENERAL if given else SAMPLE: windows}
    if given:
        raise StokerError(f"--general {given} is too short to score. Give more text.")
    return {}


@dataclass(frozen=True)
class Original:
    """A base that new tokens, rotary scaling or a prefix alter before the first step, and the texts in its ids."""

    bundle: Bundle
    texts: Mapping[str, Windows]

    def scores(self, trainer: Trainer) -> dict[str, Score] | None:
        """None if it does not fit on the device beside the trainer."""
        try:
            weights = {name: weight.to(trainer.device, trainer.dtype) for name, weight in self.bundle.weights.items()}
            network, tokens = build(self.bundle.spec, weights).eval(), trainer.settings.context
            return {
                name: windows.from_nats(windows.nats(network.summed_loss, trainer.device, windows.batches(tokens)))
                for name, windows in self.texts.items()
            }
        except torch.OutOfMemoryError:
            log.warning("The base does not fit on one device, so 'before' is its altered copy, at step 0.")
            return None


def original(
    base: Bundle, tokenizer: Tokenizer, scored: Mapping[str, tuple[Dataset, Windows]], settings: RunSettings
) -> Original | None:
    """None if step 0 is the base itself, or if the data cannot be written in the base's own tokens."""
    spec, grown = settings.model, tokenizer.vocab_size > base.tokenizer.vocab_size
    moved = any(getattr(spec, key) != getattr(base.spec, key) for key in ("rope_base", "rope_scaling", "window"))
    if not (grown or moved or (spec.adapter.kind == "prefix" and not base.spec.adapter)):
        return None
    if grown and (tokenizer.kind == "char" or any(data.val.has_replies for data, _ in scored.values())):
        return None
    context, texts = min(settings.context, base.spec.context), {}
    for name, (data, windows) in scored.items():
        after_begin = int(data.tokenizer.begin_id is not None)
        documents = (tokenizer.decode(ids[after_begin:].tolist()) for ids in data.val.documents())
        texts[name] = windows if data.val.has_replies else Windows.of_texts(list(documents), base.tokenizer, context)
    return Original(base, texts | general_windows(settings, base.tokenizer, context))


class Forgetting(Callback):
    """Scores `texts` before the first step and at each validation, which must come before it, or else at the end."""

    def __init__(
        self,
        texts: Mapping[str, Windows],
        original: Original | None,
        trainer: Trainer,
        steps: int,
        logger: EventLogger,
    ) -> None:
        self._texts, self._steps, self._logger = texts, steps, logger
        recorded = logger.run.last_event("before") if logger.run else None
        if trainer.state.step or trainer.ranks.broadcast_object(bool(recorded)):
            return
        log.info("Scoring the model as it starts, on %s tokens.", count(sum(each.tokens for each in texts.values())))
        scores = original.scores(trainer) if original and trainer.ranks.is_main else None
        if not trainer.ranks.broadcast_object(bool(scores)):
            trainer.model.eval()
            scores = {name: trainer.score(windows) for name, windows in texts.items()}
            trainer.model.train()
        self._record("before", 0, scores or {})

    def on_sync(self, trainer: Trainer) -> None:
        val = trainer.state.val
        if val or trainer.state.step == self._steps:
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
