"""What the stages decided about each document, and the text that results."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus.spool import AS_CLEANED, Mask, Note, Part, Spans, Spool, touching


class DropReason(IntEnum):
    KEPT = 0
    FILTERED = 1  # its own note has the reason
    LOW_QUALITY = 2
    EXACT = 3
    NEAR = 4
    VAL_COPY = 5


_REASONS = {
    DropReason.LOW_QUALITY: "low quality",
    DropReason.EXACT: "exact duplicate",
    DropReason.NEAR: "near duplicate",
    DropReason.VAL_COPY: "copy of validation text",
}
_BLANK = re.compile(rb"\s")
_LONGEST_WORD = 24  # in bytes; a cut gives up no more than this to spare one


class Piece(NamedTuple):
    """A document, or a piece of a very large one. Its text is `train + val`, and a dropped one's is all in `train`."""

    note: Note  # has a "reason" if it is dropped
    train: str
    val: str
    opens: bool  # its document
    opens_val: bool
    closes: bool
    removed: list[str]  # its repeated passages


@dataclass(frozen=True)
class PartSelection:
    """What concerns one part in a `Selection`, small enough to send to a worker."""

    part: Part
    offset: int
    documents: Spans  # of each row
    drop_reasons: NDArray[np.uint8]
    originals: dict[int, Note]  # by row
    scores: NDArray[np.float32] | None
    val: Spans
    cuts: Spans

    def pieces(self) -> Iterator[Piece]:
        start = self.offset
        for row, (text, note) in enumerate(zip(self.part.texts(), self.part.notes(), strict=True)):
            (first, last), end = self.documents[row].tolist(), start + len(text)
            train, val, opens_val, removed = text, b"", False, list[bytes]()
            note.pop(AS_CLEANED, None)
            if self.scores is not None and not np.isnan(self.scores[row]):
                note["quality"] = round(float(self.scores[row]), 3)
            if self.drop_reasons[row] == DropReason.KEPT:
                held = touching(self.val, first, last) if len(self.val) else self.val
                val_from = int(held[0, 0]) if len(held) else last
                note["split"] = "train" if val_from == last else "val" if val_from == first else "train and val"
                train, val = text[: max(0, val_from - start)], text[max(0, val_from - start) :]
                opens_val = start <= val_from < end
                if len(self.cuts) and len(cuts := touching(self.cuts, start, start + len(train))):
                    rest, removed = _without(train, (cuts - start).clip(0, len(train)).tolist())
                    if (start, end) == (first, last) and not (rest + val).strip():
                        note, removed = {"id": note["id"], "reason": "only repeated passages"}, []
                    else:
                        train = rest or b"\n"  # it may be the piece that opens its document
            elif self.drop_reasons[row] != DropReason.FILTERED:
                note["reason"] = _REASONS[DropReason(self.drop_reasons[row])]
                note |= self.originals.get(row, {})
            passages = [passage.decode() for passage in removed]
            yield Piece(note, train.decode(), val.decode(), start == first, opens_val, end == last, passages)
            start = end


def _without(text: bytes, cuts: list[list[int]]) -> tuple[bytes, list[bytes]]:
    """A repeat runs on by chance into the text around it, so each cut shrinks to whole words and characters."""
    kept, removed, done = [], [], 0
    for start, end in cuts:
        if start and not text[start - 1 : start].isspace():
            blank = _BLANK.search(text, start, start + _LONGEST_WORD)
            start = blank.end() if blank else start
        if end < len(text) and not text[end : end + 1].isspace():
            blanks = list(_BLANK.finditer(text, max(start, end - _LONGEST_WORD), end))
            end = blanks[-1].start() if blanks else end
        while start < end and text[start] & 0xC0 == 0x80:
            start += 1
        while start < end < len(text) and text[end] & 0xC0 == 0x80:
            end -= 1
        if start < end:
            kept.append(text[done:start])
            removed.append(text[start:end])
            done = end
    return b"".join([*kept, text[done:]]), removed


@dataclass(frozen=True)
class Selection:
    spool: Spool
    names: Sequence[str]  # of the sources
    drop_reasons: NDArray[np.uint8]  # by document, as are the next three
    originals: NDArray[np.int64]
    similarities: NDArray[np.float32]
    scores: NDArray[np.float32] | None
    val: Spans  # each ends where a document does
    cuts: Spans  # repeated passages

    @property
    def kept(self) -> Mask:
        return self.drop_reasons == DropReason.KEPT

    def train(self, source: int | None = None) -> Spans:
        """The training text, with its repeated passages."""
        spans = self.spool.spans(self.kept if source is None else self.kept & (self.spool.sources == source))
        if len(self.val):
            held = self.val[np.searchsorted(self.val[:, 1], spans[:, 1]) % len(self.val)]
            spans[:, 1] = np.where(held[:, 1] == spans[:, 1], held[:, 0], spans[:, 1])
        return spans[spans[:, 0] < spans[:, 1]]

    def by_part(self) -> Iterator[PartSelection]:
        for number, part in enumerate(self.spool.parts):
            documents, (start, end) = self.spool.documents_of(number), self.spool.text.edges[number : number + 2]
            drop_reasons, spans = self.drop_reasons[documents], self.spool.spans(documents)
            rows = np.flatnonzero(drop_reasons >= DropReason.EXACT)
            originals = dict(zip(rows.tolist(), self._notes_on_originals(documents[rows]), strict=True))
            scores = None if self.scores is None else self.scores[documents]
            val = touching(self.val, spans.min(initial=start), spans.max(initial=end))
            yield PartSelection(
                part, int(start), spans, drop_reasons, originals, scores, val, touching(self.cuts, start, end)
            )

    def _notes_on_originals(self, documents: NDArray[np.int64]) -> Iterator[Note]:
        originals = self.originals[documents]
        similarities = self.similarities[documents].tolist()
        for note, original, similarity in zip(self.spool.notes(originals), originals, similarities, strict=True):
            yield {
                "twin": note["id"],
                "twin_source": self.names[self.spool.sources[original]],
                "similarity": round(similarity, 2),
            }

    def reasons(self, documents: Mask) -> str:
        """Why some of these documents went, for a message."""
        some = np.flatnonzero(documents & ~self.kept)[:1000]
        notes = zip(self.drop_reasons[some], self.spool.notes(some), strict=True)
        counts = Counter(_REASONS.get(DropReason(code)) or note["reason"] for code, note in notes)
        return ", ".join(f"{reason} ({number:,})" for reason, number in counts.most_common(4))

    def clusters(self, most: int) -> tuple[int, list[tuple[str, int]]]:
        """How many documents have dropped duplicates, and the id and the cluster's size of those with the most."""
        originals, copies = np.unique(self.originals[self.drop_reasons >= DropReason.EXACT], return_counts=True)
        largest = np.argsort(-copies, kind="stable")[:most]
        notes = self.spool.notes(originals[largest])
        return len(originals), [(note["id"], 1 + int(size)) for note, size in zip(notes, copies[largest], strict=True)]
