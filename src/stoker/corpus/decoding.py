"""From bytes to text: encodings and line ends."""

import codecs
import io
import re
from collections.abc import Iterator

from stoker.corpus.unpacking import BLOCK, Damaged, Stream
from stoker.errors import StokerError
from stoker.messages import log

_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Pages that declare these are written in their supersets, as browsers know.
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "iso8859-9": "cp1254", "tis-620": "cp874"}
_SUPERSETS |= {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
_CONTROL = bytes([*range(0x08), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_STRAY = re.compile("[\udc80-\udcff]")  # how `surrogateescape` keeps a byte that it cannot decode
_STRAY_AS_WINDOWS = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(0x80, 0x100)}
_SURROGATE = re.compile("[\ud800-\udfff]")


class NotText(StokerError):
    """A file that holds no text. It is an error if the user named it, and is skipped in a folder."""

    def __init__(self, message: str, reason: str = "empty") -> None:
        super().__init__(message)
        self.reason = reason  # "binary", "empty" or "no text field"


def empty(label: str) -> NotText:
    return NotText(f"{label} is empty: it holds no text.")


def read_text(stream: Stream) -> Iterator[str]:
    """The text in blocks, with every line end as a line feed and no byte-order mark."""
    label = stream.label
    encoding, guessed = _encoding(stream.head, label)
    if guessed:
        log.warning("%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8.", label, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    strays, lines, ended = 0, 0, False
    while not ended:
        try:
            data, state = stream.read(BLOCK), decoder.getstate()
            ended = not data
            try:
                block = decoder.decode(data, ended)
            except UnicodeError:
                if encoding.startswith(("utf-16", "utf-32")):
                    raise
                decoder.setstate(state)
                decoder.errors = "surrogateescape"
                block = decoder.decode(data, ended)
                decoder.errors = "strict"
                strays += len(_STRAY.findall(block))
                block = block.translate(_STRAY_AS_WINDOWS)
        except UnicodeError as error:
            raise Damaged(label, error).after(label, "line", lines) from None
        except Damaged as error:
            raise error.after(label, "line", lines) from None
        block = line_ends.decode(block, ended).replace("\ufeff", "")  # files that were joined keep their marks
        lines += block.count("\n")
        if block:
            yield block
    if strays:
        log.warning("%s: %d bytes are not valid %s, and were read as Windows-1252.", label, strays, encoding)


def decode_page(data: bytes, label: str, declared: list[str]) -> str:
    """A mark or valid UTF-8 outweighs a declaration, which stays as it was when a page is saved again."""
    encoding = None
    if not data.startswith(tuple(_MARKS)) and not _looks_binary(data) and (data.isascii() or not _is_utf8(data)):
        encoding = next(filter(None, map(_legacy_codec, declared)), None)
    encoding = encoding or _encoding(data[:BLOCK], label)[0]
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    if _STRAY.search(text):
        text = text.translate(_STRAY_AS_WINDOWS)
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoding can write."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def _legacy_codec(charset: str) -> str | None:
    try:
        name = codecs.lookup(charset.lower().removeprefix("x-").replace("windows-874", "cp874")).name
        plain = rb"<a +b- \u0041>".decode(name, "replace") == r"<a +b- \u0041>"
    except (LookupError, ValueError):
        return None
    return _SUPERSETS.get(name, name) if plain and not name.startswith("utf") else None


def _controls(data: bytes) -> int:
    return len(data) - len(data.translate(None, _CONTROL))


def _looks_binary(head: bytes) -> bool:
    return head.startswith((b"%PDF-", b"PK\x03\x04")) or _controls(head) > 0.02 * len(head)


def _is_utf8(head: bytes) -> bool:
    """Allowing for a few pasted bytes, and for a character that the end of the head cuts."""
    ended = len(head) != BLOCK
    try:
        codecs.utf_8_decode(head, "strict", ended)
    except UnicodeError:
        text = codecs.utf_8_decode(head, "surrogateescape", ended)[0]
        return 2 * len(_STRAY.findall(text)) <= len(text) - len(text.encode("ascii", "ignore"))
    return True


def _encoding(head: bytes, label: str) -> tuple[str, bool]:
    """The encoding, and whether it is a guess."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, False
    if _looks_binary(head):
        return _unmarked_utf16(head, label), False
    return ("utf-8", False) if _is_utf8(head) else (_legacy_encoding(head, label), True)


def _unmarked_utf16(head: bytes, label: str) -> str:
    """In UTF-16, the zero bytes of spaces and Latin letters all fall on one side of each pair."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(20 * min(even, odd), len(head) // 40):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        text = head.decode(encoding, "replace")
        if any(blank in text for blank in " \n") and not _controls(text.encode()):
            return encoding
    raise NotText(f"{label} is a binary file, not text. Save it as text, or leave it out.", "binary")


def _legacy_encoding(head: bytes, label: str) -> str:
    import charset_normalizer

    # Accented letters stand alone among plain ones. Other scripts come in runs.
    runs = re.findall(rb"[\x80-\xff]+", head)
    accents = sum(map(len, runs)) < 1.7 * len(runs)
    candidates = ["cp1252", "cp1250", "cp1254", "cp1257", "mac_roman"] if accents else None
    guesses = charset_normalizer.from_bytes(head[: head.rfind(b"\n") + 1 or None], cp_isolation=candidates)
    best = guesses.best()
    if accents and (best is None or len(runs) < 20):
        return "cp1252"  # too little to tell the Latin code pages apart
    if best is None:
        raise NotText(f"{label} is binary, or in an encoding that Stoker cannot tell. Save it as UTF-8.", "binary")
    western = any("cp1252" in guess.could_be_from_charset and guess.chaos <= best.chaos for guess in guesses)
    return "cp1252" if accents and western else best.encoding
