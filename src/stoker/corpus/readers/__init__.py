"""From files to documents and examples: `scan` is the cheap serial half, and `extract` can run anywhere."""

from stoker.corpus.decoding import NotText
from stoker.corpus.readers.formats import extract, scan, scan_every_string
from stoker.corpus.readers.markers import Markers
from stoker.corpus.readers.raw import Document, Dropped, Item, Raw
from stoker.corpus.readers.records import read_rows
from stoker.corpus.readers.serial import read_documents, read_items
from stoker.corpus.readers.text import in_pieces

__all__ = [
    "Document",
    "Dropped",
    "Item",
    "Markers",
    "NotText",
    "Raw",
    "extract",
    "in_pieces",
    "read_documents",
    "read_items",
    "read_rows",
    "scan",
    "scan_every_string",
]
