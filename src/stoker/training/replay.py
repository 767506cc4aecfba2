"""Moved."""

from stoker.training.data_source import replay_data as replayed  # noqa: F401
