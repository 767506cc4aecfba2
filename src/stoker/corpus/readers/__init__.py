"""From files to documents: `scan` is the cheap serial half, and `extract` the half that can run anywhere."""

from collections.abc import Iterator

from stoker.corpus.decoding import NotText
from stoker.corpus.readers.legacy import _documents, read_documents
from stoker.corpus.readers.raw import Document, Raw
from stoker.corpus.sources import SourceFile

__all__ = ["Document", "NotText", "Raw", "extract", "read_documents", "scan"]


def scan(file: SourceFile, text_field: str | None = None, every_field: bool = False) -> Iterator[Raw]:
    try:
        for number, blocks in enumerate(_documents(file.path, text_field), 1):
            yield Raw("text", "".join(blocks), {"id": f"{file.name}:{number}"})
    except NotText as error:
        if file.named:
            raise
        yield Raw("skipped", "", {"id": file.name, "reason": "binary", "message": str(error)})


def extract(raw: Raw) -> Iterator[Document]:
    if raw.kind != "skipped":
        yield Document(raw.meta["id"], raw.payload, raw.meta.get("piece"))
