"""A folder of prepared data."""

import json
from pathlib import Path

import xxhash

from stoker.data.shards import TokenStream
from stoker.store.folder import MANIFEST, holds, read_record, verify
from stoker.store.tokenizer_file import read_tokenizer


def is_prepared(path: Path) -> bool:
    return holds(path / MANIFEST, "stoker-data")


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = read_record(folder / MANIFEST, "stoker-data")
        verify(folder, manifest, manifest["xxh3_128"])
        self.tokenizer = read_tokenizer(folder, manifest["tokenizer"])
        self.train = TokenStream(folder, manifest["train"])
        self.val = TokenStream(folder, manifest["val"])
        self.identity = xxhash.xxh3_128_hexdigest(json.dumps(manifest["xxh3_128"], sort_keys=True).encode())
