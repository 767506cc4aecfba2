"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from stoker.errors import StokerError
from stoker.messages import log

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = {".gz", ".xz", ".bz2", ".zst", ".zstd"}
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(rb"[\x00-\x07\x0e-\x19\x1c-\x1f]")
_STRAY = re.compile("[\udc80-\udcff]")  # how `surrogateescape` keeps a byte that it cannot decode
_STRAY_AS_WINDOWS = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(0x80, 0x100)}
_BLOCK = 2**20


class NotText(StokerError):
    """A file that holds no text. It is an error if the user named it, and is skipped in a folder."""


def read_text(path: Path) -> Iterator[str]:
    """The text in blocks, with every line end as a line feed and no byte-order mark."""
    strays = 0
    try:
        with _open(path) as stream:
            encoding = _encoding(stream.read(_BLOCK), path)
            stream.seek(0)
            errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
            text = io.TextIOWrapper(stream, encoding, errors)
            while block := text.read(_BLOCK):
                if not block.isascii() and _STRAY.search(block):
                    strays += len(_STRAY.findall(block))
                    block = block.translate(_STRAY_AS_WINDOWS)
                yield block.replace("\ufeff", "")  # files that were joined keep their marks
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise StokerError(f"Cannot read {path}: {error.strerror}.") from None
        raise StokerError(f"{path} is damaged or cut off ({error}). Replace it or leave it out.") from None
    if strays:
        log.warning("%s: %d bytes are not valid %s, and were read as Windows-1252.", path, strays, encoding)


def _open(path: Path) -> Any:
    with path.open("rb") as stream:
        start = stream.read(10)
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), open)(path, "rb")


def _encoding(head: bytes, path: Path) -> str:
    if head[257:262] == b"ustar" or head.startswith(b"PK\x03\x04"):
        raise NotText(f"{path} is an archive or another binary file, not text. Unpack it, or save it as text.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith(b"%PDF-") or len(_CONTROL.findall(head)) > 0.02 * len(head):
        return _unmarked_utf16(head, path)
    text = head.decode("utf-8", "surrogateescape")[: -3 if len(head) == _BLOCK else None]
    strays = len(_STRAY.findall(text))
    if 2 * strays <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"  # perhaps with a few pasted bytes
    encoding = _legacy_encoding(head, path)
    log.warning("%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return encoding


def _unmarked_utf16(head: bytes, path: Path) -> str:
    """In UTF-16, the zero bytes of spaces and Latin letters all fall on one side of each pair."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(20 * min(even, odd), len(head) // 40):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        text = head.decode(encoding, "replace")
        if any(blank in text for blank in " \n") and not _CONTROL.search(text.encode()):
            return encoding
    raise NotText(f"{path} is a binary file, not text. Stoker reads text and JSON Lines, plain or compressed.")


def _legacy_encoding(head: bytes, path: Path) -> str:
    # Accented letters stand alone among plain ones. Other scripts come in runs.
    runs = re.findall(rb"[\x80-\xff]+", head)
    accents = sum(map(len, runs)) < 1.7 * len(runs)
    candidates = ["cp1252", "cp1250", "cp1254", "cp1257", "mac_roman"] if accents else None
    guesses = charset_normalizer.from_bytes(head[: head.rfind(b"\n") + 1 or None], cp_isolation=candidates)
    best = guesses.best()
    if accents and (best is None or len(runs) < 20):
        return "cp1252"  # too little to tell the Latin code pages apart
    if best is None:
        raise NotText(f"{path} is binary, or in an encoding that Stoker cannot tell. Save it as UTF-8.")
    western = any("cp1252" in guess.could_be_from_charset and guess.chaos <= best.chaos for guess in guesses)
    return "cp1252" if accents and western else best.encoding
