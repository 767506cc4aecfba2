"""Moved."""

from stoker.training.methods.forgetting import DOMAIN  # noqa: F401
