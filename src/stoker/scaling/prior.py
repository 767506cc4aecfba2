"""The law that a plan goes by, and what is known of the text."""

import math
import re
from dataclasses import dataclass, replace

from stoker.config import Table
from stoker.corpus import Source, local_path
from stoker.data import Dataset
from stoker.data.dataset import is_prepared
from stoker.errors import StokerError
from stoker.messages import count
from stoker.scaling import amounts, fitting
from stoker.scaling.ladder import GOOD_CHECK
from stoker.scaling.laws import CHINCHILLA, HOFFMANN, AdjustedLaw, Law
from stoker.scaling.regression import interval
from stoker.scaling.runs import read_design
from stoker.training.data_source import text_tokens

_CHINCHILLA_SIZES = (7e7, 1.6e10)
_SCATTER = 0.01  # of Chinchilla's runs about the law


@dataclass(frozen=True)
class TextSize:
    path: str = "DATA"
    tokens: float = math.inf
    vocab_size: int | None = None

    @staticmethod
    def of(data: Source | float | None) -> "TextSize":
        """Prepared data, a run that holds some, or a number of tokens."""
        if data is None:
            return TextSize()
        if not isinstance(data, int | float):
            if folder := next(filter(is_prepared, (local_path(data), local_path(data) / "data")), None):
                prepared = Dataset(folder)
                return TextSize(str(folder), text_tokens(prepared), prepared.tokenizer.vocab_size)
            if math.isnan(amounts.number(data := str(data))):
                raise StokerError(
                    f"--data needs a number of tokens, or a folder that `prepare` wrote, and not '{data}'."
                )
        return TextSize(tokens=amounts.amount("--data", data, least=1))


def _fitted(source: Source) -> fitting.Fit:
    if local_path(source).suffix.lower() == ".json":
        return fitting.saved_fit(source)
    try:
        return fitting.fit(source)
    except StokerError as refusal:
        if not re.search(r"--\w+-column|--drop-worst", str(refusal)):
            raise
        hint = "Those flags are `stoker fit`'s: save what it prints with --json as fit.json, and give --fit that."
        raise StokerError(f"{refusal} {hint}") from None


class ScalingPrior:
    """Chinchilla's law, or the user's fit. A sweep also brings its data, and the settings that its runs shared."""

    def __init__(self, fit: Source | None) -> None:
        self.fit = None if fit is None else _fitted(fit)
        self.law: Law = self.fit.predictor.law if self.fit else CHINCHILLA
        self.name = "Your fit" if self.fit else "Chinchilla"
        design = read_design(local_path(fit)) if fit is not None else {}
        self.data: str | None = design.get("data") and str(local_path(fit or "") / design["data"])
        self.shared: Table = design.get("shared", {})
        self._check_error: float = design.get("check_error", 0.0)  # by the law, at ten times the sweep's compute

    def loss_range(self, adjusted_law: AdjustedLaw, parameters: float, tokens: float) -> tuple[float, float]:
        def by(law: Law) -> float:
            return replace(adjusted_law, law=law).loss(parameters, tokens)

        law, others, scatter = self.fit.predictor if self.fit else (CHINCHILLA, [CHINCHILLA, HOFFMANN], _SCATTER)
        ends = [*interval(list(map(by, others))), by(law)]
        margin = math.exp(max(2 * scatter, abs(math.log1p(self._check_error))))
        return min(ends) / margin, max(ends) * margin

    def notes(self, parameters: float, tokens: float) -> list[str]:
        sizes = self.fit.points.parameters if self.fit else _CHINCHILLA_SIZES
        notes = list(self.fit.warnings) if self.fit else []
        if abs(self._check_error) > GOOD_CHECK:
            notes.append(f"The law missed its sweep's check by {abs(self._check_error):.0%}. Sweep for longer.")
        if self.fit and (times := parameters * tokens / max(self.fit.points.parameters * self.fit.points.tokens)) > 30:
            notes.append(f"This is {count(times)} times the compute of the fit's largest run, so the loss is a guess.")
        elif not min(sizes) / 3 < parameters < 10 * max(sizes):
            notes.append(
                f"The law comes from models of {count(min(sizes))} to {count(max(sizes))} parameters, so at this size "
                "the loss is a guess. `stoker sweep` fits one to your own text."
            )
        return notes

    def assumption(self) -> str:
        if self.fit:
            floor = ", with floors from 0 to twice that" if self.fit.lowered else ""
            return f"{self.law}, by your {len(self.fit.points.loss)} runs. The range is by their resamples{floor}."
        return (
            "The loss is by Chinchilla's law as Besiroglu et al. refitted it, in nats for each token of its web text. "
            "Other text, tokenizers and optimizers move it by more than its range. Kaplan's size leaves out embeddings."
        )
