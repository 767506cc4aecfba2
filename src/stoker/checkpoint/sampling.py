"""Moved."""

# ruff: noqa
from stoker.checkpoint.bundle import sampler_defaults
