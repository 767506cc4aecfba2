"""What the rules need to know about a character, as bits that compiled code can test."""

import re
import sys
import unicodedata

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.uint32]
Kinds = NDArray[np.uint16]

KNOWN = 1 << 0
SPACE = 1 << 1
LETTER = 1 << 2
LOWER = 1 << 3  # A letter without case is both lower and upper.
UPPER = 1 << 4
DIGIT = 1 << 5
PUNCTUATION = 1 << 6
OPENS = 1 << 7  # Comes off the front of a word.
CLOSES = 1 << 8  # Comes off the end of a word.
QUOTE = 1 << 9
ALONE = 1 << 10  # A word of its own, wherever it stands.
STOP = 1 << 11  # Ends a sentence.
DENSE = 1 << 12  # Written without spaces, a syllable to a character.
UNSPACED = 1 << 13  # Written without spaces, in letters.

# With no dictionary, a run of such a script is cut into pieces about as long as its words.
DENSE_WORD, UNSPACED_WORD = 2, 6

# Kana, Han and Yi.
_DENSE = "\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\ua48c\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
# Thai, Lao, Tai Tham and Tai Viet, where a space ends a sentence.
_UNMARKED = "\u0e01-\u0eff\u1a20-\u1a99\uaa80-\uaadd"
# Those, and Myanmar, Khmer, Javanese and Balinese.
_UNSPACED = _UNMARKED + "\u1000-\u1049\u1050-\u109f\u1780-\u17d3\ua980-\ua9c0\u1b00-\u1b4c"
# Tibetan's syllable dot and Ethiopic's word space.
_SEPARATORS = "\u0f0b\u1361"

_QUOTES = "'\"”“`‘´’‚,„»«「」『』（）〔〕【】《》〈〉⟦⟧"
_EDGES = _QUOTES + "…:;!?¿؟¡()[]{}<>_#*&·।،۔؛٪—–"
_WIDE_MARKS = "。？！，、；：～「」『』（）【】《》"
_STOP_NAMES = re.compile(r"^(?!INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA|SHAD$|MUCAAD)")
_OTHER_STOPS = "။។៕꧉᭞᪨᪩᪪᪫܀܁܂"

_IS_DENSE = re.compile(f"[{_DENSE}]")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
UNMARKED_RUN = re.compile(f"[{_UNMARKED}]+")
# Hangul has spaces, but is as dense as Han.
SYLLABLE = re.compile(f"[{_DENSE}\uac00-\ud7a3]")
# What lies between spaces, or stands for that in a script without them.
PLAIN_WORD = re.compile(
    f"[{_DENSE}]{{1,{DENSE_WORD}}}|[{_UNSPACED}]{{1,{UNSPACED_WORD}}}|[^\\s{_SEPARATORS}{_DENSE}{_UNSPACED}]+"
)

# Filled as characters are met: all of Unicode would take seconds.
_TABLE = np.zeros(sys.maxunicode + 1, np.uint16)


def kind_of(character: str) -> int:
    if character.isspace() or character in _SEPARATORS:
        return KNOWN | SPACE
    category = unicodedata.category(character)
    letter = character.isalpha()
    alone = category == "So" or character in _WIDE_MARKS or character == "…"
    stop = character in _OTHER_STOPS or (category == "Po" and _STOP_NAMES.match(unicodedata.name(character, "")))
    edge = alone or character in _EDGES or (stop and character != ".")
    facts = {
        LETTER: letter,
        LOWER: (letter and not character.isupper()) or category in ("Mn", "Mc"),
        UPPER: letter and not character.islower(),
        DIGIT: "0" <= character <= "9",
        PUNCTUATION: category[0] == "P" or category == "Cc" or character in "$+<=>^`|~´～",
        OPENS: edge or category == "Sc" or character in "§%=",
        CLOSES: edge,
        QUOTE: character in _QUOTES,
        ALONE: alone,
        STOP: stop,
        DENSE: _IS_DENSE.match(character),
        UNSPACED: _IS_UNSPACED.match(character),
    }
    return KNOWN | sum(bit for bit, holds in facts.items() if holds)


def characters_of(text: str) -> tuple[Codes, Kinds]:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _TABLE.take(codes)
    if np.count_nonzero(kinds) < len(kinds):
        for code in np.unique(codes[kinds == 0]).tolist():
            _TABLE[code] = kind_of(chr(code))
        kinds = _TABLE.take(codes)
    return codes, kinds


def is_stop(character: str) -> bool:
    return bool((_TABLE.item(ord(character)) or kind_of(character)) & STOP)
