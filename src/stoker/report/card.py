"""What the page says of the data that a run trained on: its card, its settings, its epochs and its validation text."""

from collections.abc import Sequence
from typing import Any

import xxhash
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from stoker.config import flatten
from stoker.errors import StokerError
from stoker.report.history import History, PreparedData
from stoker.report.words import Table, significant


def data_card(run: History) -> tuple[list[Table], str]:
    """Return the tables, or the reason why there are none. They are read from the Markdown card, so the two agree."""
    data = run.data
    if not isinstance(data, PreparedData):
        return [], data
    if "card" not in data.manifest:
        return [], f"The data in {data.folder} has no card."

    from stoker.data.card import as_markdown

    markdown = as_markdown(data.manifest["card"], data.manifest["settings"])
    parser = MarkdownIt("zero").enable(["heading", "table", "backticks"])
    tables = []
    title = ""
    for node in SyntaxTreeNode(parser.parse(markdown)).children:
        if node.type == "heading":
            title = _text(node)
        elif node.type == "table" and title != "Settings":  # the run's own settings include the data's
            header, *rows = [[_text(cell) for cell in row.children] for part in node.children for row in part.children]
            table = Table(title, header, rows)
            tables.append(_with_passes(table, _source_passes(run, data)) if title == "Sources" else table)
    return tables, ""


def _text(node: SyntaxTreeNode) -> str:
    return "".join(leaf.content for leaf in node.walk() if leaf.type in ("text", "code_inline"))


def _with_passes(sources: Table, passes: Sequence[float] | None) -> Table:
    """The card knows no run, so its epochs are those of one pass over the whole data. The run's take their place."""
    kept = [index for index, name in enumerate(sources.header) if not name.startswith("Epochs")]
    header, *rows = [[row[index] for index in kept] for row in [sources.header, *sources.rows]]
    if passes is not None:
        header.append("Epochs in this run")
        rows = [[*row, significant(each)] for row, each in zip(rows, passes, strict=True)]
    return Table(sources.title, header, rows)


def _source_passes(run: History, data: PreparedData) -> list[float] | None:
    """Return the passes so far over each source of the card."""
    passes = passes_so_far(run)
    if passes is None:
        return None
    start = run.last("start", "plan")
    sources = data.manifest["card"]["sources"]
    if start and start.source_passes:
        return [start.source_passes.get(each["name"], 0) * passes / start.passes for each in sources]
    total = sum(each["train_tokens"] for each in sources)
    return [passes * each["share"] * total / max(1, each["train_tokens"]) for each in sources]


def passes_so_far(run: History) -> float | None:
    """Return the passes over the run's own data, or None if that cannot be known."""
    start = run.last("start", "plan")
    tokens = float(run.tokens_at(run.step))
    if start and start.passes and start.pass_tokens:
        return min(start.passes, tokens / start.pass_tokens)
    # Without those, only plain text can be counted: a step's tokens include the padding of examples.
    data = run.data
    if (
        not isinstance(data, PreparedData)
        or "replies" in data.manifest["train"]
        or run.settings.get("reinforce.reward")
    ):
        return None
    replayed = run.settings.get("base.replay_share", 0) if run.settings.get("base.replay") else 0
    return float(tokens * (1 - replayed) / data.manifest["train"]["tokens"])


def run_settings(run: History) -> dict[str, Any]:
    """Data that was prepared beforehand has its own settings, and those that the run stored were never used."""
    if "data" not in run.record or run.record["data"] not in run.record.get("fingerprint", ""):
        return run.settings
    prepared = flatten({"data": run.data.manifest["settings"]}) if isinstance(run.data, PreparedData) else {}
    return {key: value for key, value in run.settings.items() if not key.startswith("data.")} | prepared


def validation_identity(run: History) -> str:
    """Return a key that two runs share only if they are scored on the same text, whatever their tokenizers."""
    from stoker.checkpoint.tokenizer_file import read_tokenizer
    from stoker.data.shards import TokenStream

    fallback = str(run.record.get("data") or run.path.resolve())
    data = run.data
    if not isinstance(data, PreparedData):
        return fallback
    try:
        tokenizer = read_tokenizer(data.folder, data.manifest["tokenizer"])
        held_out = TokenStream(data.folder, data.manifest["val"])
    except (StokerError, OSError):
        return fallback
    digest = xxhash.xxh3_128()
    text_start = 0 if tokenizer.begin_id is None else 1
    for ids in held_out.documents():
        digest.update(tokenizer.decode(ids[text_start:].tolist()).encode() + b"\0")
    if held_out.has_replies and run.best:  # a short context cuts replies off, and a reward scores other tokens
        digest.update(str(run.best.bytes).encode())
    return digest.hexdigest()
