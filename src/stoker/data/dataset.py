"""A folder of prepared data, and a preview of it as the model will see it, so that a misread file shows early."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np
import xxhash

from stoker.checkpoint.atomic import MANIFEST, holds, read_record, verify
from stoker.checkpoint.tokenizer_file import read_tokenizer
from stoker.corpus import sources
from stoker.data.mixture import MixtureComponent
from stoker.data.shards import TokenStream
from stoker.errors import StokerError
from stoker.messages import log
from stoker.tokenizer import Tokenizer

# These are for people, and training does not need them.
KEPT, DROPPED, CARD = sources.KEPT, "dropped.jsonl.zst", "card.md"

_OPEN, _CLOSE = "⟦", "⟧"
_ENDS = 200  # characters that are shown at each end of a long stretch
_STRETCHES = 6
_DOCUMENT_TOKENS = 2000


def is_prepared(path: Path) -> bool:
    return holds(path / MANIFEST, "stoker-data")


def _checksums(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Of the files that training reads."""
    return {name: each for name, each in manifest["xxh3_128"].items() if name not in (KEPT, DROPPED, CARD)}


def identity_of(manifest: Mapping[str, Any]) -> str:
    """What a run stores to recognise its data."""
    shares = "".join(f"{each['tokens']}:{each['share']}," for each in manifest.get("mixture", []))
    return xxhash.xxh3_128_hexdigest((json.dumps(_checksums(manifest), sort_keys=True) + shares).encode())


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_record(folder / MANIFEST, "stoker-data")
        manifest = self.manifest
        verify(folder, manifest, _checksums(manifest))
        self.tokenizer = read_tokenizer(folder, manifest["tokenizer"])
        self.train = TokenStream(folder, manifest["train"])
        self.val = TokenStream(folder, manifest["val"])
        self.mixture = [MixtureComponent(**each) for each in manifest.get("mixture", [])]  # empty without weights
        self.identity = identity_of(manifest)

    def listing(self, name: str) -> Path:
        if name not in self.manifest["xxh3_128"]:
            raise StokerError(f"{self.folder} does not list its documents. Prepare its sources into a new folder.")
        verify(self.folder, self.manifest, [name])
        return self.folder / name

    def show(self, name: str) -> Iterator[bytes]:
        """A listing in blocks, since one line may be a whole library."""
        from stoker.corpus.unpacking import zstd

        if (path := self.listing(name)).stat().st_size:
            with zstd.open(path) as file:
                yield from iter(lambda: file.read(2**20), b"")


def show_first(data: Dataset) -> None:
    """The first example of the training stream, or its first document if it has no example."""
    stream, edges = data.train, data.train.edges()
    first = int(np.argmin(stream.is_text())) if stream.has_replies else 0
    start, stop = edges[first : first + 2].tolist()
    if not stream.has_replies:
        ids = stream.read(start, min(stop, start + _DOCUMENT_TOKENS)).tolist()
        text = data.tokenizer.decode(ids)
        log.info("The first document, all of which is learnt:\n%s", _indented(_shortened(text, keep_end=False)))
        return
    replies = stream.replies().reshape(-1, 2)
    inside = replies[(replies[:, 0] >= start) & (replies[:, 0] < stop)] - start
    show_ids("An example", stream.read(start, stop).tolist(), inside.tolist(), data.tokenizer)


def show_ids(
    what: str, ids: Sequence[int], marked: Sequence[Sequence[int]], tokenizer: Tokenizer, use: str = "learnt"
) -> None:
    """`marked` has the ranges of `ids` that are learnt, or put to another `use`."""
    edges = [0, *(edge for reply in marked for edge in reply), len(ids)]
    stretches = [_shortened(tokenizer.decode(list(ids[start:stop]))) for start, stop in pairwise(edges)]
    stretches[1::2] = [f"{_OPEN}{text}{_CLOSE}" for text in stretches[1::2]]
    text = "".join(stretches[:_STRETCHES]) + ("[…]" if any(stretches[_STRETCHES:]) else "")
    legend = f", with what is {use} in {_OPEN} {_CLOSE}" if marked else ""
    log.info("%s as the model sees it%s:\n%s", what, legend, _indented(text))


def _shortened(text: str, keep_end: bool = True) -> str:
    if len(text) <= 3 * _ENDS:
        return text
    return f"{text[:_ENDS]}[…]{text[-_ENDS:]}" if keep_end else f"{text[: 2 * _ENDS]}[…]"


def _indented(text: str) -> str:
    return indent(text, "  | ", lambda line: True)
