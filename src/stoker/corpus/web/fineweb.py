"""FineWeb's own three rules, about lines."""

from stoker.corpus.web.characters import SYLLABLE, UNMARKED_RUN, is_stop
from stoker.corpus.web.repetition import repeats

SHORT_LINE = 30

_INVISIBLE = " \u200b\u200c\u200e\u200f"
_TYPED_ETHIOPIC_STOP = "\u1361\u1361"


def check(text: str) -> str | None:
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
