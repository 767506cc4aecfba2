"""Moved."""

# ruff: noqa
from stoker.tokenizer.huggingface import USUAL_FILES, read_model_tokenizer
