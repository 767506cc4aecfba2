"""The JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from stoker.errors import StokerError

Record = dict[str, Any]

CONFIG, GENERATION = "config.json", "generation_config.json"


def read_json(path: Path, optional: bool = False) -> Record:
    """An `optional` file may be absent, but not damaged: a model that lost its stop tokens would seem to work."""
    if optional and not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StokerError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(record, dict):
        raise StokerError(f"{path} does not hold a JSON object.")
    return record


def write_json(path: Path, record: Record) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
