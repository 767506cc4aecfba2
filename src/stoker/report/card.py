"""Finds a run's data card, and gives its tables."""

from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from stoker.errors import StokerError
from stoker.report.history import History
from stoker.report.words import Table
from stoker.store.folder import MANIFEST, holds, read_record


def _data_folder(run: History) -> Path | None:
    """A source is stored as it was typed, so a relative one is also looked for from the folders above the run."""
    sources, places = run.record.get("sources", {}).get("train", []), [run.path / "data"]
    if len(sources) == 1:
        places += [base / sources[0] for base in [*run.path.resolve().parents, Path()]]
    return next((place for place in places if holds(place / MANIFEST, "stoker-data")), None)


def data_card(run: History) -> tuple[list[Table], str]:
    """The tables, or the reason why there are none. They are read back from the Markdown card, so the two agree."""
    if not (folder := _data_folder(run)):
        return [], "The prepared data was not found. It has been moved or deleted, or is still being prepared."
    try:
        manifest = read_record(folder / MANIFEST, "stoker-data")
    except StokerError as error:
        return [], str(error)
    if "card" not in manifest:
        return [], f"The data in {folder} has no card."

    from stoker.data.card import as_markdown  # its package takes half a second to import

    markdown = as_markdown(manifest["card"], manifest["settings"])
    tables, title = [], ""
    for node in SyntaxTreeNode(MarkdownIt("zero").enable(["heading", "table", "backticks"]).parse(markdown)).children:
        if node.type == "heading":
            title = _text(node)
        elif node.type == "table":
            header, *rows = [[_text(cell) for cell in row.children] for part in node.children for row in part.children]
            tables.append(Table(title, header, rows))
    return [table for table in tables if table.title != "Settings"], ""  # the run's own settings include the data's


def _text(node: SyntaxTreeNode) -> str:
    return "".join(leaf.content for leaf in node.walk() if leaf.type in ("text", "code_inline"))
