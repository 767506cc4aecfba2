"""The rules of C4 that FineWeb kept: all but the one that removes lines without a final stop."""

import re
from itertools import islice

from stoker.corpus.web.characters import PLAIN_WORD, PUNCTUATION, STOP, UNMARKED_RUN
from stoker.corpus.web.words import split_words

MIN_LINE_WORDS, MAX_WORD_LENGTH, MIN_SENTENCES = 3, 1000, 5

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = ("lorem ipsum", "javascript", "{", "terms of use", "privacy policy", "cookie")


def clean(text: str) -> tuple[str, str | None, dict[str, int]]:
    """The lines that Raffel et al. 2020, section 2.2, keep; why the page goes, if it does; and the edits."""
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
