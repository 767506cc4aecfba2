"""The last stage of preparation: each part becomes tokens, lines of the two listings, and counts for the card."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.corpus.examples import SIDES, ExamplePart, read_examples
from stoker.corpus.readers import Dropped
from stoker.corpus.selection import PartSelection, Piece
from stoker.corpus.tasks import writing
from stoker.corpus.unpacking import zstd
from stoker.data.card import EXAMPLES, example
from stoker.data.model_tokenizer import StoredTokenizer, labelled
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.records import Example
from stoker.records.examples import text_of
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.replies import Labelled

# JSON may leave these as they are, but they end a line for some readers, or command a terminal.
_UNSAFE = [re.compile(pattern) for pattern in (rb"\x7f", rb"\xc2[\x80-\x9f]", rb"\xe2\x80[\xa8\xa9]")]

REFUSED = "refused by the chat template"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def frame(lines: list[str]) -> bytes:
    """Frames of zstd can be joined as they are."""
    text = "".join(lines).encode()
    for pattern in _UNSAFE:
        text = pattern.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), text)
    return zstd.compress(text, 1) if text else b""


def _line(piece: Piece, source: str) -> str:
    """A document in pieces is one line, which may begin in one part and end in another."""
    line = _json(piece.train + piece.val)[1:-1]
    if piece.opens:
        line = _json({"id": piece.note["id"], "source": source} | piece.note)[:-1] + ', "text": "' + line
    if piece.closes:
        line += '"}\n'
    return line


class _TokenBuffer:
    def __init__(self, tokenizer: Tokenizer, with_ends: bool) -> None:
        self._end = np.array([tokenizer.end_id] if with_ends else [], np.uint32)
        self._tokenizer = tokenizer
        self._begin = np.array([] if tokenizer.begin_id is None else [tokenizer.begin_id], np.uint32)
        self._ids: list[Tokens] = [self._begin[:0]]
        self._starts: list[int] = []
        self.counts = Counter[str]()

    def add(self, text: str, opens: bool, closes: bool) -> None:
        if text:
            if opens:
                self._starts.append(self.counts["tokens"])
            ids = self._tokenizer.encode_array(text, continues=not opens)
            for part, is_there in ((self._begin, opens), (ids, True), (self._end, closes)):
                if is_there and len(part):
                    self._ids.append(part)
                    self.counts["tokens"] += len(part)
            self.counts["bytes"] += len(text.encode())

    def save(self, path: Path) -> None:
        with writing(path) as file:
            np.savez(file, starts=np.array(self._starts, np.int64), ids=np.concatenate(self._ids))


def encode_part(
    selected: PartSelection,
    source: str,
    stored: StoredTokenizer,
    probes: Sequence[bytes],
    with_ends: bool,
) -> dict[str, Any]:
    """Returns the part's counts and examples, and which of the `probes` its training text holds.

    `with_ends` closes each document with the end token, which it needs where examples stand between documents.
    """
    tokenizer = stored.open()
    tokenizer.expect(int(selected.documents.max(initial=0)))
    train, val = _TokenBuffer(tokenizer, with_ends), _TokenBuffer(tokenizer, with_ends)
    kept, dropped, texts = list[str](), list[str](), list[str]()
    counts, reasons, edits, examples = Counter[str](), Counter[str](), Counter[str](), dict[str, list[Any]]()
    for piece in selected.pieces():
        reason = piece.note.get("reason")
        (dropped if reason else kept).append(_line(piece, source))
        counts.update(documents_read=int(piece.opens), documents_kept=int(piece.opens and not reason))
        if reason:
            reasons[reason] += piece.opens
            if piece.opens and len(examples.setdefault(reason, [])) < EXAMPLES:
                examples[reason].append(example(piece.note, piece.train))
            continue
        train.add(piece.train, piece.opens, piece.closes or bool(piece.val))
        val.add(piece.val, piece.opens_val, piece.closes)
        texts.append(piece.train)
        edits.update(piece.note.get("edits", {}))
        for passage in piece.removed:
            edits.update({"repeated passages removed": 1, "bytes of repeated passages": len(passage.encode())})
            if len(examples.setdefault("repeated passages removed", [])) < EXAMPLES:
                examples["repeated passages removed"].append(example(piece.note, passage))

    train.save(selected.part.file("train"))
    val.save(selected.part.file("val"))
    for kind, lines in (("kept", kept), ("dropped", dropped)):
        with writing(selected.part.file(kind)) as file:
            file.write(frame(lines))
    whole = "".join(texts).encode()
    for side, stream in (("train", train), ("val", val)):
        counts.update({f"{side}_{unit}": stream.counts[unit] for unit in ("tokens", "bytes")})
    counts["bytes_read"] = selected.part.file("text").stat().st_size
    found = [number for number, probe in enumerate(probes) if probe in whole]
    return {"counts": counts, "dropped": +reasons, "edits": edits, "examples": examples, "probes": found}


def encode_examples(selected: ExamplePart, source: str, stored: StoredTokenizer) -> dict[str, Any]:
    """Returns its counts and some of what was dropped, as `encode_part` does for text."""
    tokenizer, counts, reasons = stored.open(), Counter[str](), Counter[str]()
    arrays = {side: {what: list[int]() for what in ("ids", "starts", "replies")} for side in SIDES}
    listings, shown = {"kept": list[str](), "dropped": list[str]()}, dict[str, list[Any]]()
    for item, outcome in zip(read_examples(selected.part), selected.outcomes, strict=True):
        if isinstance(item, Dropped):
            line = {"id": item.id, "source": source, "reason": outcome, "problem": item.problem, "text": item.text}
        else:
            line = {"id": item.where, "source": source, "reason": outcome, "text": "\n".join(item.texts())}
        counts.update(documents_read=1, bytes_read=len(line["text"].encode()))
        if isinstance(item, Example) and outcome in SIDES:
            try:
                sequences = labelled(item, tokenizer)
            except StokerError as error:
                line |= {"reason": REFUSED, "problem": str(error)}
            else:
                _append(sequences, arrays[outcome])
                counts["documents_kept"] += 1
                counts[f"{outcome}_bytes"] += sum(len(text_of(item.messages[at]).encode()) for at in item.replies)
                text = "".join(tokenizer.decode(ids) for ids, _ in sequences)
                line = {"id": item.where, "source": source, "split": outcome, "text": text}
        if reason := line.get("reason"):
            reasons[reason] += 1
            if reasons[reason] <= EXAMPLES:
                shown.setdefault(reason, []).append(example(line, line["text"]))
        record = item.record() if isinstance(item, Example) else {}
        listings["dropped" if reason else "kept"].append(json.dumps(line | record, ensure_ascii=False) + "\n")

    for side, lists in arrays.items():
        with writing(selected.part.file(f"example-{side}")) as file:
            np.savez(file, allow_pickle=False, **{what: np.array(values, np.int64) for what, values in lists.items()})
        tokens, edges = len(lists["ids"]), lists["replies"]
        counts.update({f"{side}_tokens": tokens, f"{side}_example_tokens": tokens})
        counts[f"{side}_replies"] = sum(edges[1::2]) - sum(edges[::2])
    for kind, lines in listings.items():
        with writing(selected.part.file(f"example-{kind}")) as file:
            file.write(frame(lines))
    return {"counts": counts, "dropped": reasons, "edits": {}, "examples": shown}


def _append(sequences: list[Labelled], arrays: dict[str, list[int]]) -> None:
    for ids, replies in sequences:
        start = len(arrays["ids"])
        arrays["starts"].append(start)
        arrays["ids"] += ids
        arrays["replies"] += [start + edge for reply in replies for edge in reply]
