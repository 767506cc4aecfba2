"""The formats whose files are documents with a layout of their own: PDF, DOCX, EPUB, RTF and notebooks."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from stoker.corpus.decoding import NotText, decode_page, empty, joined_surrogates, read_text
from stoker.corpus.readers import markup
from stoker.corpus.readers.json_tables import parse_values
from stoker.corpus.readers.package import encrypted, open_package
from stoker.corpus.readers.pdf import pdf_text
from stoker.corpus.readers.raw import Document, Raw
from stoker.corpus.readers.recognition import OLE, format_of
from stoker.corpus.readers.text import in_pieces
from stoker.corpus.readers.word import docx_text
from stoker.corpus.unpacking import Damaged, Stream, as_damage
from stoker.errors import StokerError
from stoker.records.values import well_formed

MAX_DOCUMENT = 2**28  # bytes of a PDF, RTF or notebook file, which is held in memory

_NOT_READ = {
    (".doc", ".dot"): ("an old Word document", "DOCX"),
    (".odt", ".ott", ".pages", ".wpd"): ("a word processor's document", "DOCX"),
    (".xls", ".xlsb", ".ods", ".numbers"): ("a workbook", "XLSX or CSV"),
    (".ppt", ".pptx", ".pps", ".ppsx", ".odp", ".key"): ("a presentation", "PDF"),
    (".mobi", ".azw", ".azw3", ".djvu"): ("an e-book", "EPUB or PDF"),
}
_RTF_MARKS = re.compile(r"\\[\\{}]|\{(\\\*)?\\footnote\b|[{}]")
_RTF_BINARY = re.compile(rb"\\bin(?<!\\\\bin)(?![a-z])(\d{0,10}) ?")
_RTF_EXPONENT = re.compile(r"(\\super(?:\\[a-z]+-?\d*)*+)\s+(?=-?\d)")
_PICTURE_DATA = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")


def scan_document(stream: Stream) -> Iterator[Raw] | None:
    """None if the stream is in none of these formats. A file is one document."""
    kind = format_of(stream)
    match kind:
        case "pdf":
            text = pdf_text(_whole(stream), stream)
        case "docx":
            text = docx_text(stream)
        case "epub":
            text = _epub_text(stream)
        case "rtf":
            text = _rtf_text(stream)
        case "notebook":
            text = _notebook_text(stream)
        case _:
            _refuse_other_formats(stream, kind)
            return None
    if not text.strip():
        raise empty(stream.label)
    pieces = in_pieces(Document(stream.name, well_formed(text.strip("\n").rstrip()) + "\n"))
    return (Raw("text", piece.text, {"id": stream.name, "piece": piece.piece}) for piece in pieces)


def _refuse_other_formats(stream: Stream, kind: str | None) -> None:
    if kind not in (None, "pptx", "opendocument") or b"\0" not in stream.head[:1024]:  # a .dot or .key may be text
        return
    described = next((text for suffixes, text in _NOT_READ.items() if stream.suffix in suffixes), None)
    if described or kind or stream.head.startswith(OLE):
        what, remedy = described or ("an office document", "DOCX, XLSX or PDF")
        raise NotText(f"{stream.label} is {what} in a format that Stoker does not read. Save it as {remedy}.", "binary")


def _check_size(size: int, label: str) -> None:
    if size > MAX_DOCUMENT:
        raise StokerError(
            f"{label} is over the limit of {MAX_DOCUMENT >> 20} MiB for a document. Split it, or save it as text."
        )


def _whole(stream: Stream) -> bytes:
    _check_size(0 if stream.layer else stream.file.size, stream.label)
    data = stream.read(MAX_DOCUMENT + 1)
    stream.raise_damage()
    _check_size(len(data), stream.label)
    return data


def _epub_text(stream: Stream) -> str:
    """The chapters in reading order, without the table of contents."""
    with open_package(stream, is_office=False) as book, as_damage(stream.label):
        contents = _xml(book, "META-INF/container.xml").find(".//{*}rootfile").attrib["full-path"]
        package = _xml(book, contents)
        items = {item.get("id"): item for item in package.iterfind("{*}manifest/{*}item")}
        locked = set()  # fonts alone are often scrambled
        if "META-INF/encryption.xml" in book.namelist():
            references = _xml(book, "META-INF/encryption.xml").iterfind(".//{*}CipherReference")
            locked = {unquote(reference.get("URI", "")) for reference in references}
        chapters: dict[str, str] = {}
        for entry in package.iterfind("{*}spine/{*}itemref"):
            item = items[entry.get("idref")]
            path = posixpath.normpath(posixpath.join(posixpath.dirname(contents), unquote(item.attrib["href"])))
            if path in locked:
                raise encrypted(stream.label)
            is_text = "html" in item.get("media-type", "html") and "nav" not in item.get("properties", "").split()
            if is_text and path not in chapters:
                page = markup.parse(decode_page(book.read(path), f"{stream.label}/{path}", []))
                chapters[path] = markup.to_text(page, gap="\n\n")
    return "\n\n".join(filter(None, chapters.values()))


def _xml(book: zipfile.ZipFile, path: str) -> Any:
    from lxml import etree

    return etree.fromstring(book.read(path), etree.XMLParser(resolve_entities=False, no_network=True))


def _rtf_text(stream: Stream) -> str:
    from striprtf.striprtf import rtf_to_text

    data = _without_binary(_whole(stream))
    if bytes(4) in data.rstrip(b"\0\r\n "):
        raise Damaged(stream.label, "a part of it is zeros")
    if b"{\\rtf1" not in data[:128]:
        data = b"{\\rtf1 " + data + b"}"
    page = re.search(rb"\\ansicpg(\d+)", data[:1024])
    source = decode_page(data, stream.label, [f"cp{int(page[1])}"] if page else [])
    source = _RTF_EXPONENT.sub(r"\1 ^", _with_footnotes_last(source, stream.label))
    # With no space here, striprtf adds a link's address, and takes all up to the line's last link for that address.
    source = source.replace("\\fldinst{", "\\fldinst {")
    with as_damage(stream.label):
        text = rtf_to_text(source, errors="replace")
    return joined_surrogates(text).replace("\0", "")


def _without_binary(rtf: bytes) -> bytes:
    """A picture may be raw bytes after their count, with braces among them."""
    kept, at = [], 0
    while mark := _RTF_BINARY.search(rtf, at):
        kept.append(rtf[at : mark.start()])
        at = mark.end() + int(mark[1] or 0)
    return b"".join([*kept, rtf[at:]])


def _with_footnotes_last(source: str, label: str) -> str:
    """RTF with its footnotes as closing paragraphs, since striprtf would leave them out."""
    groups: list[re.Match[str]] = []
    footnotes: list[str] = []
    for mark in _RTF_MARKS.finditer(source):
        if mark[0].startswith("{"):
            groups.append(mark)
        elif mark[0] == "}" and groups:
            opening = groups.pop()
            if not groups:
                return source[: mark.start()] + "".join(footnotes) + source[mark.start() :]
            if opening[0] != "{" and len(groups) < 10:  # nested ones would be copied again and again
                footnotes.append("\\par{" + source[opening.end() : mark.end()].lstrip())
    raise Damaged(label, "it has no closing brace")


def _notebook_text(stream: Stream) -> str:
    """The cells' own text, as Markdown. Their outputs are no one's writing."""
    blocks, size = [], 0
    for block in read_text(stream):
        blocks.append(block)
        size += len(block)
        _check_size(size, stream.label)
    try:
        values = parse_values("".join(blocks), stream.label, lambda _: True)
    except StokerError as error:
        raise Damaged(stream.label, str(error).removeprefix(f"{stream.label}, ").partition(". Repair")[0]) from None
    if not values:
        return ""
    try:
        notebook, about = values[0], values[0].get("metadata", {})
        language = about.get("language_info", {}).get("name") or about.get("kernelspec", {}).get("language", "")
        sheets = notebook.get("worksheets", [notebook])  # before version 4
        texts = []
        for cell in (cell for sheet in sheets for cell in sheet["cells"]):
            text = _PICTURE_DATA.sub("", "".join(cell.get("source") or cell.get("input") or "")).strip("\n").rstrip()
            if text:
                texts.append(f"```{language}\n{text}\n```" if cell["cell_type"] == "code" else text)
    except (AttributeError, KeyError, TypeError):
        raise Damaged(stream.label, "it does not have a notebook's cells") from None
    return "\n\n".join(texts).replace("\r\n", "\n")
