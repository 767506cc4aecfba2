"""From the paths and URLs that the user typed to a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import xxhash

from stoker.corpus import objects, remote
from stoker.corpus.changes import Snapshot, changed, local_stamp
from stoker.corpus.ignoring import MAX_IGNORE_FILE, Entries, Listing, Project
from stoker.errors import StokerError
from stoker.messages import log
from stoker.records import Reading

Source = str | os.PathLike[str]
Sources = Source | Iterable[Any]  # paths, and data itself: see `objects.listed`
Location = Path | str  # a str is an fsspec URL

KEPT = "documents.jsonl.zst"  # the listing in prepared data

_CLUTTER = {"__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class SourceFile:
    path: Location = field(repr=False)  # absolute; a URL may hold credentials, so print `shown(path)`
    named: bool  # typed by the user, so it must be readable; a folder may hold pictures as well
    size: int  # stored bytes; 0 if unknown
    name: str  # relative to its source, so that moving the source changes no id
    version: str = ""  # of a remote file: its ETag or the like
    left_out: str = ""  # why this file or whole folder is never opened: "ignored", "vendored", "generated" or "secret"
    listed: Snapshot = field(default_factory=Snapshot, repr=False, compare=False)

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """It raises, at the latest when the block ends, if the file has changed since it was listed."""
        if isinstance(self.path, str):
            with remote.opened(self.path, self.listed, seekable) as file:
                yield file
            return
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise unreadable(self.path, error) from None
        with file:
            try:
                yield file
            except Exception:
                self.require_unchanged()  # a change explains what looks like damage
                raise
        self.require_unchanged()

    def require_unchanged(self) -> None:
        """For a local file, where it is cheap enough to ask after every block."""
        if isinstance(self.path, Path) and self.listed.stamp:
            try:
                now = local_stamp(self.path.stat())
            except OSError:
                raise changed(shown(self.path)) from None
            if now != self.listed.stamp:
                raise changed(shown(self.path))


@dataclass(frozen=True)
class Origin:
    """One source."""

    name: str
    files: Sequence[SourceFile]
    text_field: str | None = None
    weight: float | None = None
    is_val: bool = False

    @property
    def is_listing(self) -> bool:
        """Whether it is what prepared data kept, whose fields are Stoker's own."""
        return [file.name for file in self.files] == [KEPT]

    def reading(self, asked: Reading) -> Reading:
        if not self.is_listing:
            return asked
        return Reading(ignored=("source", "split", "edits", "quality"), for_model=True)


@dataclass(frozen=True)
class Inputs:
    origins: Sequence[Origin]  # validation text first, because the first of two duplicates stays
    good: Sequence[Origin] = field(default_factory=list)  # examples for the quality classifier
    excluded: Sequence[SourceFile] = field(default_factory=list)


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
        path = local_path(local[1])
        return path if path.exists() else local_path(unquote(local[1]))
    return source if remote.URL.match(source) else local_path(source)


def find_files(sources: Sequence[Location], everything: bool = False) -> list[SourceFile]:
    """Every file of every source, once, in an order that does not depend on the file system.

    What a project holds besides its text has an entry that is `left_out`, unless `everything` is asked for.
    """
    if not sources:
        raise StokerError("No source was given. Name a text file or a folder of them.")
    groups = []
    for source in as_paths(sources):
        try:
            found = _remote_files(source, everything) if isinstance(source, str) else _local_files(source, everything)
        except OSError as error:
            raise unreadable(error.filename or source, error) from None
        if not found:
            raise StokerError(
                f"The folder {shown(source)} is empty, apart from any hidden files. Put text files in it."
            )
        groups.append(found)
    return [file for group in without_repeats(groups) for file in group]


def without_repeats(groups: Sequence[Sequence[SourceFile]]) -> list[list[SourceFile]]:
    """A file belongs to the first group that reads it. It counts as named if any group names it."""
    placed = [[(_place(file.path), file) for file in group] for group in groups]
    named = {place for group in placed for place, file in group if file.named}
    read = {place for group in placed for place, file in group if not file.left_out}
    if len(groups) > 1:  # a folder that one source leaves out may be another source
        read |= _folders_of(read)
    seen, distinct = set[Location](), list[list[SourceFile]]()
    for group in placed:
        distinct.append([])
        for place, file in group:
            if place not in seen and not (file.left_out and place in read):
                seen.add(place)
                distinct[-1].append(replace(file, named=True) if place in named and not file.named else file)
    return distinct


def _place(location: Location) -> Location:
    return location if isinstance(location, str) else location.resolve()


def _folders_of(places: Iterable[Location]) -> set[Location]:
    parents = {place.parent for place in places if isinstance(place, Path)}
    return {folder for parent in parents for folder in (parent, *parent.parents)}


def _remote_files(url: str, everything: bool) -> list[SourceFile]:
    if url.startswith(objects.SCHEME):
        return _local_files(objects.file_of(url), everything)
    listed = sorted(remote.list_files(url), key=lambda file: file.name.split("/"))  # the order of a local folder
    files = {
        file.name: SourceFile(file.url, file.named, file.size, file.name, file.version, listed=Snapshot(file.stamp))
        for file in listed
    }
    visible = [file for file in files.values() if file.named or not is_hidden(file.name)]
    if everything or any(file.named for file in visible):
        return visible

    def read(name: str) -> bytes:
        with files[name].open() as file:
            return file.read(MAX_IGNORE_FILE)

    project = Listing(read, named=url.partition("*")[2].split("/") + re.findall(r"[^/]*\*[^/]*", url))
    for name in files:
        project.add(name)
    project.spare_if_all_ignored(file.name for file in visible)
    found: dict[str, SourceFile] = {}
    for file in visible:
        name, reason = project.left_out(file.name)
        place = str(file.path).rsplit("/", file.name.removeprefix(name).count("/") + 1)[0] + "/"
        entry = SourceFile(file.path if name == file.name else place, False, 0, name, left_out=reason)
        found.setdefault(name, entry if reason else file)
    return list(found.values())


def _local_files(source: Path, everything: bool) -> list[SourceFile]:
    if source.is_file():
        return [_local_file(source, source.name, named=True)]
    if source.is_dir():
        root, matches = source, [source]
    elif source.exists():
        raise StokerError(f"{source} is a pipe or a device. Save its text to a file first.")
    elif matches := _matches(source):
        root = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), source.parts[:-1]))
    else:
        message = f"The source {source} does not exist. Check the path."
        if " " in str(source) and str(source) == source.stem:
            message += ' In Python, give short texts as records: [{"text": ...}].'
        raise StokerError(message)

    def read(name: str) -> bytes:
        with (root / name).open("rb") as file:
            return file.read(MAX_IGNORE_FILE)

    project = Project(cache(partial(_entries, root)), read, named=source.parts[len(root.parts) :])

    def walk() -> list[SourceFile]:
        found: dict[str, SourceFile] = {}
        for match in matches:
            name = "/".join(match.relative_to(root).parts)
            for file in _walk(root, name, None if everything else project, set()):
                found.setdefault(file.name, file)
        return list(found.values())

    files = walk()
    return walk() if not everything and project.spare_if_all_ignored(file.name for file in files) else files


def _local_file(path: Path, name: str, named: bool = False) -> SourceFile:
    status = path.stat()
    return SourceFile(path.absolute(), named, status.st_size, encodable(name), listed=Snapshot(local_stamp(status)))


def _entries(root: Path, folder: str) -> Entries:
    """Empty for a folder that cannot be listed, which the walk then reports."""
    with suppress(OSError), os.scandir(root / folder) as entries:
        return {entry.name: entry.is_dir() for entry in entries if entry.is_dir() or entry.is_file()}
    return {}


def _matches(pattern: Path) -> list[Path]:
    return [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]  # noqa: PTH207


def _walk(root: Path, name: str, project: Project | None, visited: set[Path]) -> Iterator[SourceFile]:
    path = root / name
    is_file = path.is_file()
    if not is_file and not path.is_dir():
        if path.is_symlink() and not path.exists():
            log.warning("Skipped %s, a link to something that is not there.", path)
        return
    if name and not is_file:
        name += "/"
    outermost, reason = project.left_out(name) if project and name else (name, "")
    if reason:
        yield SourceFile((root / outermost).absolute(), False, 0, encodable(outermost), left_out=reason)
    elif is_file:
        yield _local_file(path, name)
    elif path.resolve() not in visited:  # links may form a loop
        visited.add(path.resolve())
        for child in sorted(child.name for child in path.iterdir()):
            if not is_hidden(child):
                yield from _walk(root, name + child, project, visited)


def fingerprint(files: Sequence[SourceFile]) -> str:
    """A hash of the files' contents, so an edit changes it and a move does not.

    A remote file that states its version is not downloaded. Its name, size and version stand for it.
    """
    whole = xxhash.xxh3_128()
    for file in files:
        if file.left_out:
            continue
        digest = xxhash.xxh3_128()
        if file.version:
            digest.update(f"{file.name} {file.size} {file.version}".encode())
        else:
            with file.open() as stream:
                try:
                    while block := stream.read(2**20):
                        digest.update(block)
                except StokerError:
                    raise
                except Exception as error:  # each driver has exceptions of its own
                    raise unreadable(file.path, error) from None
            if isinstance(file.path, str):  # nothing else would show that it changes before it is read
                file.listed.digest = digest.digest()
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
