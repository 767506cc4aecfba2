"""The zip files that DOCX, XLSX and EPUB files are, checked before a library is let at them."""

import copy
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO
from xml.parsers import expat

from stoker.corpus.readers.recognition import OLE
from stoker.corpus.unpacking import BLOCK, Damaged, Stream, as_damage, open_zip
from stoker.errors import StokerError

MAX_PART = 2**27  # bytes of a part that is parsed whole
MAX_PART_TAGS = 3_000_000  # a tree takes several hundred bytes for each

_MEDIA = re.compile(r"(^|/)(media|embeddings|fonts)/[^/]*(?<!\.xml)$")
_STREAMED = re.compile(r"xl/(worksheets/[^/]+\.xml|sharedStrings\.xml|calcChain\.xml|pivotCache/.*)")


def encrypted(label: str) -> StokerError:
    return StokerError(f"{label} is encrypted. Save a copy without its password or protection, or leave it out.")


@contextmanager
def open_package(stream: Stream, is_office: bool = True) -> Iterator[zipfile.ZipFile]:
    if stream.head.startswith(OLE):
        if "EncryptedPackage".encode("utf-16-le") in stream.head or len(stream.head) == BLOCK:
            raise encrypted(stream.label)
        raise StokerError(f"{stream.label} is in an old Office format, whatever its name. Save it as DOCX or XLSX.")
    with stream.seekable() as file:
        archive = open_zip(file, stream.label)
        stream.expansion.count(stream.layer + 1, sum(part.file_size for part in archive.infolist()))
        for part in archive.infolist():
            if part.flag_bits & 1:
                raise encrypted(stream.label)
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Damaged(stream.label, f"{part.filename} is compressed in a way that the format does not allow")
            with as_damage(stream.label):
                _check_size(archive, part, stream.label)
                if is_office:
                    with archive.open(part) as content:
                        _refuse_entities(content, stream.label)
        yield archive


def _check_size(archive: zipfile.ZipFile, part: zipfile.ZipInfo, label: str) -> None:
    """Asked for a whole member, zipfile expands it before it looks at the stated size, so that size must be true."""
    one_more = copy.copy(part)
    one_more.file_size += 1
    size, tags, is_markup = 0, 0, False
    with archive.open(one_more) as content:
        while block := content.read(BLOCK):
            is_markup = is_markup or (not size and b"<" in block[:8]) or not _MEDIA.search(part.filename)
            size, tags = size + len(block), tags + block.count(b"<")
            if is_markup and not _STREAMED.fullmatch(part.filename) and (size > MAX_PART or tags > MAX_PART_TAGS):
                raise StokerError(
                    f"{label} is over the limit of {MAX_PART >> 20} MiB and {MAX_PART_TAGS:,} tags for one part of a "
                    "document. Split it, or save it as text."
                )
    if size != part.file_size:
        raise Damaged(label, f"{part.filename} does not have its stated size")


def _refuse_entities(content: IO[bytes], label: str) -> None:
    """Office never declares entities, which can grow without bound or name other files."""

    def refuse(*_: object) -> None:
        raise StokerError(f"{label} declares XML entities, which Office files do not. Save it again, or leave it out.")

    elements: list[str] = []
    parser = expat.ParserCreate()
    parser.EntityDeclHandler = refuse
    parser.StartElementHandler = lambda name, _: elements.append(name)
    try:
        while not elements and (block := content.read(2**14)):
            parser.Parse(block)
    except expat.ExpatError:
        return  # a picture, or damage that the library will report
