"""Finds the data that a run trained on, and reads its card, its settings, its epochs and its validation text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from stoker.checkpoint.folder import MANIFEST, holds, read_record
from stoker.config import flatten
from stoker.errors import StokerError
from stoker.report.history import History
from stoker.report.words import Table, significant


@dataclass(frozen=True)
class _Data:
    folder: Path
    manifest: dict[str, Any]


def _find_data(run: History) -> _Data:
    """A source is stored as it was typed, so a relative one is also looked for from the folders above the run.

    The copy that an extension keeps of a finished run shares the data of the folder above it.
    """
    from stoker.data.dataset import identity_of  # its package takes half a second to import

    if "data" not in run.record:
        raise StokerError("The data has not been prepared yet.")
    above = list(run.path.resolve().parents)
    sources, places = run.record.get("sources", {}).get("train", []), []
    if len(sources) == 1:
        places = [base / sources[0] for base in [*above, Path()]]
    reason = "The prepared data was not found. It has been moved or deleted."
    for place in [*(base / "data" for base in above[:1] if run.path.match("finished-*")), *places, run.path / "data"]:
        if holds(place / MANIFEST, "stoker-data"):
            try:
                manifest = read_record(place / MANIFEST, "stoker-data")
            except StokerError as error:
                reason = str(error)
                continue
            if identity_of(manifest) == run.record["data"]:
                return _Data(place, manifest)
            reason = f"{place} now holds other data than this run trained on, so its card is not shown."
    raise StokerError(reason)


def data_card(run: History) -> tuple[list[Table], str]:
    """The tables, or the reason why there are none. They are read back from the Markdown card, so the two agree."""
    try:
        data = _find_data(run)
    except StokerError as error:
        return [], str(error)
    if "card" not in data.manifest:
        return [], f"The data in {data.folder} has no card."

    from stoker.data.card import as_markdown

    markdown = as_markdown(data.manifest["card"], data.manifest["settings"])
    tables, title = [], ""
    for node in SyntaxTreeNode(MarkdownIt("zero").enable(["heading", "table", "backticks"]).parse(markdown)).children:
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


def _source_passes(run: History, data: _Data) -> list[float] | None:
    """So far, over each source of the card."""
    passes, start, sources = _passes(run, data), run.last("start"), data.manifest["card"]["sources"]
    if passes is None:
        return None
    if start and start.source_passes:
        return [start.source_passes.get(each["name"], 0) * passes / start.passes for each in sources]
    total = sum(each["train_tokens"] for each in sources)
    return [passes * each["share"] * total / max(1, each["train_tokens"]) for each in sources]


def _passes(run: History, data: _Data | None) -> float | None:
    start, tokens = run.last("start"), float(run.tokens_at(run.step))
    if start and start.passes and start.pass_tokens:
        return min(start.passes, tokens / start.pass_tokens)
    # Without those, only plain text can be counted: a step's tokens include the padding of examples.
    if data is None or "replies" in data.manifest["train"] or run.settings.get("reinforce.reward"):
        return None
    replayed = run.settings.get("base.replay_share", 0) if run.settings.get("base.replay") else 0
    return float(tokens * (1 - replayed) / data.manifest["train"]["tokens"])


def passes_so_far(run: History) -> float | None:
    """Over the run's own data. None if that cannot be known."""
    try:
        return _passes(run, _find_data(run))
    except StokerError:
        return _passes(run, None)


def run_settings(run: History) -> dict[str, Any]:
    """Data that was prepared beforehand has its own settings, and those that the run stored were never used."""
    if "data" not in run.record or run.record["data"] not in run.record.get("fingerprint", ""):
        return run.settings
    try:
        prepared = flatten({"data": _find_data(run).manifest["settings"]})
    except StokerError:
        prepared = {}
    return {key: value for key, value in run.settings.items() if not key.startswith("data.")} | prepared


def validation_identity(run: History) -> str:
    """Equal for two runs only if they are known to be scored on the same text, whatever their tokenizers."""
    from stoker.checkpoint.tokenizer_file import read_tokenizer
    from stoker.data.shards import TokenStream

    try:
        data = _find_data(run)
        tokenizer = read_tokenizer(data.folder, data.manifest["tokenizer"])
        held_out = TokenStream(data.folder, data.manifest["val"])
    except (StokerError, OSError):
        return str(run.record.get("data") or run.path.resolve())
    digest = xxhash.xxh3_128()
    for ids in held_out.documents():
        digest.update(tokenizer.decode(ids[int(tokenizer.begin_id is not None) :].tolist()).encode() + b"\0")
    if held_out.has_replies and run.best:  # a short context cuts replies off, and a reward scores other tokens
        digest.update(str(run.best.bytes).encode())
    return digest.hexdigest()
