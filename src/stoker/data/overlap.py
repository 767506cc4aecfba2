"""Finding text that will be scored in a training stream, and writing the data without it.

It works on tokens, so it serves data that is already prepared, and texts and chats alike. Plain text loses each run of
about 13 words that a scored text has too (Brown et al. 2020, appendix C). An example that has such a run goes whole.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.checkpoint import atomic
from stoker.corpus.spool import Spans, merge
from stoker.data.dataset import CARD, KEPT, Dataset
from stoker.data.shards import Tokens, TokenStream, write_stream

_RUN_BYTES = 64
_RUN_TOKENS = (8, 64)  # the fewest and the most that those bytes may be
_CHUNK = 2**22  # tokens that are searched or copied at once

Places = NDArray[np.int64]
Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Scored:
    """What must stay out of training."""

    texts: Sequence[str] = ()
    replies: Sequence[str] = ()  # of examples
    prompts: frozenset[int] = frozenset()  # a digest of each of those examples, up to its last reply
    own: TokenStream | None = None  # trained on anyway: a wording that the replies share with it is no leak

    @staticmethod
    def validation_of(data: Dataset) -> "Scored":
        stream, decode = data.val, data.tokenizer.decode
        texts = [decode(stream.read(start, stop).tolist()) for start, stop in _bodies(stream, data).tolist()]
        if not stream.has_replies:
            return Scored(texts)
        ranges, is_text = stream.replies().reshape(-1, 2), stream.is_text()
        ranges = ranges[~is_text[_document_at(stream.edges(), ranges[:, 0])]]
        replies = [decode(stream.read(start, stop).tolist()) for start, stop in ranges.tolist()]
        return Scored(texts, replies, frozenset(digest for _, digest in _prompts(stream)), data.train)


def _digest(ids: Tokens) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<u4").data)


def _document_at(edges: Places, places: Places) -> NDArray[np.intp]:
    return np.searchsorted(edges, places, "right") - 1


def _is_text(stream: TokenStream) -> NDArray[np.bool_]:
    return stream.is_text() if stream.has_replies else np.ones(len(stream.edges()) - 1, np.bool_)


def _bodies(stream: TokenStream, data: Dataset) -> Spans:
    """The documents of plain text, without the begin token and the end token that enclose them."""
    edges, opening = stream.edges(), int(data.tokenizer.begin_id is not None)
    return np.stack([edges[:-1] + opening, edges[1:] - int(stream.has_replies)], axis=1)[_is_text(stream)]


def _prompts(stream: TokenStream) -> Iterator[tuple[int, int]]:
    """The number of each example, and the digest of what comes before its last reply."""
    edges, reply_starts = stream.edges(), stream.replies()[::2]
    for number in np.flatnonzero(~stream.is_text()).tolist():
        last_reply = reply_starts[np.searchsorted(reply_starts, edges[number + 1]) - 1]
        yield number, _digest(stream.read(int(edges[number]), int(last_reply)))


def _run_hashes(ids: Tokens, length: int) -> Hashes:
    from stoker.corpus.words import ngrams  # it imports Numba, which most runs never need

    return ngrams(ids.astype(np.uint64), length)


def _runs_of(documents: Iterable[Tokens], length: int) -> Hashes:
    runs = [_run_hashes(ids, length) for ids in documents]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *runs]))


def _is_among(hashes: Hashes, in_order: Hashes) -> NDArray[np.bool_]:
    return np.searchsorted(in_order, hashes, "right") > np.searchsorted(in_order, hashes)


def _search(stream: TokenStream, runs: Hashes, length: int) -> Iterator[tuple[Places, Hashes]]:
    """Chunk by chunk, where the stream has one of the sorted `runs`, and which."""
    maybe = np.zeros(2**24, np.bool_)  # by a hash's top bits, which spares nearly every search
    maybe[runs >> np.uint64(40)] = True
    for first in range(0, len(stream) if len(runs) else 0, _CHUNK):
        found = _run_hashes(stream.read(first, min(len(stream), first + _CHUNK + length - 1)), length)
        at = np.flatnonzero(maybe[found >> np.uint64(40)])
        at = at[_is_among(found[at], runs)]
        yield first + at, found[at]


def _distinctive_runs(replies: Sequence[Tokens], own: TokenStream, length: int) -> Hashes:
    """The replies' runs, but for those that lie mostly in a stock phrase: one that `own` has too."""
    none = np.empty(0, np.uint64)
    common = np.unique(np.concatenate([none, *(runs for _, runs in _search(own, _runs_of(replies, length), length))]))
    kept, window = [none], np.ones(length, np.int64)
    for ids in replies:
        if len(runs := _run_hashes(ids, length)):
            in_phrase = np.convolve(_is_among(runs, common), window) > 0  # by token
            kept.append(runs[2 * np.convolve(in_phrase, window, "valid") < length])
    return np.unique(np.concatenate(kept))


def find_overlap(data: Dataset, scored: Scored) -> Spans:
    """The ranges of the training stream that have to go, in order."""
    stream, edges, is_text = data.train, data.train.edges(), _is_text(data.train)
    texts, replies = ([data.tokenizer.encode_array(text) for text in each] for each in (scored.texts, scored.replies))
    text_bytes = sum(len(text.encode()) for text in (*scored.texts, *scored.replies))
    length = int(np.clip(_RUN_BYTES * sum(map(len, texts + replies)) / max(1, text_bytes), *_RUN_TOKENS))
    reply_runs = _runs_of(replies, length) if scored.own is None else _distinctive_runs(replies, scored.own, length)

    found = [np.empty((0, 2), np.int64)]
    for starts, _ in _search(stream, np.union1d(_runs_of(texts, length), reply_runs), length):
        found.append(merge(np.stack([starts, starts + length], axis=1)))
    spans = merge(np.concatenate(found))
    documents = _document_at(edges, spans[:, 0])

    # What a document would keep, if that is less than a run, is only the frayed ends of a copy.
    lost = np.bincount(documents, spans[:, 1] - spans[:, 0], len(is_text))
    whole = (lost > 0) & (~is_text | (np.diff(edges) - lost < length))
    short = {_digest(ids): len(ids) for ids in texts if 0 < len(ids) < length}
    bodies = _bodies(stream, data)
    as_long = np.isin(bodies[:, 1] - bodies[:, 0], list(short.values()))
    for number, (start, stop) in zip(np.flatnonzero(is_text)[as_long], bodies[as_long].tolist(), strict=True):
        whole[number] |= _digest(stream.read(start, stop)) in short
    if stream.has_replies and scored.prompts:
        whole[[number for number, digest in _prompts(stream) if digest in scored.prompts]] = True

    # A document that stays keeps its first token and its last, which may be the ones that open and close it.
    spans = np.clip(spans, edges[documents, None] + 1, edges[documents + 1, None] - 1)
    return merge(np.concatenate([spans, np.stack([edges[:-1], edges[1:]], axis=1)[whole]]))


def write_without(data: Dataset, spans: Spans, what: str, out: Path) -> None:
    """`out` may be the data's own folder. `what` names the scored text, for the data card."""
    stream, manifest, scratch = data.train, dict(data.manifest), out.with_name(f".{out.name}-without")
    removed_before = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))

    def moved(places: Any) -> Places:
        """Where each place is once the spans are gone. One inside a span comes to where that began."""
        places = np.asarray(places, np.int64)
        passed = np.searchsorted(spans[:, 1], places, "right")
        return np.minimum(places, np.append(spans[:, 0], len(stream))[passed]) - removed_before[passed]

    def moved_ranges(ranges: Any) -> Spans:
        ranges = moved(ranges).reshape(-1, 2)
        return ranges[ranges[:, 0] < ranges[:, 1]]

    def pieces() -> Iterator[tuple[Any, Tokens]]:
        yield np.unique(moved(stream.edges()))[:-1], np.empty(0, np.int64)
        for start, stop in np.concatenate([[0], spans.ravel(), [len(stream)]]).reshape(-1, 2).tolist():
            for first in range(start, stop, _CHUNK):
                yield [], stream.read(first, min(stop, first + _CHUNK))

    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    old = manifest["train"]
    entry = manifest["train"] = old | write_stream(scratch, "train", pieces(), data.tokenizer.vocab_size)
    entry["bytes"] = round(old["bytes"] * entry["tokens"] / old["tokens"])
    if stream.has_replies:
        moved_ranges(stream.replies()).astype("<i8").tofile(scratch / entry["replies"])
    if "text" in entry:
        entry["text"] = moved_ranges(entry["text"]).tolist()
    sizes = np.diff(moved([0, *accumulate(source.tokens for source in data.mixture)])).tolist()
    mixture = [replace(source, tokens=size) for source, size in zip(data.mixture, sizes, strict=True) if size]
    shares = sum(source.share for source in mixture)
    manifest["mixture"] = [asdict(replace(source, share=source.share / shares)) for source in mixture]

    for name in manifest["xxh3_128"].keys() - {*old["shards"], old["starts"], old.get("replies"), KEPT, CARD}:
        if (data.folder / name).is_file():
            atomic.link(data.folder / name, scratch / name)
    if (data.folder / CARD).is_file():
        note = f"\nAfter this count, {removed_before[-1]:,} training tokens that repeat {what} were removed.\n"
        (scratch / CARD).write_bytes((data.folder / CARD).read_bytes() + note.encode())
    if out == data.folder:  # otherwise the source has a listing of its own, and may be too large to decode
        _write_listing(data, {"train": TokenStream(scratch, entry), "val": data.val}, scratch / KEPT)
    del manifest["format"], manifest["version"]
    atomic.seal(scratch, "stoker-data", manifest)
    for path in scratch.iterdir():
        atomic.sync(path)
    atomic.publish(scratch, out)


def _write_listing(data: Dataset, streams: dict[str, TokenStream], path: Path) -> None:
    """From the tokens, since the old listing has the removed text. The documents' own ids are not known here."""
    from stoker.data.encoding import frame

    with path.open("wb") as file:
        for side, stream in streams.items():
            spans = np.array(list(pairwise(stream.edges())), np.int64).reshape(-1, 2)
            spans[_is_text(stream)] = _bodies(stream, data)
            for first in range(0, len(spans), 1000):
                lines = []
                for number, (start, stop) in enumerate(spans[first : first + 1000].tolist(), first + 1):
                    text = data.tokenizer.decode(stream.read(start, stop).tolist())
                    record = {"id": f"{side} {number}", "split": side, "text": text}
                    lines.append(json.dumps(record, ensure_ascii=False) + "\n")
                file.write(frame(lines))
