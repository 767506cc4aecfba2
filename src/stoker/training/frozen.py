"""Moved."""

# ruff: noqa
from stoker.training.pretrained import with_stored_base as kept_base
