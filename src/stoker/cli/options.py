"""Arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option


class SourcePath(str):
    """From Python, a list of sentences is text to train on. On the command line, every word is a path."""

    def __fspath__(self) -> str:
        return str(self)


Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE...",
        parser=SourcePath,
        help="Files, folders, globs or URLs. SOURCE@0.3 gives one a share of the mix.",
    ),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a checkpoint, a Hugging Face folder or a hub name.")
]
Val = Annotated[
    list[str] | None,
    Option(metavar="SOURCE", parser=SourcePath, help="Validation text. By default some of the source is held out."),
]
TokenizerKind = Annotated[
    str | None, Option(metavar="bpe|unigram|char|MODEL", help="A kind of tokenizer to train, or one to reuse.")
]
VocabSize = Annotated[str | None, Option(metavar="N", help="The size of the vocabulary to train.")]
NewTokens = Annotated[str | None, Option(metavar="N", help="Add this many tokens to a model's vocabulary.")]
TextField = Annotated[str | None, Option(metavar="NAME", help="The field or column that holds the text.")]
Fields = Annotated[
    list[str] | None,
    Option("--field", metavar="ROLE=NAME", help="Give a field a role, such as prompt, context or response."),
]
IgnoreFields = Annotated[list[str] | None, Option("--ignore-field", metavar="NAME", help="A field to leave unread.")]
Clean = Annotated[
    str | None, Option(metavar="none|basic|web", help="basic, the default, repairs encodings and drops duplicates.")
]
Language = Annotated[str | None, Option(metavar="en,de|any", help="The languages that --clean web keeps (en).")]
Repeats = Annotated[
    int | None, Option(metavar="BYTES", help="Remove repeated passages of this length or more. 200 is usual.")
]
Quality = Annotated[
    list[str] | None, Option(metavar="SOURCE", parser=SourcePath, help="Good examples. Favour documents like them.")
]
Exclude = Annotated[
    list[str] | None, Option(metavar="SOURCE", parser=SourcePath, help="An evaluation set to keep out of training.")
]
Workers = Annotated[int | None, Option(metavar="N", help="Processes that prepare text. By default one for each core.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to prepare text on.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda|cuda:N|mps", help="Where to run.")]
Precision = Annotated[
    str | None, Option(metavar="auto|fp32|bf16|fp16|fp8", help="By default bf16 on a GPU. fp8 is only for training.")
]
Kernels = Annotated[
    str | None,
    Option(metavar="auto|own|reference", help="The fastest, Stoker's own throughout, or PyTorch's."),
]
Draft = Annotated[
    str | None, Option(metavar="MODEL|lookup", help="Speculate with a small model, or by looking up the prompt.")
]
ChatTemplate = Annotated[
    str | None, Option(metavar="FILE", help="A Jinja template, or a tokenizer_config.json, in place of the model's.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, as in optimizer.lr=0.01.")
]
Plugins = Annotated[
    list[str] | None, Option("--plugin", metavar="FILE.py", help="Run this file first, to register its own parts.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes the random choices.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def given(**values: Any) -> dict[str, Any]:
    """The flags that the user set, so that the Python API's defaults hold for the rest."""
    return {name: value for name, value in values.items() if value is not None}
