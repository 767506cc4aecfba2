"""`stoker export`."""

import json
from typing import Annotated

from typer import Option

import stoker
from stoker.cli import options as shared


def export(
    model: shared.Model,
    out: Annotated[str, Option(metavar="PATH", help="The folder or .gguf file to write.")],
    file_format: Annotated[
        str,
        Option(
            "--format",
            metavar="hf|peft|stoker",
            help="A Hugging Face folder, an adapter in peft's format, or Stoker's own folder.",
        ),
    ] = "hf",
    as_json: shared.Json = False,
) -> None:
    """Write a model as a folder that transformers loads."""
    path = stoker.export(model, out, format=file_format)
    print(json.dumps({"path": str(path), "format": file_format}) if as_json else f"Exported to {path}.")
