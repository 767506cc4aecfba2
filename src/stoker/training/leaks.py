"""Keeps what a run is scored on out of what it trains on: whole files before preparation, and passages after it."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import xxhash

from stoker import corpus
from stoker.corpus import SourceFile
from stoker.data import Dataset, RawText
from stoker.data.overlap import Scored, find_overlap, write_without
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.training.settings import RunSettings

_BLOCK = 2**20
_HEAD = 256  # bytes, which tell nearly all files apart before either is read whole


class ScoredFiles:
    """The files of `--task` and `--general` that lie among some sources, each by its index in their order."""

    def __init__(self, text: RawText, settings: RunSettings, title: str) -> None:
        """`title` names the sources in messages."""
        self._text, self._title = text, title
        origins = [origin for origin in text.inputs.origins if not origin.is_val]
        self._files = [file for origin in origins for file in origin.files if not file.left_out]
        tasks = dict.fromkeys(_copies(self._files, settings.tasks.files), "--task")
        general_sources = [settings.base.general] if settings.base.general else []
        general = dict.fromkeys(_copies(self._files, general_sources), "--general")
        # Only the start of --general is scored. If it is all that there is, that passage alone is removed later.
        self.flags: dict[int, str] = tasks if self._is_all(general | tasks) else general | tasks

    def _is_all(self, indices: Collection[int]) -> bool:
        return len(indices) == len(self._files)

    def _describe(self, indices: Collection[int]) -> dict[str, str]:
        """Words for the files of each flag."""
        named = {}
        for flag in dict.fromkeys(self.flags[index] for index in indices):
            first, *others = (corpus.shown(self._files[index].path) for index in indices if self.flags[index] == flag)
            named[flag] = f"{first} and {plural(len(others), 'other file')}" if others else first
        return named

    def leave_out(self) -> None:
        """For a new run."""
        if self.flags and self._is_all(self.flags):
            raise StokerError(
                f"{self._describe(self.flags)['--task']} is scored as --task, so it cannot be trained on, and nothing "
                f"else is in {self._title}. Split it into two files, or score it afterwards with `stoker eval`."
            )
        for flag, files in self._describe(self.flags).items():
            log.warning("Left %s out of %s: the run is scored on it, as %s.", files, self._title, flag)
        self._drop(self.flags)

    def leave_out_as_before(self, indices: Collection[int]) -> None:
        """For a run that continues. Its data is settled, though `--task` and `--general` may have changed."""
        for flag, files in self._describe([index for index in self.flags if index not in indices]).items():
            log.warning("This run began with %s in %s, so its score as %s is too good.", files, self._title, flag)
        self._drop(indices)

    def _drop(self, indices: Collection[int]) -> None:
        """The text's fingerprint stays that of all its files."""
        counter = count()  # it counts the files that `self._files` has
        origins = []
        for origin in self._text.inputs.origins:
            files = [file for file in origin.files if origin.is_val or file.left_out or next(counter) not in indices]
            if len(files) == len(origin.files) or not all(file.left_out for file in files):
                origins.append(replace(origin, files=files))
        self._text.inputs = replace(self._text.inputs, origins=origins)


def _copies(files: Sequence[SourceFile], scored: Sequence[str]) -> list[int]:
    """The indices of the files that are among `scored`, or have the content of one. A remote file is not downloaded."""
    if not scored:
        return []
    originals, digest = corpus.find_files(corpus.as_paths(scored)), cache(_digest)

    def same(file: SourceFile, original: SourceFile) -> bool:
        if not (isinstance(file.path, Path) and isinstance(original.path, Path)):
            return file.path == original.path
        if original.left_out or not original.size / 2 <= file.size <= 2 * original.size:
            return False
        return all(digest(file, whole) == digest(original, whole) for whole in (False, True))

    return [index for index, file in enumerate(files) if any(same(file, original) for original in originals)]


def _digest(file: SourceFile, whole: bool) -> int:
    """Of the whole file or of its start, without a byte-order mark and white space, which saving a copy may change."""
    digest = xxhash.xxh3_128()
    with file.open() as stream:
        for block in iter(lambda: stream.read(_BLOCK if whole else 16 * _HEAD), b""):
            content = block.removeprefix(codecs.BOM_UTF8).translate(None, b" \t\r\n")
            if not whole:
                return xxhash.xxh3_128_intdigest(content[:_HEAD])
            digest.update(content)
    return digest.intdigest()


def without_scored(data: Dataset, scored: Scored, scored_title: str, title: str, out: Path) -> Dataset:
    """Return `data` itself if it has none of the `scored` text, and otherwise the rest, written to `out`."""
    spans = find_overlap(data, scored)
    removed = int((spans[:, 1] - spans[:, 0]).sum())
    if not removed:
        return data
    if removed == len(data.train):
        raise StokerError(
            f"All the text of {title} repeats {scored_title}, which is never trained on. Give other text."
        )
    total = plural(len(data.train), "token")
    log.warning("Left %s of %s out of %s: they repeat %s.", f"{removed:,}", total, title, scored_title)
    write_without(data, spans, scored_title, out)
    return Dataset(out)
