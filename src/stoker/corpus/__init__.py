"""Find the user's files, read them as documents, clean and deduplicate them, and split off validation text.

Every command names sources, and few read them, so the readers load on first use. The stages are in `pipeline`.
"""

from typing import TYPE_CHECKING

from stoker.corpus.settings import CleaningSettings, FieldSettings
from stoker.corpus.sources import (
    Inputs,
    Location,
    Origin,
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
from stoker.startup import lazy_names

if TYPE_CHECKING:
    from stoker.corpus.readers import Markers, read_documents, read_items, read_rows
else:
    __getattr__ = lazy_names(
        __name__, {"Markers": "readers", "read_documents": "readers", "read_items": "readers", "read_rows": "readers"}
    )

__all__ = [
    "CleaningSettings",
    "FieldSettings",
    "Inputs",
    "Location",
    "Markers",
    "Origin",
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
    "shown",
]
