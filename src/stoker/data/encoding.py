"""The last stage of preparation: each part becomes tokens, lines of the two listings, and counts for the card."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.corpus.selection import PartSelection, Piece
from stoker.corpus.tasks import writing
from stoker.corpus.unpacking import zstd
from stoker.data.card import EXAMPLES, example
from stoker.data.model_tokenizer import StoredTokenizer
from stoker.data.shards import Tokens
from stoker.tokenizer import Tokenizer

# JSON may leave these as they are, but they end a line for some readers, or command a terminal.
_UNSAFE = [re.compile(pattern) for pattern in (rb"\x7f", rb"\xc2[\x80-\x9f]", rb"\xe2\x80[\xa8\xa9]")]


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
    head = _json({"id": piece.note["id"], "source": source} | piece.note)[:-1] + ', "text": "'
    return head * piece.opens + _json(piece.train + piece.val)[1:-1] + '"}\n' * piece.closes


class _Stream:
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
    share: PartSelection,
    source: str,
    stored: StoredTokenizer,
    probes: Sequence[bytes],
    with_ends: bool,
) -> dict[str, Any]:
    """Returns the part's counts and examples, and which of the `probes` its training text holds.

    `with_ends` closes each document with the end token, which it needs where examples stand between documents.
    """
    tokenizer = stored.open()
    tokenizer.expect(int(share.documents.max(initial=0)))
    train, val = _Stream(tokenizer, with_ends), _Stream(tokenizer, with_ends)
    kept, dropped, texts = list[str](), list[str](), list[str]()
    counts, reasons, edits, examples = Counter[str](), Counter[str](), Counter[str](), dict[str, list[Any]]()
    for piece in share.pieces():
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

    train.save(share.part.file("train"))
    val.save(share.part.file("val"))
    for kind, lines in (("kept", kept), ("dropped", dropped)):
        with writing(share.part.file(kind)) as file:
            file.write(frame(lines))
    whole = "".join(texts).encode()
    for side, stream in (("train", train), ("val", val)):
        counts.update({f"{side}_{unit}": stream.counts[unit] for unit in ("tokens", "bytes")})
    counts["bytes_read"] = share.part.file("text").stat().st_size
    found = [number for number, probe in enumerate(probes) if probe in whole]
    return {"counts": counts, "dropped": +reasons, "edits": edits, "examples": examples, "probes": found}
