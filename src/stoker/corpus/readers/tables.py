"""To be deleted once `scaling.sheet` imports from `records`."""

from stoker.corpus.readers.records import open_tables

__all__ = ["open_tables"]
