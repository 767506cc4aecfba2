"""The one door to the formats whose files are documents with a layout of their own."""

from collections.abc import Iterator

from stoker.corpus.readers.raw import Raw
from stoker.corpus.unpacking import Stream


def scan_document(stream: Stream) -> Iterator[Raw] | None:
    """None if the stream is in none of these formats."""
    return None
