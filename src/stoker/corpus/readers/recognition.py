"""Which format of records or documents a stream is in: by its content where that is sure, or else by its name."""

import re

from stoker.corpus.unpacking import Stream

OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # the container of old Office files, and of encrypted new ones

# An Office file is a zip file whose members lie in a folder that tells its kind.
_OFFICE = rb"PK\x03\x04.{26}(?=\[Content_Types]|_rels/|docProps/|customXml/|%b/)(.*?PK\x03\x04.{26})??%b/"
_CONTENTS = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0\0|FEA1\0\0\0\0|\xff\xff\xff\xff..[\0-\x0f]\0[\x04-\x20]\0\0\0",
    "pdf": rb"(\xef\xbb\xbf)?\s{0,99}%PDF-\d\.\d\s*[\r\n%]",
    "rtf": rb"(\xef\xbb\xbf)?\s{0,99}\{\\(rtf1|pard ?\\)",  # pandoc writes paragraphs with no header
    "epub": rb"PK\x03\x04.{26}mimetype.{0,64}?application/epub\+zip",
    "docx": _OFFICE % (b"word", b"word"),
    "xlsx": _OFFICE % (b"xl", b"xl"),
    "pptx": _OFFICE % (b"ppt", b"ppt"),
    "opendocument": rb"PK\x03\x04.{26}mimetype.{0,64}?application/vnd\.oasis",
    "notebook": rb'\s*\{\s*"cells"\s*:\s*\[\s*\{.{0,999}?"cell_type"',
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _CONTENTS.items()}
_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines"], "json"),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], "arrow"),
    **dict.fromkeys([".docx", ".docm", ".dotx"], "docx"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    ".parquet": "parquet",
    ".pdf": "pdf",
    ".epub": "epub",
    ".ipynb": "notebook",
}


def format_of(stream: Stream) -> str | None:
    if not stream.head:
        return None
    for name, pattern in _PATTERNS.items():
        if pattern.match(stream.head):
            return name
    if stream.name.rpartition("/")[2].startswith("~$"):  # Office's lock file for a document that is open
        return None
    return _SUFFIXES.get(stream.suffix)
