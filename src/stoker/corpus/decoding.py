"""From bytes to text. Which encoding they are in is charset-normalizer's to say."""

import codecs
import io
import re
from collections.abc import Iterator

from stoker.corpus.unpacking import BLOCK, Damaged, Stream
from stoker.errors import StokerError
from stoker.messages import log

_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WESTERN = ["cp1252"]
_LEGACY = [*_WESTERN, "cp1250", "cp1254", "cp1257", "cp1251", "koi8_r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"]
_LEGACY += ["cp932", "euc_jp", "gb18030", "cp950", "cp949", "mac_roman"]
_SAMPLE = 2**13  # bytes
_LEAST_EVIDENCE = 8  # bytes beyond ASCII; fewer make sense in almost any code page

# Pages that declare these are written in their supersets, as browsers know.
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874"}
_SUPERSETS |= {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
_STRAY = re.compile("[\udc80-\udcff]")  # how `surrogateescape` keeps a byte that it cannot decode
_SURROGATE = re.compile("[\ud800-\udfff]")


class NotText(StokerError):
    """A file that holds no text. It is an error if the user named it, and is skipped in a folder."""

    def __init__(self, message: str, reason: str = "empty") -> None:
        super().__init__(message)
        self.reason = reason  # as `show --dropped` gives it: "binary", "empty", "secret" and so on


def empty(label: str) -> NotText:
    return NotText(f"{label} is empty: it holds no text.")


def read_text(stream: Stream) -> Iterator[str]:
    """The text in blocks, with every line end as a line feed and no byte-order mark."""
    label, encoding, decided = stream.label, "utf_8", False
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    strays, lines, first, ended = 0, 0, True, False
    while not ended:
        try:
            data = stream.read(BLOCK)
            ended = not data
            # ASCII reads the same in UTF-8 and in every code page, so the first block that is more than that decides.
            if first or not (decided or data.isascii()):
                data += b"" if data.isascii() else stream.read(_SAMPLE)  # its evidence may begin at its very end
                encoding = _encoding(data, label, first)
                decided, first = encoding in _WIDE or not data.isascii(), False
                decoder = codecs.getincrementaldecoder(encoding)("strict" if encoding in _WIDE else "surrogateescape")
                if not encoding.startswith("utf"):
                    message = "%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8."
                    log.warning(message, label, encoding)
            block, found = _without_strays(decoder.decode(data, ended))
        except UnicodeError as error:
            raise Damaged(label, error).after(label, "line", lines) from None
        except Damaged as error:
            raise error.after(label, "line", lines) from None
        block = line_ends.decode(block, ended).replace("\ufeff", "")  # files that were joined keep their marks
        strays, lines = strays + found, lines + block.count("\n")
        if block:
            yield block
    if strays:
        name = codecs.lookup(encoding).name
        log.warning("%s: %d bytes are not valid %s, and were read as Windows-1252.", label, strays, name)


def decode_page(data: bytes, label: str, declared: list[str]) -> str:
    """UTF-8 and UTF-16 outweigh a declaration, which stays as it was when a page is saved again."""
    codec = next(filter(None, map(_legacy_codec, declared)), None)
    if codec and not _is_wide(data) and (data.isascii() or not _is_utf8(data)):
        text = data.decode(codec, "replace")
    else:
        codec = _encoding(data, label)
        text = _without_strays(data.decode(codec, "replace" if codec in _WIDE else "surrogateescape"))[0]
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoding can write."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def _encoding(data: bytes, label: str, at_start: bool = True) -> str:
    """UTF-8 is not put to the library, which takes some short UTF-8 texts for others, and 0.6 ms for each."""
    if at_start and _is_wide(data):
        sample, candidates = data[: min(len(data), _SAMPLE) // 4 * 4] or data, _WIDE
        # It must not end in half of a surrogate pair.
        while len(sample) > 2 and any(0xD8 <= byte <= 0xDB for byte in sample[-2:]):
            sample = sample[:-4] or sample[:2]
    elif _is_utf8(data):
        return "utf_8"
    else:
        sample = _telling_lines(data)
        candidates = _LEGACY if _beyond_ascii(sample) >= _LEAST_EVIDENCE else _WESTERN

    from charset_normalizer import CharsetMatch, from_bytes

    matches = from_bytes(sample, threshold=1, cp_isolation=candidates, preemptive_behaviour=False)
    if not sample or not matches:
        problem = f"{label} is a binary file, or text in an encoding that Stoker cannot tell."
        remedy = "Save it as UTF-8 text, or leave it out."
        if not at_start:  # its start has been taken for text, so it is too late to skip it
            raise StokerError(f"{problem} {remedy}")
        raise NotText(f"{problem} {remedy}", "binary")
    is_short = _beyond_ascii(sample) < 3 * _LEAST_EVIDENCE
    head_starts = {"cp1252": 0.5 if is_short else 0.03, "mac_roman": -0.2}  # by how common they are

    def rank(match: CharsetMatch) -> tuple[int, float, str]:
        name = "cp1252" if "cp1252" in match.could_be_from_charset else match.encoding
        blanks = str(match).count(" ") + str(match).count("\n")  # UTF-16 in the wrong byte order has none
        return -blanks, match.chaos - 0.6 * match.coherence - head_starts.get(name, 0), name

    return min(map(rank, matches))[-1]


def _beyond_ascii(data: bytes) -> int:
    return len(data) - len(data.decode("ascii", "ignore"))


def _is_wide(data: bytes) -> bool:
    """Whether it can only be UTF-16, UTF-32 or binary."""
    start = data[:_SAMPLE]
    return start.count(0) > 1 + len(start) / 100 or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _is_utf8(data: bytes) -> bool:
    """Allowing for a few pasted bytes, and for a character that the end cuts."""
    if data.isascii():
        return True
    text = data.decode(errors="ignore")
    invalid = len(data) - len(text.encode())
    return not invalid or invalid <= len(text) - len(text.encode("ascii", "ignore"))


def _telling_lines(data: bytes) -> bytes:
    """The library looks at a few places only, so it gets just the lines that go beyond ASCII."""
    if len(data) >= BLOCK:  # it may end within a character, and no byte below 0x30 is part of one
        data = data.rstrip(bytes(range(0x30, 0x100))) or data
    return b"\n".join(dict.fromkeys(line for line in data.splitlines() if not line.isascii()))


def _without_strays(text: str) -> tuple[str, int]:
    """A byte that its file's encoding does not allow was pasted in from Windows."""
    if well_formed(text) is text:
        return text, 0
    return _STRAY.subn(lambda stray: stray[0].encode(errors="surrogateescape").decode("cp1252", "replace"), text)


def _legacy_codec(charset: str) -> str | None:
    try:
        name = codecs.lookup(charset.lower().removeprefix("x-").replace("windows-874", "cp874")).name
        plain = rb"<a +b- \u0041>".decode(name, "replace") == r"<a +b- \u0041>"
    except (LookupError, ValueError):
        return None
    return _SUPERSETS.get(name, name) if plain and not name.startswith("utf") else None
