"""The data card: what went in, what was dropped and why, and what came out. It is kept as JSON and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.corpus import Origin
from stoker.corpus.selection import Selection
from stoker.data.mixture import mix
from stoker.messages import printable
from stoker.tokenizer import Tokenizer, bytes_per_token

EXAMPLES = 3  # of each reason

_EXCERPT = 240
_SAMPLE_BYTES = 2**18  # of each source, for the table of bytes per token
_COUNTS = ["documents_read", "documents_kept", "bytes_read", "train_bytes", "train_tokens", "val_bytes", "val_tokens"]
_PERCENTILES = [0, 10, 50, 90, 99, 100]

Card = dict[str, Any]


def example(note: Mapping[str, Any], text: str) -> dict[str, Any]:
    facts = {key: note[key] for key in ("id", "twin", "similarity", "quality", "problem") if key in note}
    return facts | {"text": text[:_EXCERPT] + ("…" if len(text) > _EXCERPT else "")}


def gather(
    origins: Sequence[Origin], results: Sequence[tuple[int, Mapping[str, Any]]], lengths: NDArray[np.int64]
) -> Card:
    """`results` are those of encoding each part, after its source. `lengths` are the training texts', in tokens."""
    counts = [Counter[str]() for _ in origins]
    dropped, edits, examples = Counter[str](), Counter[str](), dict[str, list[Any]]()
    for source, result in results:
        counts[source].update(result["counts"])
        dropped.update(result["dropped"])
        edits.update(result["edits"])
        for reason, more in result["examples"].items():
            examples[reason] = (examples.get(reason, []) + more)[:EXAMPLES]
    card = _counted(origins, counts, dict(dropped.most_common()), examples, lengths)
    card |= {"edits": dict(edits), "clusters": {"count": 0, "largest": []}, "bytes_per_token": {}}
    whole = sum(counts, Counter[str]())
    replies = {side: [whole[f"{side}_example_tokens"], whole[f"{side}_replies"]] for side in ("train", "val")}
    replies = {side: sizes for side, sizes in replies.items() if sizes[0]}
    return card | {"replies": replies} if replies else card


def of_text(selection: Selection, tokenizer: Tokenizer) -> Card:
    """The parts of the card that only documents have."""
    spans = {name: selection.train(source) for source, name in enumerate(selection.names)}
    spans = {name: each for name, each in spans.items() if len(each)}
    samples = {name: list(selection.spool.sample(each, _SAMPLE_BYTES, window=2**11)) for name, each in spans.items()}
    clusters, largest = selection.clusters(most=10)
    sizes = bytes_per_token(tokenizer, samples) if samples else {}
    return {
        "clusters": {"count": clusters, "largest": largest},
        "bytes_per_token": {str(size): row for size, row in sizes.items()},
        "round_trips": all(tokenizer.round_trips(text) for texts in samples.values() for text in texts[:8]),
    }


def _counted(
    origins: Sequence[Origin], counts: Sequence[Counter[str]], dropped: Card, examples: Card, lengths: NDArray[np.int64]
) -> Card:
    names, tokens = [origin.name for origin in origins], [each["train_tokens"] for each in counts]
    shares = iter(mix(names, tokens, [origin.weight for origin in origins]))
    sources = [
        {"name": origin.name, "files": sum(not file.left_out for file in origin.files)}
        | {"share": next(shares).share if each["train_tokens"] else 0}
        | {key: each[key] for key in _COUNTS}
        for origin, each in zip(origins, counts, strict=True)
    ]
    spread = dict(zip(map(str, _PERCENTILES), np.percentile(lengths, _PERCENTILES).round().tolist(), strict=True))
    return {"sources": sources, "dropped": dropped, "examples": examples, "lengths": spread}


def _code(text: str) -> str:
    """Users' text on one line of a table, where no character of it can act as markup."""
    text = printable(text).replace("\n", "⏎").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text.strip() else ""


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row) for row in rows]
    body = "".join(f"| {line} |\n" for line in [" | ".join(header), " | ".join(["---"] * len(header)), *lines])
    return f"## {title}\n\n{body}\n" if lines else ""


def as_markdown(card: Card, settings: Mapping[str, Any]) -> str:
    total, sizes = sum(each["train_tokens"] for each in card["sources"]), card["bytes_per_token"]
    read, names = sum(each["documents_read"] for each in card["sources"]), list(next(iter(sizes.values()), ()))
    sources = [
        [
            _code(each["name"]),
            *(each[key] for key in ("files", "bytes_read", "documents_read", "documents_kept", "train_tokens")),
            each["val_tokens"],
            f"{each['share']:.1%}",
            f"{each['share'] * total / max(1, each['train_tokens']):.3g}",
        ]
        for each in card["sources"]
    ]
    examples = [
        [reason, _code(each["id"]), _code(each.get("twin", "")), _code(each["text"])]
        for reason, some in card["examples"].items()
        for each in some
    ]
    columns = ["Source", "Files", "Bytes", "Documents", "Kept", "Training tokens", "Validation tokens", "Share"]
    return "".join(
        [
            "# Data card\n\n",
            _table("Sources", [*columns, f"Epochs in {total:,} tokens"], sources),
            _table(
                "Replies, which alone are learnt of an example",
                ["Examples", "Tokens", "In replies", "Share"],
                ([side, size, part, f"{part / size:.1%}"] for side, (size, part) in card.get("replies", {}).items()),
            ),
            _table(
                "Dropped",
                ["Reason", "Documents", "Share"],
                ([reason, number, f"{number / read:.2%}"] for reason, number in card["dropped"].items()),
            ),
            _table("Edits to the documents that stay", ["Edit", "Count"], card["edits"].items()),
            _table("Examples", ["Reason", "Document", "Repeats", "Text"], examples),
            _table(
                f"The largest of {card['clusters']['count']:,} clusters of duplicates",
                ["The document that stays", "Cluster's size"],
                ([_code(name), size] for name, size in card["clusters"]["largest"]),
            ),
            _table(
                "Tokens in a training document",
                ["Shortest", "10%", "Median", "90%", "99%", "Longest"],
                [list(map(int, card["lengths"].values()))],
            ),
            _table(
                "Bytes per token, in a sample of the training text",
                ["Vocabulary", *map(_code, names)],
                ([int(size), *(f"{row[name]:.2f}" for name in names)] for size, row in sizes.items()),
            ),
            _table("Settings", ["Key", "Value"], ([key, _code(str(value))] for key, value in settings.items())),
        ]
    )
