"""One long stream of token ids, stored as files of raw little-endian integers."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARD_TOKENS = 2**28
_BUFFER_TOKENS = 2**22

Tokens = NDArray[np.integer[Any]]


def write_stream(
    folder: Path, name: str, pieces: Iterable[tuple[bool, Tokens]], vocab_size: int, begin_id: int | None
) -> dict[str, Any]:
    """Write pieces of (whether it opens a document, ids). Returns the entry for the manifest."""
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
    starts, buffered, written, total = array("q"), list[Tokens](), 0, 0

    def flush() -> None:
        nonlocal written
        rest = np.concatenate(buffered).astype(dtype) if buffered else np.empty(0, dtype)
        buffered.clear()
        while len(rest):
            shard, used = divmod(written, SHARD_TOKENS)
            fitting, rest = rest[: SHARD_TOKENS - used], rest[SHARD_TOKENS - used :]
            with (folder / _shard_name(name, shard)).open("ab") as file:
                file.write(fitting.data)
            written += len(fitting)

    for opens_document, ids in pieces:
        if opens_document:
            starts.append(total)
            if begin_id is not None:
                buffered.append(np.array([begin_id], dtype))
                total += 1
        buffered.append(ids)
        total += len(ids)
        if total - written >= _BUFFER_TOKENS:
            flush()
    flush()
    (folder / f"{name}-starts.bin").write_bytes(np.asarray(starts, "<i8").data)
    return {
        "tokens": total,
        "documents": len(starts),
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
        self.text_bytes: int = entry["bytes"]

    def __len__(self) -> int:
        return self._tokens

    def read(self, start: int, stop: int) -> Tokens:
        shard, at = divmod(start, self._shard_tokens)
        head = self._shards[shard][at : at + stop - start]
        return head if len(head) == stop - start else np.concatenate([head, self.read(start + len(head), stop)])

    def documents(self) -> Iterator[Tokens]:
        """Each document's tokens, after its begin token if the tokenizer has one."""
        edges = [*np.fromfile(self._starts, "<i8").tolist(), self._tokens]
        return (self.read(start, stop) for start, stop in pairwise(edges))
