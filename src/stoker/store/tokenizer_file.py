"""A tokenizer inside a stored folder: its file, and the ids that the manifest keeps beside it."""

from collections.abc import Mapping
from pathlib import Path

from stoker.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> dict[str, int | None]:
    """Returns the entry for the manifest."""
    (folder / TOKENIZER).write_text(tokenizer.definition, encoding="utf-8")
    return {"begin_id": tokenizer.begin_id, "end_id": tokenizer.end_id}


def read_tokenizer(folder: Path, entry: Mapping[str, int | None]) -> Tokenizer:
    return Tokenizer((folder / TOKENIZER).read_text(encoding="utf-8"), entry["begin_id"], entry["end_id"])
