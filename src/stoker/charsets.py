"""Which encoding some bytes are in, by charset-normalizer, and whether they are text at all."""

import math
import re
from collections.abc import Sequence

from charset_normalizer import CharsetMatch, from_bytes

UNICODE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
CODE_PAGES = ["cp1252", "cp1250", "cp1251", "koi8_r", "cp866", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"]
CODE_PAGES += ["cp874", "cp932", "euc_jp", "gb18030", "cp950", "cp949"]
# A short text fits many encodings, so the common ones start ahead. UTF-8 and a byte-order mark never fit by chance.
_PRIORS = {"utf_32": 101, "utf_8": 100, "utf_16": 100, "cp1252": 0.5}
# The library needs whole characters: about 8 KiB from just before the first that is more than ASCII.
_SAMPLE = re.compile(
    rb"""(?:[\x01-\x7f]{64}(?=[\x01-\x7f]{64}))*+ (
        .{1,8192}\Z
      | (?:.{4}){1024,2047} .{3} [\x00-\x2f]              # no character of several bytes goes on after such a byte
      | (?:..){4000,4096} (?![\x80-\xbf]|.?[\xdc-\xdf])  # nor, in UTF-8 or UTF-16, before any other than these
      | .{8000,8192} (?![\x80-\xbf])
    )""",
    re.DOTALL | re.VERBOSE,
)
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])  # without white space, backspace and escape
_BINARY_SHARE = 0.1


def guess_encoding(data: bytes, code_pages: Sequence[str] = CODE_PAGES) -> str | None:
    """Return a Unicode encoding or one of the `code_pages`, or None if the bytes are text in none of them."""

    def rank(match: CharsetMatch) -> tuple[bool, float, str]:
        name = max(match.could_be_from_charset, key=lambda name: _PRIORS.get(name, 0))
        score = match.chaos - match.coherence - _PRIORS.get(name, 0)
        return score > 0.5 or is_binary(match.output()), score, name

    found = _SAMPLE.match(data)
    sample = found[1] if found else data
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=[*UNICODE, *code_pages], preemptive_behaviour=False)
    is_unreadable, _, name = min(map(rank, matches), default=(True, 0, ""))
    if (is_unreadable or name not in UNICODE) and _is_broken_utf8(sample):
        return "utf_8"  # whose decoder then says where
    return None if is_unreadable else name


def _is_broken_utf8(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return 0 < 4 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def is_binary(text: bytes) -> bool:
    """Whether much of it is control characters, or the mark of bytes that could not be decoded."""
    unreadable = len(text) - len(text.translate(None, _CONTROLS)) + 3 * text.count("\ufffd".encode())
    return unreadable > max(8, _BINARY_SHARE * len(text))
