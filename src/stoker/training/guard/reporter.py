"""Tells the user what the guard saw: a warning, an event, and a file with the text of the suspect batches."""

import math
from collections.abc import Sequence
from pathlib import Path

from stoker.data.sampler import BatchSource
from stoker.messages import log
from stoker.tokenizer import Tokenizer
from stoker.training.callback import EventLogger
from stoker.training.guard.spike_detector import Anomaly

_EXCERPT_SAMPLES = 4
_EXCERPT_CHARACTERS = 240


def describe(anomaly: Anomaly) -> str:
    steps = f"step {anomaly.step}"
    if anomaly.first_step != anomaly.step:
        steps = f"steps {anomaly.first_step} to {anomaly.step}"
    if anomaly.kind == "non-finite":
        return f"In {steps}, the loss, its gradient or the weights were not finite."
    harm = "" if anomaly.harm is None else f" The loss on earlier batches rose by {anomaly.harm:.3g}."
    if anomaly.kind == "divergence":
        return f"In {steps}, the loss climbed from {anomaly.usual_loss:.4g} to {anomaly.loss:.4g}.{harm}"
    usual = "" if anomaly.usual_loss is None else f" (usually {anomaly.usual_loss:.4g})"
    norm = "" if anomaly.grad_norm is None else f", and a gradient norm of {anomaly.grad_norm:.4g}"
    return f"In {steps}, there was a spike with a loss of {anomaly.loss:.4g}{usual}{norm}.{harm}"


class AnomalyReporter:
    """It does nothing on other ranks than the main one, whose logger alone has a run."""

    def __init__(self, folder: Path, rows: BatchSource, tokenizer: Tokenizer, logger: EventLogger) -> None:
        self.folder = folder
        self._rows = rows
        self._tokenizer = tokenizer
        self._logger = logger

    def anomaly(self, anomaly: Anomaly, batches: Sequence[tuple[int, int]], action: str, outcome: str) -> None:
        """`action` is a word for the event, and `outcome` a sentence for the user."""
        if not self._logger.run:
            return
        path = self._write(batches)
        self._logger.event(
            "spike",
            step=anomaly.first_step,
            kind=anomaly.kind,
            action=action,
            loss=anomaly.loss,
            grad_norm=anomaly.grad_norm,
            harm=anomaly.harm,
            samples=[batches[0][0], batches[-1][1]],
            text=self._excerpt(*batches[min(1, len(batches) - 1)]),  # the first batch may be only partly bad
        )
        log.warning("%s %s The text is in %s.", describe(anomaly), outcome, path)

    def bad_data(self, step: int, first: int, end: int, max_written: int) -> None:
        """Report that the samples from `first` to `end` are left out too."""
        if not self._logger.run:
            return
        path = self._write([(first, min(end, first + max_written))])
        text = self._excerpt(first, end)
        self._logger.event("spike", step=step, kind="spike", action="skip", samples=[first, end], text=text)
        log.warning("The bad data goes on to sample %s, and is all left out. See %s.", f"{end - 1:,}", path)

    def _text(self, sample: int) -> str:
        tokens, targets = (array[0].tolist() for array in self._rows.rows(sample, 1)[:2])
        return self._tokenizer.decode([token for token in (*tokens, targets[-1]) if token >= 0])

    def _excerpt(self, first: int, end: int) -> str:
        """Return the start of a few samples, evenly spread."""
        samples = range(first, end, math.ceil((end - first) / _EXCERPT_SAMPLES))
        return "\n".join(f"[{sample}] {self._text(sample)[:_EXCERPT_CHARACTERS]}" for sample in samples)

    def _write(self, batches: Sequence[tuple[int, int]]) -> Path:
        """Write the whole text of these ranges of samples."""
        self.folder.mkdir(exist_ok=True)
        path = self.folder / f"samples-{batches[0][0]}-{batches[-1][1]}.txt"
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for first, end in batches:
                file.writelines(f"===== sample {sample}\n{self._text(sample)}\n" for sample in range(first, end))
        return path
