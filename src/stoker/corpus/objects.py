"""Python objects as sources: strings, records, a `datasets.Dataset` or a DataFrame.

Each is written once, as JSON Lines, to a private temporary folder that lasts as long as the process. From then on it
goes by an address, `python://records-HASH.jsonl`, that depends only on its content. So ids, messages and stored
settings are the same in every call and on every rank.
"""

import datetime
import decimal
import json
import math
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import xxhash

from stoker.errors import StokerError

SCHEME = "python://"

_FOLDER_PREFIX = "stoker-objects-"
_FOLDER_VARIABLE = "STOKER_OBJECTS"  # tells the ranks that this process starts where the files are
_PATH_SHAPE = re.compile(
    r"([a-z0-9]+::)*[a-z][a-z0-9+]+://\S*"  # a URL
    r"|(~?/|\.\.?/|[a-z]:\\)[^/\s*].*"  # it starts at a root
    r"|.*[\w*?\]}]\.[a-z][a-z0-9]{0,8}(@[\d.]+%?)?"  # it ends in an extension
    r"|[^/!?,]+/[^!?,]*[^!?,.]"  # it has folders, and is no sentence
    r"|[!-~]*[/\\*@][!-~]*",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"\n|\w \S.*[.!?][\"'”’)]?\s*$|[。！？，]")
_LONGEST_PATH = 1024
_MOST_PATH_SPACES = 8  # in a whole list of names, none of which exists
_MOST_BARE_NAMES = 100
_AS_RECORDS = 'Texts can also be given as records: [{"text": text} for text in texts].'


def listed(sources: Any) -> list[str | os.PathLike[str]]:
    """The paths and URLs among `sources`, and an address for each object that holds data itself."""
    return [] if sources is None else _listed(sources, nested=False)


def file_of(address: str) -> Path:
    folder = os.environ.get(_FOLDER_VARIABLE)
    if not folder or not (path := Path(folder, address.removeprefix(SCHEME))).is_file():
        raise StokerError(f"{address} stood for data in a Python program that has ended. Give the data again.")
    return path


def address_of(path: Path) -> str | None:
    """None for any file that was not written here."""
    return SCHEME + path.name if _FOLDER_PREFIX in str(path) and path.parent.name.startswith(_FOLDER_PREFIX) else None


def _listed(sources: Any, nested: bool) -> list[str | os.PathLike[str]]:
    if isinstance(sources, str | os.PathLike):
        return [sources]
    if _is_a(sources, "pandas", "DataFrame"):
        if repeated := list(sources.columns[sources.columns.duplicated()]):
            raise StokerError(f"The DataFrame has two columns called '{repeated[0]}'. Rename one.")
        return [_write(sources.to_dict("records"), "records")]
    if _is_a(sources, "datasets", "Dataset") or _is_a(sources, "datasets", "IterableDataset"):
        if getattr(sources, "format", {}).get("type") in ("pandas", "arrow", "polars"):  # each row would be a table
            sources = sources.with_format(None, sources.format["columns"])
        return [_write(sources, "records")]
    if _is_a(sources, "datasets", "DatasetDict") or _is_a(sources, "datasets", "IterableDatasetDict"):
        splits = ", ".join(map(str, sources))
        raise StokerError(f"This data set has splits ({splits}). Give one of them, as in data['train'].")
    if isinstance(sources, Mapping | bytes) or not isinstance(sources, Iterable):
        raise StokerError(
            f"A source is a path, a URL, a list of strings or of records, or a Dataset, not {type(sources).__name__}."
        )
    items = iter(sources)
    first = list(islice(items, 1))
    if first and _is_record(first[0]) and not isinstance(sources, Sequence):  # it may be too large to hold
        return [_write(chain(first, items), "records")]
    return _of_list([*first, *items], nested)


def _of_list(items: list[Any], nested: bool) -> list[str | os.PathLike[str]]:
    """The list's own records become one source, and so do its texts. Each stands where its first item stood."""
    if _are_rows(items):
        raise StokerError(
            "A list of sources holds rows whose fields have no names. Give each as a record, as in "
            '[{"prompt": prompt, "completion": completion} for prompt, completion in rows].'
        )
    strings = [item for item in items if isinstance(item, str) and not isinstance(item, os.PathLike)]
    are_texts = _are_texts(strings, nested)
    groups: dict[str, list[Any]] = {}
    found: list[Any] = []
    for item in items:
        if _is_record(item):
            kind = "records"
        elif are_texts and (isinstance(item, str) or _is_missing(item)):
            kind, item = "strings", {"text": item}
        else:
            found += _listed(item, nested=True)
            continue
        if kind not in groups:
            groups[kind] = []
            found.append((groups[kind], kind))
        groups[kind].append(item)
    return [_write(*each) if isinstance(each, tuple) else each for each in found]


def _are_rows(items: list[Any]) -> bool:
    """Such as pairs of a question and its answer, each of which would otherwise be a source of two texts."""
    if len(items) < 2 or not all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items):
        return False
    if len(items[0]) < 2 or not all(isinstance(cell, str | int | float | None) for item in items for cell in item):
        return False
    is_shaped_so = isinstance(items[0], tuple) or len(items) > len(items[0])
    return is_shaped_so and _are_texts([cell for cell in items[0] if isinstance(cell, str)], nested=True)


def _are_texts(strings: list[str], nested: bool) -> bool:
    """In doubt they are paths, because a path that is wrong gives an error, and a text that is wrong gives none."""
    short = [string for string in strings if len(string) <= _LONGEST_PATH and "\n" not in string]
    existing = {string for string in short if re.search(r"\w", string) and os.path.lexists(os.path.expanduser(string))}  # noqa: PTH111
    paths = [string for string in short if string in existing or _is_path_shaped(string)]
    if not strings or 2 * len(paths) > len(strings):
        return False
    if nested:
        return len(paths) < len(strings) / 2 or not existing
    others = list(set(strings).difference(paths))
    if not (
        len(strings) > _MOST_BARE_NAMES
        or sum(string.count(" ") for string in others) > _MOST_PATH_SPACES
        or any(len(string) > _LONGEST_PATH // 8 or _SENTENCE.search(string) for string in others)
    ):
        return False
    few = len(strings) <= _MOST_BARE_NAMES
    if doubtful := [path for path in paths if path in existing or (few and " " not in path)]:
        raise StokerError(
            f"A list of sources holds both texts and what seems a path, '{doubtful[0].partition('?')[0][-80:]}'. "
            f"Put the texts in a list of their own, as in [path, texts] or [texts]. {_AS_RECORDS}"
        )
    return True


def _is_path_shaped(string: str) -> bool:
    return string.count(" ") <= _MOST_PATH_SPACES and bool(_PATH_SHAPE.fullmatch(string))


def _is_a(value: Any, module: str, name: str) -> bool:
    """A library that the user has not imported cannot have made the value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_record(item: Any) -> bool:
    """A list of turns is one record, a chat."""
    if isinstance(item, list | tuple):
        return bool(item) and all(
            isinstance(turn, Mapping) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in item
        )
    return isinstance(item, Mapping) and not any(
        _is_a(item, "datasets", name) for name in ("DatasetDict", "IterableDatasetDict")
    )


def _is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX)


def _write(records: Iterable[Any], kind: str) -> str:
    folder, digest = Path(_folder().name), xxhash.xxh3_64()
    os.environ[_FOLDER_VARIABLE] = str(folder)
    unfinished = folder / uuid.uuid4().hex
    try:
        with unfinished.open("wb") as file:
            for line in _lines(records):
                digest.update(line)
                file.write(line)
            if not file.tell():
                raise StokerError("A data set that was given as a source has no rows.")
        if not (path := folder / f"{kind}-{digest.hexdigest()}.jsonl").exists():  # if it does, it may be in use
            unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return SCHEME + path.name


def _lines(records: Iterable[Any]) -> Iterator[bytes]:
    encode = json.JSONEncoder(default=_as_json).encode
    for number, record in enumerate(records, 1):
        if not _is_record(record):
            raise StokerError(f"Record {number} of a source is {type(record).__name__}, and not a dict of fields.")
        fields = record if isinstance(record, Mapping) else {"messages": record}
        parts = []
        for name, value in fields.items():
            try:
                parts.append(f"{encode(str(name))}: {encode(None if _is_missing(value) else value)}")
            except (TypeError, ValueError, RecursionError) as error:
                raise StokerError(
                    f"The field '{name}' of record {number} cannot be read as text or numbers ({error}). "
                    "Convert it, or remove it."
                ) from None
        yield f"{{{', '.join(parts)}}}\n".encode()


def _as_json(value: Any) -> Any:
    if _is_missing(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return None  # as a Parquet file's binary columns are passed over
    if isinstance(value, set | frozenset):
        return sorted(value)  # a set's own order differs between processes
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds {type(value).__name__}")
