"""The web rules, in order, on one document."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker.corpus.web import c4, fineweb, language, quality, repetition
from stoker.corpus.web.masking import mask_addresses
from stoker.corpus.web.words import split_words


class Verdict(NamedTuple):
    """A dropped document has a `reason`, its text as it came, and no `edits`. No count in `edits` is zero."""

    text: str
    reason: str | None
    edits: dict[str, int]


def screen(text: str, languages: Sequence[str]) -> Verdict:
    """Keep or drop a document as FineWeb does (Penedo et al. 2024). No `languages` means any."""
    words = split_words(text)
    wrong_length = quality.check_length(words)
    shares = language.identify(text) if languages else None
    if shares and not language.is_among(shares, languages):
        # A few words may be too few to name their language, and then that is the truer reason.
        unsure = max(shares.values()) < language.MIN_PROBABILITY
        return Verdict(text, wrong_length if wrong_length and unsure else language.NOT_WANTED, {})
    # Length comes before repetition, because any phrase is a large share of a few words.
    reason = (
        wrong_length
        or repetition.check(text, words)
        or quality.check(text, words, english=language.is_among(shares or language.identify(text), ["en"]))
    )
    if reason:
        return Verdict(text, reason, {})
    kept, reason, edits = c4.clean(text)
    reason = reason or fineweb.check(kept)
    if reason:
        return Verdict(text, reason, {})
    kept, masked = mask_addresses(kept)
    return Verdict(kept, None, {kind: count for kind, count in (edits | masked).items() if count})
