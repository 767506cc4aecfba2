"""Web pages: from their bytes to their markup, within limits."""

import re
from collections.abc import Iterator

from stoker.corpus.decoding import decode_page, empty
from stoker.corpus.readers.article import main_text as main_text
from stoker.corpus.readers.raw import Raw
from stoker.corpus.unpacking import BLOCK, Stream
from stoker.errors import StokerError

MAX_PAGE = 2**23  # bytes
MAX_TAGS = 200_000  # extraction copies the tree several times

_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--.{0,999}?-->\s*)?<(!doctype html|html)", re.I | re.S)
_CHARSET = re.compile(rb"""<(?:meta\s[^>]{0,200}?charset|\?xml\s[^>]{0,50}?encoding)\s*=\s*["']?([\w-]+)""", re.I)
_HEADER_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w-]+)""", re.I)


def looks_like_page(head: bytes) -> bool:
    return bool(_START.match(head))


def scan_html(stream: Stream) -> Iterator[Raw]:
    data = stream.read(MAX_PAGE + BLOCK)
    stream.raise_damage()
    yield page(data, stream.name, stream.label)


def page(data: bytes, name: str, label: str, content_type: str = "") -> Raw:
    check_page(len(data), data.count(b"<"), label)
    declared = header_charsets(content_type) + [charset.decode() for charset in _CHARSET.findall(data[: 2**16])]
    text = decode_page(data, label, declared)
    if not text.strip():
        raise empty(label)
    return Raw("html", text, {"id": name})


def header_charsets(content_type: str) -> list[str]:
    return _HEADER_CHARSET.findall(content_type)


def check_page(size: int, tags: int, label: str) -> None:
    if size > MAX_PAGE or tags > MAX_TAGS:
        raise StokerError(
            f"{label} is over the limit of {MAX_PAGE >> 20} MiB and {MAX_TAGS:,} tags for a page. "
            "Save it as text, or leave it out."
        )
