"""From the paths that the user typed to a list of files."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from stoker.errors import StokerError
from stoker.messages import log

Source = str | os.PathLike[str]
Sources = Source | Iterable[Source]
Location = Path | str  # a str is an fsspec URL

_CLUTTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    named: bool  # typed by the user, so it must be readable; a folder may hold pictures as well
    size: int  # stored bytes; 0 if unknown
    name: str  # relative to its source, so that moving the source changes no id


def shown(location: Location) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", location) if isinstance(location, str) else str(location)


def local_path(source: Source) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib's raises on a name such as ~$notes.txt)


def as_paths(sources: Sources | None) -> list[Location]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources or [])
    for source in (os.fspath(each) for each in listed):
        if not source:
            raise StokerError("A source is an empty string. Give the path of a file or folder.")
        if re.match(r"[a-z][a-z0-9+]+://", source):
            raise StokerError(f"{source} is a URL. Download it, and give the path of the file.")
    return [local_path(source) for source in listed]


def find_files(sources: Sequence[Location]) -> list[SourceFile]:
    """Every file of every source, once, in an order that does not depend on the file system."""
    if not sources:
        raise StokerError("No source was given. Name a text file or a folder of them.")
    files: dict[Path, SourceFile] = {}
    for source in map(Path, sources):
        if source.is_file():
            found = [SourceFile(source.absolute(), True, source.stat().st_size, source.name)]
        elif source.exists() and not source.is_dir():
            raise StokerError(f"{source} is a pipe or a device. Save its text to a file first.")
        elif matches := [source] if source.exists() else _matches(source):
            found = [
                SourceFile(path.absolute(), False, path.stat().st_size, os.path.relpath(path, source))
                for match in matches
                for path in _walk(match, set())
            ]
        else:
            raise StokerError(f"The source {source} does not exist. Check the path.")
        if not found:
            raise StokerError(f"The folder {source} is empty, apart from any hidden files. Put text files in it.")
        for file in found:
            files.setdefault(file.path.resolve(), file)
    return list(files.values())


def _matches(pattern: Path) -> list[Path]:
    return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]  # noqa: PTH207


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_symlink() and not path.exists():
        log.warning("Skipped %s, a link to something that is not there.", path)
    elif path.is_dir() and path.resolve() not in visited:  # links may form a loop
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name not in _CLUTTER:
                yield from _walk(child, visited)


def fingerprint(files: Sequence[SourceFile]) -> str:
    """A hash of the files' contents, so an edit changes it and a move does not."""
    whole = xxhash.xxh3_128()
    for file in files:
        try:
            with file.path.open("rb") as stream:
                whole.update(hashlib.file_digest(stream, xxhash.xxh3_128).digest())  # type: ignore[arg-type]
        except OSError as error:
            raise StokerError(f"Cannot read {file.path}: {error.strerror}.") from None
    return whole.hexdigest()


def check_outside(out: Path, sources: Sequence[Location]) -> None:
    """Refuse to write where a source would read it back."""
    for source in map(Path, sources):
        folders = [source]
        if not source.exists() and "**" in source.parts:
            folders = _matches(Path(*source.parts[: source.parts.index("**")]))
        elif not source.exists():
            # `out` itself will match a pattern such as texts/*, once it exists.
            reached = any(path.match(str(source.resolve())) for path in (out.resolve(), *out.resolve().parents))
            folders = [out] if reached else _matches(source)
        if any(out.resolve().is_relative_to(folder.resolve()) for folder in folders if not folder.is_file()):
            raise StokerError(
                f"--out {out} is inside the source {source}, and Stoker never writes there. Choose a folder outside it."
            )
