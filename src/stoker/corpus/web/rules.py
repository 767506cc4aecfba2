"""The web rules in order, with those of C4 and FineWeb's own three. Gopher's are in `gopher`."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from stoker.corpus.web import gopher, language
from stoker.corpus.web.characters import PLAIN_WORD, PUNCTUATION, STOP, SYLLABLE, UNMARKED_RUN, is_stop
from stoker.corpus.web.gopher import repeats
from stoker.corpus.web.masking import mask_addresses
from stoker.corpus.web.words import split_words

MIN_LINE_WORDS, MAX_WORD_LENGTH, MIN_SENTENCES = 3, 1000, 5

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = ("lorem ipsum", "javascript", "{", "terms of use", "privacy policy", "cookie")

SHORT_LINE = 30

_INVISIBLE = " \u200b\u200c\u200e\u200f"
_TYPED_ETHIOPIC_STOP = "\u1361\u1361"


class FilterResult(NamedTuple):
    """A dropped document has a `reason`, its text as it came, and no `edits`. No count in `edits` is zero."""

    text: str
    reason: str | None
    edits: dict[str, int]


def filter_document(text: str, languages: Sequence[str]) -> FilterResult:
    """Keep or drop a document as FineWeb does (Penedo et al. 2024). No `languages` means any."""
    words = split_words(text)
    wrong_length = gopher.check_length(words)
    shares = language.identify(text) if languages else None
    if shares and not language.is_among(shares, languages):
        # A few words may be too few to name their language, and then that is the truer reason.
        unsure = max(shares.values()) < language.MIN_PROBABILITY
        return FilterResult(text, wrong_length if wrong_length and unsure else language.NOT_WANTED, {})
    # Length comes before repetition, because any phrase is a large share of a few words.
    reason = (
        wrong_length
        or gopher.check_repetition(text, words)
        or gopher.check_quality(text, words, english=language.is_among(shares or language.identify(text), ["en"]))
    )
    if reason:
        return FilterResult(text, reason, {})
    kept, reason, edits = clean_c4(text)
    reason = reason or check_fineweb(kept)
    if reason:
        return FilterResult(text, reason, {})
    kept, masked = mask_addresses(kept)
    return FilterResult(kept, None, {kind: count for kind, count in (edits | masked).items() if count})


def clean_c4(text: str) -> tuple[str, str | None, dict[str, int]]:
    """The lines that Raffel et al. 2020, section 2.2, keep; why the page goes, if it does; and the edits.

    As in FineWeb, a line need not end in a stop.
    """
    lowered = text.lower()
    # Most pages have none of the phrases, and then no line needs searching.
    suspect = any(phrase in lowered for phrase in _PHRASES)
    kept, gap = [], ""  # unlike in C4, paragraphs stay apart, or a model would never have seen a blank line
    removed = citations = 0
    for line in map(str.strip, text.splitlines()):
        if not line:
            gap = "\n"
            continue
        if _has_few_words(line) or (len(line) > MAX_WORD_LENGTH and _has_long_word(line)):
            removed += 1
            continue
        line, cited = _CITATION.subn("", line) if "[" in line else (line, 0)
        if suspect:
            lowered = line.lower()
            if "lorem ipsum" in lowered:
                return text, "c4: lorem ipsum", {}
            # A line about JavaScript goes with its brackets, and the page stays.
            script = "javascript" in lowered
            if "{" in line and not script:
                return text, "c4: curly bracket", {}
            if script or any(policy in lowered for policy in _POLICIES):
                removed += 1
                continue
        citations += cited
        kept.append(gap + line)
        gap = ""
    if len(kept) < MIN_SENTENCES and sum(map(_sentences, kept)) < MIN_SENTENCES:
        return text, "c4: too few sentences", {}
    return "\n".join(kept).strip(), None, {"c4: lines removed": removed, "c4: citation marks removed": citations}


def _has_few_words(line: str) -> bool:
    if len(line.split(None, MIN_LINE_WORDS - 1)) == MIN_LINE_WORDS:
        return False
    return line.isascii() or len(list(islice(PLAIN_WORD.finditer(line), MIN_LINE_WORDS))) < MIN_LINE_WORDS


def _has_long_word(line: str) -> bool:
    if max(map(len, line.split())) <= MAX_WORD_LENGTH:
        return False
    return any(len(word) > MAX_WORD_LENGTH for word in PLAIN_WORD.findall(line))


def _sentences(line: str) -> int:
    """One, and one more for each word that follows a stop."""
    words = split_words(line)
    count, ended = 1, False
    for kind, length in zip(words.kinds.tolist(), words.lengths.tolist(), strict=True):
        if kind & STOP and length == 1:
            ended = True
        elif ended and not kind & PUNCTUATION:
            count, ended = count + 1, False
    return max(count, len(UNMARKED_RUN.findall(line)))


def check_fineweb(text: str) -> str | None:
    """The first rule of Penedo et al. 2024, section 3.6, that a document breaks."""
    lines = [line for line in text.split("\n") if line and not line.isspace()]
    if not lines or sum(map(_ends_sentence, lines)) / len(lines) <= 0.12:
        return "fineweb: few lines end a sentence"
    if sum(_is_short(line) for line in lines if len(line) < SHORT_LINE) / len(lines) >= 0.67:
        return "fineweb: mostly short lines"
    if repeats(lines)[1] / (len(text) - text.count("\n")) >= 0.1:
        return "fineweb: repeated lines"
    return None


def _ends_sentence(line: str) -> bool:
    last = line.rstrip(_INVISIBLE)[-1:]
    if last.isascii():
        return last in (".", "!", "?")
    return is_stop(last) or line.endswith(_TYPED_ETHIOPIC_STOP) or UNMARKED_RUN.match(last) is not None


def _is_short(line: str) -> bool:
    """A character of Chinese, Japanese or Korean says about as much as three letters."""
    return line.isascii() or len(line) + 2 * len(SYLLABLE.findall(line)) < SHORT_LINE
