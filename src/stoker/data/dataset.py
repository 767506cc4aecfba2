"""A folder of prepared data."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from stoker.checkpoint.atomic import MANIFEST, holds, read_record, verify
from stoker.checkpoint.tokenizer_file import read_tokenizer
from stoker.corpus import sources
from stoker.data.mixture import MixtureComponent
from stoker.data.shards import TokenStream
from stoker.errors import StokerError

# These are for people, and training does not need them.
KEPT, DROPPED, CARD = sources.KEPT, "dropped.jsonl.zst", "card.md"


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
