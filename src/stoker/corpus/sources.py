"""From the paths and URLs that the user typed to a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import xxhash

from stoker.corpus import objects, remote
from stoker.errors import StokerError
from stoker.messages import log

Source = str | os.PathLike[str]
Sources = Source | Iterable[Any]  # paths, and data itself: see `objects.listed`
Location = Path | str  # a str is an fsspec URL

_CLUTTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class SourceFile:
    path: Location = field(repr=False)  # absolute; a URL may hold credentials, so print `shown(path)`
    named: bool  # typed by the user, so it must be readable; a folder may hold pictures as well
    size: int  # stored bytes; 0 if unknown
    name: str  # relative to its source, so that moving the source changes no id
    version: str = ""  # of a remote file: its ETag or the like
    left_out: str = ""  # why this file or whole folder is never opened: "ignored", "vendored", "generated" or "secret"

    def open(self, seekable: bool = False) -> AbstractContextManager[IO[bytes]]:
        if isinstance(self.path, str):
            return remote.opened(self.path, seekable)
        try:
            return self.path.open("rb")
        except OSError as error:
            raise unreadable(self.path, error) from None


def shown(location: Location) -> str:
    """A location for messages and records: a URL loses its user, password and query."""
    if isinstance(location, str):
        return remote.without_secrets(location)
    return objects.address_of(location) or encodable(str(location))


def encodable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def unreadable(location: Location, error: Exception) -> StokerError:
    cause = getattr(error, "strerror", None) or remote.without_secrets(str(error)) or type(error).__name__
    return StokerError(f"Cannot read {shown(location)}: {cause}.")


def is_hidden(name: str) -> bool:
    return any(part in _CLUTTER or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))


def local_path(source: Source) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib's raises on a name such as ~$notes.txt)


def as_paths(sources: Sources | None) -> list[Location]:
    """Paths for what is on this machine, file:// URLs among them, and other URLs as they are."""
    return [_location(os.fspath(source)) for source in objects.listed(sources)]


def _location(source: str) -> Location:
    if not source:
        raise StokerError("A source is an empty string. Give the path of a file or folder.")
    if local := re.fullmatch(r"(?:file|local)://(?:localhost(?=/))?(.+)", source, re.IGNORECASE):
        return path if (path := local_path(local[1])).exists() else local_path(unquote(local[1]))
    return source if remote.URL.match(source) else local_path(source)


def find_files(sources: Sequence[Location]) -> list[SourceFile]:
    """Every file of every source, once, in an order that does not depend on the file system."""
    if not sources:
        raise StokerError("No source was given. Name a text file or a folder of them.")
    files: dict[Location, SourceFile] = {}
    for source in as_paths(sources):
        try:
            found = _remote_files(source) if isinstance(source, str) else _local_files(source)
        except OSError as error:
            raise unreadable(error.filename or source, error) from None
        if not found:
            raise StokerError(
                f"The folder {shown(source)} is empty, apart from any hidden files. Put text files in it."
            )
        for file in found:
            files.setdefault(file.path if isinstance(file.path, str) else file.path.resolve(), file)
    return list(files.values())


def _remote_files(url: str) -> list[SourceFile]:
    if url.startswith(objects.SCHEME):
        return _local_files(objects.file_of(url))
    listed = sorted(remote.list_files(url), key=lambda file: file.name.split("/"))  # the order of a local folder
    return [
        SourceFile(file.url, file.named, file.size, file.name, file.version)
        for file in listed
        if file.named or not is_hidden(file.name)
    ]


def _local_files(source: Path) -> list[SourceFile]:
    if source.is_file():
        return [SourceFile(source.absolute(), True, source.stat().st_size, encodable(source.name))]
    if source.is_dir():
        root, matches = source, [source]
    elif source.exists():
        raise StokerError(f"{source} is a pipe or a device. Save its text to a file first.")
    elif matches := _matches(source):
        root = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), source.parts[:-1]))
    else:
        raise StokerError(f"The source {source} does not exist. Check the path.")
    return [
        SourceFile(path.absolute(), False, path.stat().st_size, encodable(path.relative_to(root).as_posix()))
        for match in matches
        for path in _walk(match, set())
    ]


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
            if not is_hidden(child.name):
                yield from _walk(child, visited)


def fingerprint(files: Sequence[SourceFile]) -> str:
    """A hash of the files' contents, so an edit changes it and a move does not.

    A remote file that states its version is not downloaded. Its name, size and version stand for it.
    """
    whole = xxhash.xxh3_128()
    for file in files:
        digest = xxhash.xxh3_128()
        if file.version:
            digest.update(f"{file.name} {file.size} {file.version}".encode())
        else:
            with file.open() as stream:
                try:
                    while block := stream.read(2**20):
                        digest.update(block)
                except Exception as error:  # each driver has exceptions of its own
                    raise unreadable(file.path, error) from None
        whole.update(digest.digest())
    return whole.hexdigest()


def check_outside(out: Path, sources: Sequence[Location]) -> None:
    """Refuse to write where a source would read it back."""
    for source in (each for each in as_paths(sources) if isinstance(each, Path)):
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
