"""A tokenizer inside a stored folder: its file, and what the manifest keeps beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.tokenizer import Tokenizer
from stoker.tokenizer.huggingface import TOKENIZER

_OPTIONAL = ("stop_ids", "chat_template", "named_tokens")


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the entry for the manifest."""
    (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
    optional = {key: getattr(tokenizer, key) for key in _OPTIONAL}
    optional["stop_ids"] = sorted(tokenizer.stop_ids - {tokenizer.end_id})
    return {"begin_id": tokenizer.begin_id, "end_id": tokenizer.end_id} | {k: v for k, v in optional.items() if v}


def read_tokenizer(folder: Path, entry: Mapping[str, Any]) -> Tokenizer:
    definition = (folder / TOKENIZER).read_text(encoding="utf-8")
    optional = {key: entry[key] for key in _OPTIONAL if key in entry}
    return Tokenizer(definition, entry["begin_id"], entry["end_id"], **optional)
