"""Repeated passages, found with suffix arrays (Lee et al. 2021). The first copy of each stays.

One array over all the text would take 13 bytes for each of its bytes. So winnowing (Schleimer et al. 2003) first
picks anchors, such that all copies of a passage hold the same one. Only the surroundings of anchors that occur twice
go into suffix arrays, a bounded batch at a time.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.spool import Joined, Mask, Part, Spans, Spool, merge
from stoker.corpus.tasks import Tasks, save_array
from stoker.corpus.words import mix

_TASK_ANCHORS = 2**21
_BATCH_BYTES = 2**24  # an anchor with more copies than fit keeps one in each batch
_BASE = np.uint64(0x9E3779B97F4A7C15)

Anchors = NDArray[np.uint64]  # (3, count): a hash, and the start and the end of the passages that may hold it


@compiled
def _winnow(text: NDArray[np.uint8], length: int, offset: int) -> Anchors:
    """In each passage of `length` bytes, the half-length piece with the least hash."""
    piece = length // 2
    hashes, rolling, leaving = np.empty(len(text) - piece + 1, np.uint64), np.uint64(0), np.uint64(1)
    for at in range(len(text)):
        rolling = rolling * _BASE + np.uint64(text[at])
        if at < piece:
            leaving *= _BASE
        else:
            rolling -= leaving * np.uint64(text[at - piece])
        if at >= piece - 1:
            hashes[at - piece + 1] = mix(rolling)
    reach, least, chosen = length - piece, -1, []
    for last in range(reach, len(hashes)):
        if least < last - reach:
            least = last - int(np.argmin(hashes[last - reach : last + 1][::-1]))
        elif hashes[last] <= hashes[least]:
            least = last
        else:
            continue
        chosen.append(least)
    anchors = np.empty((3, len(chosen)), np.uint64)
    for number, at in enumerate(chosen):
        anchors[0, number] = mix(hashes[at])  # minima are small, and tasks share out the range evenly
        anchors[1, number], anchors[2, number] = offset + max(0, at - reach), offset + min(len(text), at + length)
    return anchors


def _anchor_part(part: Part, offset: int, kept: Mask, length: int) -> int:
    found = [np.empty((3, 0), np.uint64)]
    for text, keep in zip(part.texts(), kept.tolist(), strict=True):
        if keep and len(text) >= length:
            found.append(_winnow(np.frombuffer(text, np.uint8), length, offset))
        offset += len(text)
    anchors = np.concatenate(found, axis=1)
    save_array(part.file("anchors"), np.ascontiguousarray(anchors[:, np.argsort(anchors[0], kind="stable")]))
    return anchors.shape[1]


@compiled
def _later_copies(
    suffixes: NDArray[np.int32], shared: NDArray[np.int32], ranks: NDArray[np.int64], fits: Mask, length: int
) -> Mask:
    """Marks each place whose passage also stands, whole, at a place of lower rank. Negative ranks are never marked.

    `shared[i]` is the common prefix of suffixes i and i + 1.
    """
    marked, first = np.zeros(len(suffixes), np.bool_), 0
    for last in range(len(suffixes)):
        if last + 1 == len(suffixes) or shared[last] < length:
            best = 2**62
            for place in suffixes[first : last + 1]:
                if fits[place]:
                    best = min(best, ranks[place])
            for place in suffixes[first : last + 1]:
                marked[place] = fits[place] and ranks[place] >= max(0, best + length)
            first = last + 1
    return marked


def _repeats_in(text: Joined, spans: Spans, val: Spans, length: int) -> Spans:
    from pydivsufsort import divsufsort, kasai

    joined, sizes = np.frombuffer(b"".join(text.read(spans)), np.uint8).copy(), spans[:, 1] - spans[:, 0]
    places = np.arange(len(joined)) + np.repeat(spans[:, 1] - np.cumsum(sizes), sizes)
    fits = places + length <= np.repeat(spans[:, 1], sizes)
    in_val = np.searchsorted(val.ravel(), places, side="right") % 2 == 1  # which outranks any training text
    suffixes = divsufsort(joined)
    starts = places[_later_copies(suffixes, kasai(joined, suffixes), places - 2**61 * in_val, fits, length)]
    return merge(np.stack([starts, starts + length], axis=1))


def _search(files: Sequence[Path], text: Joined, val: Spans, hashes: tuple[int, int], length: int, out: Path) -> None:
    """For the anchors in one range of hashes."""
    found = []
    for file in files:
        stored = np.load(file, "r")
        low, high = (np.searchsorted(stored[0], np.uint64(hashes[end]), "right" if end else "left") for end in (0, 1))
        found.append(np.array(stored[:, low:high]))
    anchors = np.concatenate(found, axis=1)
    anchors = anchors[:, np.argsort(anchors[0], kind="stable")]
    twice = anchors[0, 1:] == anchors[0, :-1]
    anchors = anchors[:, (np.append(twice, False) | np.append(False, twice))[: anchors.shape[1]]]
    cuts, first, most = [np.empty((0, 2), np.int64)], 0, _BATCH_BYTES // (2 * length)
    while first < anchors.shape[1]:
        end = first + most
        if end < anchors.shape[1] and (group := int(np.searchsorted(anchors[0], anchors[0, end]))) > first:
            end = group
        cuts.append(_repeats_in(text, merge(anchors[1:, first:end].T.astype(np.int64)), val, length))
        first = end
    save_array(out, merge(np.concatenate(cuts)))


def find_repeats(spool: Spool, kept: Mask, val: Spans, length: int, tasks: Tasks) -> Spans:
    """The spans of training text that repeat at least `length` bytes of earlier text or of validation text."""
    parts = enumerate(spool.parts)
    jobs = [(part, int(spool.text.edges[at]), kept[spool.documents_of(at)], length) for at, part in parts]
    count = 1 + sum(tasks.map("anchoring", _anchor_part, jobs)) // _TASK_ANCHORS
    files, outs = [part.file("anchors") for part in spool.parts], [tasks.folder / f"cuts-{n}" for n in range(count)]
    ranges = [(2**64 * n // count, 2**64 * (n + 1) // count - 1) for n in range(count)]
    searches = [(files, spool.text, val, hashes, length, out) for hashes, out in zip(ranges, outs, strict=True)]
    tasks.map("finding repeats", _search, searches)
    return merge(np.concatenate([np.load(out) for out in outs]))
