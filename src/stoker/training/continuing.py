"""Moved."""

# ruff: noqa
from stoker.training.pretrained import Continuation
