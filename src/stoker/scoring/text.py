"""Moved."""

from stoker.scoring.perplexity import Score, Windows, check_context, english_sample, read_text  # noqa: F401
