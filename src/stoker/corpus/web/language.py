"""Which language a document is in, by py3langid's naive Bayes model (Lui and Baldwin 2012)."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from stoker.errors import StokerError

NOT_WANTED = "language: not wanted"
MIN_PROBABILITY = 0.65

_SURE = 0.9
_WINDOWS = 4
_GLANCE, _SECOND_LOOK = 320, 2400
# The model tells apart varieties that share an ISO 639-1 code, and has other names for some languages.
_LABELS = {
    "ar": ("ar", "ary", "arz"),
    "ff": ("fuv",),
    "gn": ("gug",),
    "ki": ("kik",),
    "ku": ("ku", "sdh"),
    "lv": ("lv", "ltg"),
    "nb": ("no",),
    "no": ("no", "nn"),
    "uz": ("uz", "uzs"),
    "zh": ("zh", "wuu", "yue"),
}
_NO_LANGUAGE = "zxx"


@cache
def _model() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def check_languages(languages: Sequence[str]) -> None:
    if not languages:
        return
    known = {*_model().labels, *_LABELS} - {_NO_LANGUAGE}
    for code in languages:
        if code not in known:
            raise StokerError(f"Unknown language code {code!r}. Choose from: {', '.join(sorted(known))}.")


def identify(text: str) -> dict[str, float]:
    """The probability of each of the model's labels, from a small sample, or a larger one if that leaves doubt."""
    ranking = _model().rank(_sample(text, _GLANCE))
    if ranking[0][1] < _SURE and len(text) > _GLANCE:
        ranking = _model().rank(_sample(text, _SECOND_LOOK))
    return dict(ranking)


def is_among(shares: dict[str, float], languages: Sequence[str]) -> bool:
    labels = {label for code in languages for label in _LABELS.get(code, (code,))}
    return sum(shares.get(label, 0.0) for label in sorted(labels)) >= MIN_PROBABILITY


def _sample(text: str, size: int) -> str:
    """Windows from the middle of each quarter, since a page's two ends are mostly menus."""
    if len(text) <= size:
        return text
    width, part = size // _WINDOWS, len(text) // _WINDOWS
    starts = (index * part + (part - width) // 2 for index in range(_WINDOWS))
    return " ".join(text[start : start + width] for start in starts)
