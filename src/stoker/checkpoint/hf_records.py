"""Moved."""

# ruff: noqa
from stoker.tokenizer.huggingface import CONFIG, GENERATION, read_json
