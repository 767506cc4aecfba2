"""From files to documents: `scan` is the cheap serial half, and `extract` the half that can run anywhere."""

from stoker.corpus.decoding import NotText
from stoker.corpus.readers.formats import extract, scan
from stoker.corpus.readers.raw import Document, Raw
from stoker.corpus.readers.serial import read_documents
from stoker.corpus.readers.text import in_pieces

__all__ = ["Document", "NotText", "Raw", "extract", "in_pieces", "read_documents", "scan"]
