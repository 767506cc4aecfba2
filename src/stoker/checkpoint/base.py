"""Moved."""

# ruff: noqa
from stoker.checkpoint.bundle import link_base
