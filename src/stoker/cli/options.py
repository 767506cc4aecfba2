"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE...", help="Text or JSON Lines, plain or compressed: files, folders or globs."),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a checkpoint, a Hugging Face folder or a hub name.")
]
Val = Annotated[
    list[str] | None,
    Option(metavar="SOURCE", help="Validation text. By default some of the source is held out."),
]
TokenizerKind = Annotated[str | None, Option(metavar="bpe|char", help="The kind of tokenizer to train.")]
VocabSize = Annotated[str | None, Option(metavar="N", help="The size of a BPE vocabulary.")]
TextField = Annotated[str | None, Option(metavar="NAME", help="The JSON field that holds the text.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda|cuda:N|mps", help="Where to run.")]
Precision = Annotated[
    str | None, Option(metavar="auto|fp32|bf16|fp16|fp8", help="By default bf16 on a GPU. fp8 is only for training.")
]
Kernels = Annotated[
    str | None,
    Option(metavar="auto|own|reference", help="The fastest, Stoker's own throughout, or PyTorch's."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, as in optimizer.lr=0.01.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes the random choices.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
