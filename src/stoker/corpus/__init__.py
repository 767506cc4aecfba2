"""Find the user's files, read them as documents, clean and deduplicate them, and split off validation text."""

from stoker.corpus.pipeline import Corpus, Inputs, Origin, select
from stoker.corpus.readers import Markers, read_documents, read_items, read_rows
from stoker.corpus.selection import DropReason, Piece, Selection, Share
from stoker.corpus.settings import CleaningSettings, FieldSettings
from stoker.corpus.sources import (
    Location,
    Source,
    SourceFile,
    Sources,
    as_paths,
    check_outside,
    find_files,
    fingerprint,
    local_path,
    shown,
)
from stoker.corpus.tasks import Tasks, Workers

__all__ = [
    "CleaningSettings",
    "Corpus",
    "DropReason",
    "FieldSettings",
    "Inputs",
    "Location",
    "Markers",
    "Origin",
    "Piece",
    "Selection",
    "Share",
    "Source",
    "SourceFile",
    "Sources",
    "Tasks",
    "Workers",
    "as_paths",
    "check_outside",
    "find_files",
    "fingerprint",
    "local_path",
    "read_documents",
    "read_items",
    "read_rows",
    "select",
    "shown",
]
