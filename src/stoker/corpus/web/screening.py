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
    shares = language.identify(text)
    if languages and not language.is_among(shares, languages):
        return Verdict(text, language.NOT_WANTED, {})
    words = split_words(text)
    # Length goes first, or a few words would be reported as repetition: any phrase is a large share of them.
    reason = (
        quality.check_length(words)
        or repetition.check(text, words)
        or quality.check(text, words, english=language.is_among(shares, ["en"]))
    )
    if reason:
        return Verdict(text, reason, {})
    kept, reason, edits = c4.clean(text)
    reason = reason or fineweb.check(kept)
    if reason:
        return Verdict(text, reason, {})
    kept, masked = mask_addresses(kept)
    return Verdict(kept, None, {kind: count for kind, count in (edits | masked).items() if count})
