"""Moved."""

from stoker.messages import with_progress as counted  # noqa: F401
