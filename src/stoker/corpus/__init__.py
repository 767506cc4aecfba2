"""Find the user's files, read them as documents, and split off validation text."""

from stoker.corpus.readers import read_documents
from stoker.corpus.sources import (
    Source,
    SourceFile,
    Sources,
    as_paths,
    check_outside,
    find_files,
    fingerprint,
    local_path,
)
from stoker.corpus.split import Split, overlap, split_against, split_spool
from stoker.corpus.spool import Span, Spool

__all__ = [
    "Source",
    "SourceFile",
    "Sources",
    "Span",
    "Split",
    "Spool",
    "as_paths",
    "check_outside",
    "find_files",
    "fingerprint",
    "local_path",
    "overlap",
    "read_documents",
    "split_against",
    "split_spool",
]
