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
        str | None,
        Option(
            "--format",
            metavar="hf|gguf|peft|stoker",
            help="A Hugging Face folder, a file for llama.cpp, an adapter in peft's format, or Stoker's own folder. "
            "By default gguf if PATH ends in .gguf, and otherwise hf.",
        ),
    ] = None,
    matrices: Annotated[
        str | None,
        Option(
            "--type",
            metavar="f16|bf16|q8_0|q4_0|f32",
            help="For gguf: the type of the matrices. By default f16, and a quantised model keeps its own codes. "
            "For hf: f32 or bf16. By default the model's own precision, or that of a LoRA's base.",
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a model for transformers and vLLM, or for llama.cpp and Ollama."""
    from stoker.interop.exporting import format_of

    file_format = format_of(out, file_format)
    path = stoker.export(model, out, format=file_format, type=matrices)
    print(json.dumps({"path": str(path), "format": file_format}) if as_json else f"Exported to {path}.")
