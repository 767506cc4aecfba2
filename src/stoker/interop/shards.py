"""The safetensors files of a Hugging Face folder, read one tensor at a time."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from stoker.checkpoint.bundle import WEIGHTS
from stoker.errors import StokerError
from stoker.tokenizer.huggingface import read_json
from stoker.tokenizer.loading import refuse_pointer

INDEX = f"{WEIGHTS}.index.json"
FLOATS = ("F64", "F32", "F16", "BF16")


def shard_names(folder: Path) -> list[str]:
    """As in transformers, a whole file comes before an index."""
    return sorted(set(_weight_map(folder).values())) or [WEIGHTS]


def _weight_map(folder: Path) -> dict[str, str]:
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).exists():
        return {}
    files = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(file, str) for file in files.values())):
        raise StokerError(f"{folder / INDEX} has no 'weight_map' from tensors' names to files' names.")
    for file in files.values():
        # Judged by the name, since the hub's cache links every file to elsewhere. Windows' rules cover both kinds.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts:
            raise StokerError(f"{folder / INDEX} names {file!r}, which is outside the model's folder.")
    return files


class Shards(Mapping[str, Tensor]):
    """Only headers are read at first. A tensor maps its file for as long as it lives, and nothing is cached."""

    def __init__(self, folder: Path, name: str) -> None:
        self._source, self._files = name, dict[str, Path]()
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        listed = _weight_map(folder)
        for file in shard_names(folder):
            if not (folder / file).is_file():
                why = "The folder is incomplete" if listed else "Stoker reads weights only as safetensors"
                raise StokerError(f"{name} has no {file}. {why}.")
            with opened(folder / file) as stored:
                for key in stored.keys():  # noqa: SIM118  (it is no mapping)
                    if listed.get(key, file) == file:
                        header = stored.get_slice(key)
                        self._files[key] = folder / file
                        self._headers[key] = tuple(header.get_shape()), header.get_dtype()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        with opened(self._files[key]) as stored:
            return stored.get_tensor(key)

    def require(self, key: str, shape: tuple[int, ...], packed: bool = False) -> None:
        """Check a tensor against config.json. `packed` says that the spec has it quantised."""
        if key in self and (dtype := self._headers[key][1]) not in FLOATS:
            raise StokerError(f"{self._source} is quantised: '{key}' is {dtype}. Give the model that it was made from.")
        self._require(key, shape, FLOATS)

    def _require(self, key: str, shape: tuple[int, ...], dtypes: Collection[str]) -> None:
        if key not in self:
            raise StokerError(f"{self._source} has no tensor '{key}'. It is incomplete, or not as config.json says.")
        found, dtype = self._headers[key]
        if dtype not in dtypes:
            raise StokerError(f"In {self._source}, the type of '{key}' does not agree with config.json: it is {dtype}.")
        if (found or (1,)) != shape:
            raise StokerError(
                f"In {self._source}, the shape of '{key}' does not agree with config.json: it is {found}, not {shape}."
            )


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as stored:
            yield stored
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error}.") from None
    except SafetensorError as error:
        refuse_pointer(path)
        raise StokerError(f"{path} is damaged: {error}.") from None
