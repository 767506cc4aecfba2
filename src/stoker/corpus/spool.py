"""The text of all documents, on disk in parts, between the stages of preparation.

A part is a few megabytes of one source. It has a row for each document, or for each piece of a very large one. Rows
have a note (an id, and the reason if the document is dropped), and offsets count as if all parts were joined.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.corpus.tasks import save_array, writing

ROW = np.dtype([("size", "<u4"), ("note_size", "<u4"), ("digest", "<u8"), ("opens", "?"), ("dropped", "?")])
AS_CLEANED = "as cleaned"  # in a validation document's note: what a copy of it in the training text has become

Note = dict[str, Any]
Spans = NDArray[np.int64]  # (count, 2): sorted starts and ends, in bytes
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Part:
    stem: Path
    source: int

    def file(self, kind: str) -> Path:
        return self.stem.with_suffix(f".{kind}")

    def write(self, texts: Sequence[bytes], notes: Sequence[Note], digests: Sequence[int], opens: list[bool]) -> None:
        lines, rows = [json.dumps(note).encode() + b"\n" for note in notes], np.empty(len(texts), ROW)
        rows["size"], rows["note_size"] = list(map(len, texts)), list(map(len, lines))
        rows["digest"], rows["opens"], rows["dropped"] = digests, opens, ["reason" in note for note in notes]
        for kind, content in (("text", texts), ("notes", lines)):
            with writing(self.file(kind)) as file:
                file.writelines(content)
        save_array(self.file("rows"), rows)

    def rows(self) -> NDArray[Any]:
        return np.load(self.file("rows"))

    def texts(self) -> Iterator[bytes]:
        with self.file("text").open("rb") as file:
            yield from map(file.read, self.rows()["size"].tolist())

    def notes(self) -> list[Note]:
        return [json.loads(line) for line in self.file("notes").read_bytes().splitlines()]


def as_compared(text: bytes, note: Note) -> bytes:
    return note[AS_CLEANED].encode() if AS_CLEANED in note else text


def _edges(sizes: Any) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


@dataclass(frozen=True)
class Joined:
    """One kind of file of all the parts, read as if they were joined. Mapping them would count as memory in use."""

    paths: Sequence[Path]
    edges: NDArray[np.int64]

    def read(self, spans: Spans) -> Iterator[bytes]:
        with ExitStack() as stack:
            first = last = 0  # the bytes of the part that is open
            for start, end in spans.tolist():
                blocks = []
                while start < end:
                    if not first <= start < last:
                        part = int(np.searchsorted(self.edges, start, side="right")) - 1
                        stack.close()
                        file = stack.enter_context(self.paths[part].open("rb"))
                        first, last = self.edges[part : part + 2].tolist()
                    file.seek(start - first)
                    blocks.append(file.read(min(end, last) - start))
                    start = min(end, last)
                yield b"".join(blocks)


class Spool:
    """All parts. It holds some tens of bytes for each row, and no text."""

    def __init__(self, parts: Sequence[Part]) -> None:
        tables = [part.rows() for part in parts]
        rows = np.concatenate(tables)
        self.parts, self.part_rows = parts, _edges(list(map(len, tables)))
        self.offsets, self._note_offsets = _edges(rows["size"]), _edges(rows["note_size"])
        self.text = Joined([part.file("text") for part in parts], self.offsets[self.part_rows])
        self._notes = Joined([part.file("notes") for part in parts], self._note_offsets[self.part_rows])

        # By document. One in pieces gets the sum of their digests, and is dropped if its first piece is.
        self.first_rows = np.flatnonzero(rows["opens"])
        self.digests: NDArray[np.uint64] = np.add.reduceat(rows["digest"], self.first_rows)
        self.dropped: Mask = rows["dropped"][self.first_rows]
        self.sources = np.repeat([part.source for part in parts], np.diff(self.part_rows))[self.first_rows]
        self.starts = np.append(self.offsets[self.first_rows], self.offsets[-1])

    def __len__(self) -> int:
        return len(self.first_rows)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def documents_of(self, part: int) -> NDArray[np.int64]:
        """The document of each of a part's rows."""
        return np.searchsorted(self.first_rows, np.arange(*self.part_rows[part : part + 2]), side="right") - 1

    def spans(self, documents: Any) -> Spans:
        return np.stack([self.starts[:-1][documents], self.starts[1:][documents]], axis=1)

    def notes(self, documents: NDArray[np.int64]) -> list[Note]:
        distinct, back = np.unique(self.first_rows[documents], return_inverse=True)
        lines = self._notes.read(np.stack([self._note_offsets[distinct], self._note_offsets[distinct + 1]], axis=1))
        notes = [json.loads(line) for line in lines]
        return [notes[index] for index in back]

    def character_start(self, at: int) -> int:
        """The nearest offset at or before `at` that does not cut a character."""
        while at < self.offsets[-1] and next(self.text.read(np.array([[at, at + 1]])))[0] & 0xC0 == 0x80:
            at -= 1
        return at

    def sample(self, spans: Spans, limit: float, window: int = 2**14) -> Iterator[str]:
        """The text of `spans`, or about `limit` bytes of it in evenly spaced windows. No string crosses a document."""
        edges = _edges(spans[:, 1] - spans[:, 0])
        windows = int(np.ceil(min(edges[-1], limit) / window))
        firsts = np.linspace(0, edges[-1], windows, endpoint=False).astype(np.int64)
        ends = np.append(firsts[1:], edges[-1]) if edges[-1] <= limit else np.minimum(firsts + window, edges[-1])
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=False):
            low, high = np.searchsorted(edges, first, side="right") - 1, np.searchsorted(edges, end)
            inside = spans[low:high].copy()
            inside[-1, 1] -= edges[high] - end
            inside[0, 0] += first - edges[low]
            yield from (text.decode(errors="ignore") for text in self.text.read(inside))


def merge(spans: Spans) -> Spans:
    """The union of spans in any order. Those that only touch stay apart."""
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[:, 1])
    firsts = np.flatnonzero(spans[:, 0] >= np.append(-1, reach[:-1])[: len(spans)])
    return np.stack([spans[firsts, 0], reach[np.append(firsts[1:], len(spans))[: len(firsts)] - 1]], axis=1)


def touching(spans: Spans, start: int, end: int) -> Spans:
    return spans[np.searchsorted(spans[:, 1], start, side="right") : np.searchsorted(spans[:, 0], end)]
