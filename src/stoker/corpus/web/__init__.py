"""What `--clean web` adds: language identification, the Gopher, C4 and FineWeb rules, and masking of addresses."""

from stoker.corpus.web.gopher import TOO_LONG
from stoker.corpus.web.language import check_languages
from stoker.corpus.web.rules import filter_document

__all__ = ["TOO_LONG", "check_languages", "filter_document"]
