"""Noticing that a run has gone wrong, and rolling it back."""
