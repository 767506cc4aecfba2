"""One long stream of token ids, stored as files of raw little-endian integers."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARD_TOKENS = 2**28

Tokens = NDArray[np.integer[Any]]


def write_stream(folder: Path, name: str, pieces: Iterable[tuple[Any, Tokens]], vocab_size: int) -> dict[str, Any]:
    """Write pieces of (the offsets in it where documents start, ids). Returns the entry for the manifest."""
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
    documents = total = 0
    with (folder / f"{name}-starts.bin").open("wb") as index:
        for starts, ids in pieces:
            index.write((np.asarray(starts, np.int64) + total).astype("<i8").data)
            documents, rest = documents + len(starts), ids.astype(dtype)
            while len(rest):
                shard, used = divmod(total, SHARD_TOKENS)
                fitting, rest = rest[: SHARD_TOKENS - used], rest[SHARD_TOKENS - used :]
                with (folder / _shard_name(name, shard)).open("ab") as file:
                    file.write(fitting.data)
                total += len(fitting)
    return {
        "tokens": total,
        "documents": documents,
        "dtype": dtype.str,
        "shard_tokens": SHARD_TOKENS,
        "shards": [_shard_name(name, shard) for shard in range(-(-total // SHARD_TOKENS))],
        "starts": f"{name}-starts.bin",
    }


def _shard_name(name: str, shard: int) -> str:
    return f"{name}-{shard:05d}.bin"


class TokenStream:
    """The shards of one split, memory-mapped and read as if they were joined."""

    def __init__(self, folder: Path, entry: Mapping[str, Any]) -> None:
        self._shards = [np.asarray(np.memmap(folder / name, entry["dtype"], "r")) for name in entry["shards"]]
        self._shard_tokens: int = entry["shard_tokens"]
        self._tokens: int = entry["tokens"]
        self._starts = folder / entry["starts"]
        self._replies = folder / entry["replies"] if "replies" in entry else None
        self._text_ranges = np.array(entry.get("text", []), np.int64).reshape(-1)  # starts and stops, in turn
        self.text_bytes: int = entry["bytes"]
        self.has_replies = self._replies is not None  # its documents are examples, of which only a part is learnt

    def __len__(self) -> int:
        return self._tokens

    def read(self, start: int, stop: int) -> Tokens:
        shard, at = divmod(start, self._shard_tokens)
        head = self._shards[shard][at : at + stop - start]
        return head if len(head) == stop - start else np.concatenate([head, self.read(start + len(head), stop)])

    def edges(self) -> NDArray[np.int64]:
        """Where each document starts, and where the last one stops."""
        return np.append(np.fromfile(self._starts, "<i8"), self._tokens)

    def replies(self) -> NDArray[np.int64]:
        """Where each reply starts and stops, in turn."""
        assert self._replies
        return np.fromfile(self._replies, "<i8")

    def is_text(self) -> NDArray[np.bool_]:
        """For each document of a stream with replies: whether it is plain text, and so no example."""
        return np.searchsorted(np.sort(self._text_ranges), self.edges()[:-1], "right") % 2 == 1

    def longest_example(self) -> int:
        """Its tokens, or 0 if there is none."""
        return int(np.diff(self.edges())[~self.is_text()].max(initial=0))

    def documents(self) -> Iterator[Tokens]:
        """Each document's tokens, after its begin token if the tokenizer has one."""
        return (self.read(start, stop) for start, stop in pairwise(self.edges().tolist()))
