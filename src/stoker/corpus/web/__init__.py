"""What `--clean web` adds: language identification, the Gopher, C4 and FineWeb rules, and masking of addresses."""

from stoker.corpus.web.language import check_languages
from stoker.corpus.web.quality import TOO_LONG
from stoker.corpus.web.screening import Verdict, screen

__all__ = ["TOO_LONG", "Verdict", "check_languages", "screen"]
