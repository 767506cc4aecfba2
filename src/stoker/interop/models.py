"""Moved."""

# ruff: noqa
from stoker.interop.loading import merged, open_model, reopening
