"""From a stored file to the plain streams inside it: compression and archives, within limits."""

import bz2
import copy
import gzip
import io
import lzma
import math
import re
import sys
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any

from stoker.corpus.ignoring import IGNORE_FILES, MAX_IGNORE_FILE, Listing, is_installed
from stoker.corpus.remote import without_secrets
from stoker.corpus.sources import SourceFile, encodable, is_hidden, shown
from stoker.errors import StokerError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

BLOCK = 2**20
FREE_EXPANSION = 2**28  # bytes that any file may expand to
MAX_RATIO = 250  # and so many more for each stored byte; prose has 3 to 5, and logs up to 100
MAX_LAYERS = 5  # a .jsonl.gz in a .tar.gz has three
MAX_HELD = 2**27  # bytes of zip and Parquet files that are inside something else, and so are held in memory
LOOK_AHEAD = 2**25  # bytes of a tar's members that are held, because the .gitignore for them may come after them

_COMPRESSED_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_MOST_LISTED = 2**17  # names of a tar's members that are kept in mind
# An Office or EPUB file is a zip file too, and has a reader of its own.
_ZIP = re.compile(rb"PK\x03\x04(?!.{26}(mimetype|\[Content_Types]|_rels/|docProps/|word/[\w/]+\.xml|xl/))", re.DOTALL)
_TAR_SUFFIXES = {".tar", ".tgz", ".txz", ".tbz2", ".tzst"}


class Damaged(StokerError):
    def __init__(self, label: str, cause: object = None, where: str = "") -> None:
        self.label, self.cause = label, without_secrets(str(cause)) or type(cause).__name__
        super().__init__(f"{label} is damaged or cut off{where} ({self.cause}). Replace it or leave it out.")

    def __reduce__(self) -> tuple[Any, ...]:
        return StokerError, self.args

    def after(self, label: str, unit: str, number: int) -> "Damaged":
        """The same error, told by a reader that knows how far it came."""
        return Damaged(label, self.cause, f" after {unit} {number}" if number else f" at {unit} 1")


@contextmanager
def as_damage(label: str) -> Iterator[None]:
    """Around a library's reading of the user's bytes, where what it may raise is not documented."""
    try:
        yield
    except (StokerError, MemoryError):
        raise
    except Exception as error:
        raise Damaged(label, error) from None


class Expansion:
    """What one stored file has grown to. The limit follows the bytes read, so a bomb is refused at its start."""

    def __init__(self, label: str) -> None:
        self.label, self.held = label, 0
        self._by_layer = Counter[int]()

    def count(self, layer: int, size: int) -> None:
        self._by_layer[layer] += size
        if layer:
            self.check(self._by_layer[layer])

    def check(self, size: int) -> None:
        if size > FREE_EXPANSION + MAX_RATIO * self._by_layer[0]:
            raise StokerError(
                f"{self.label} expands past the limit of {FREE_EXPANSION >> 20} MiB plus {MAX_RATIO} times its size. "
                "If you trust it, unpack it and give the result."
            )


class Stream:
    """Bytes that are read once, from the start. `head` is the first block, for telling what they are.

    Damage is raised only after the bytes before it have been read, so that a reader can say where it is.
    """

    def __init__(self, source: IO[bytes], file: SourceFile, outer: "Stream | None" = None, member: str = "") -> None:
        self.file = file
        self.left_out = file.left_out  # why it was not opened, and so is empty
        self.name: str = (outer.name if outer else file.name) + (member and f"/{member}")
        self.label: str = (outer.label if outer else shown(file.path)) + (member and f"/{member}")
        self.is_member: bool = bool(member or (outer and outer.is_member))
        self.layer: int = outer.layer + 1 if outer else 0
        self.expansion: Expansion = outer.expansion if outer else Expansion(self.label)
        if self.layer > MAX_LAYERS:
            raise StokerError(
                f"{self.label} is inside more than {MAX_LAYERS} layers of archives and compression. Unpack it first."
            )
        self._pull = getattr(source, "read1", source.read)
        self._step = 2**14 if outer else BLOCK  # zipfile expands all that it is asked to read
        self._damage: Damaged | None = None
        self._ended = False  # aiohttp complains of reads after the end
        self.head = self._next_block()
        self._block = io.BytesIO(self.head)
        if not self.head:
            self.raise_damage()

    @property
    def suffix(self) -> str:
        """The extension, in lower case and without those of compression."""
        _, dot, extension = _COMPRESSED_SUFFIXES.sub("", self.name.rpartition("/")[2].lower()).rpartition(".")
        return dot and dot + extension

    def read(self, size: int) -> bytes:
        parts = [self._block.read(size)]
        while (size := size - len(parts[-1])) and (block := self._next_block()):
            self._block = io.BytesIO(block)
            parts.append(self._block.read(size))
        data = b"".join(parts)
        if size and not data:
            self.raise_damage()
        if not self.layer:
            self.expansion.count(0, len(data))
        return data

    def raise_damage(self) -> None:
        if self._damage:
            raise self._damage

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The same bytes for a format whose index is at its end. Nothing may have been read."""
        if not self.layer:
            with self.file.open(seekable=True) as file:
                self.expansion.count(0, file.seek(0, io.SEEK_END))
                yield file
            return
        held, before = io.BytesIO(), self.expansion.held
        while block := self.read(BLOCK):
            self.expansion.held += held.write(block)
            if self.expansion.held > MAX_HELD:
                raise StokerError(
                    f"{self.label} is over the limit of {MAX_HELD >> 20} MiB for a zip or Parquet file that is "
                    "compressed or in an archive. Unpack it first."
                )
        yield held
        self.expansion.held = before

    def _next_block(self) -> bytes:
        parts, size = list[bytes](), 0
        try:
            with as_damage(self.label):
                while not (self._damage or self._ended) and size < BLOCK:
                    part = self._pull(min(self._step, BLOCK - size))
                    parts.append(part)
                    size, self._ended = size + len(part), not part
        except Damaged as error:
            self._damage = error
        if self.layer:
            self.expansion.count(self.layer, size)
        elif parts:
            self.file.require_unchanged()
        return b"".join(parts)


def streams(file: SourceFile) -> Iterator[Stream]:
    """The file's content, or each member's if it is an archive. Read one before asking for the next."""
    if file.left_out:
        yield Stream(io.BytesIO(), file)
        return
    with file.open() as stored:
        yield from _unpacked(Stream(stored, file))


def _unpacked(stream: Stream) -> Iterator[Stream]:
    head, suffix = stream.head, stream.suffix
    if opener := next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None):
        with opener(stream, "rb") as expanded:
            yield from _unpacked(Stream(expanded, stream.file, stream))
    elif (head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]) or (head and suffix in _TAR_SUFFIXES):
        yield from _tar_members(stream)
    elif (head and suffix == ".zip") or (not suffix and _ZIP.match(head)):  # not .docx, .jar, .npz
        yield from _zip_members(stream)
    else:
        yield stream


def _member_name(name: str) -> str:
    return encodable(name).removeprefix("./").lstrip("/")


class _Members(Listing):
    """An archive as a project. A folder in it that has the archive's own name counts as named."""

    def __init__(self, archive: Stream, read: Callable[[str], bytes]) -> None:
        self.stem = _COMPRESSED_SUFFIXES.sub("", archive.name.rpartition("/")[2]).rpartition(".")[0]
        super().__init__(read, named=[self.stem])
        self._archive, self._listed = archive, set[str]()

    def streams(self, name: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> Iterator[Stream]:
        """A member's streams. One that stays out is not opened, and a folder of them gives one empty stream."""
        archive, (outermost, reason) = self._archive, self.left_out(name)
        if not reason:
            with opener() as source:
                yield from _unpacked(Stream(source, archive.file, archive, name))
        elif outermost not in self._listed:
            self._listed.add(outermost)
            stream = Stream(io.BytesIO(), archive.file, archive, outermost)
            stream.left_out = reason
            yield stream


class _TarInput:
    """One tar archive within a stream, as the file that tarfile expects. It only moves forward."""

    def __init__(self, stream: Stream, first_block: bytes) -> None:
        self._stream, self._unread, self._position = stream, first_block, 0
        self.last_read = b""
        self.allowance = math.inf  # the bytes that may be read, since tarfile holds a header of any length

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < position and self._take(min(BLOCK, position - self._position)):
            pass

    def read(self, size: int) -> bytes:
        self.allowance -= size
        if self.allowance < 0 or size < 0:
            raise tarfile.ReadError("a header is over 1 MiB")
        self.last_read = self._take(size)
        return self.last_read

    def _take(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        data += self._stream.read(size - len(data))
        self._position += len(data)
        return data


def _tar_files(stream: Stream) -> Iterator[tuple[tarfile.TarInfo, Any]]:
    """Each file's header and content. Reading on past the end finds joined archives and the compression's checksum."""
    closed = False
    while block := stream.read(tarfile.BLOCKSIZE):
        if not block.strip(b"\0") and (closed or len(block) == tarfile.BLOCKSIZE):
            closed = True
            continue
        source: Any = _TarInput(stream, block)
        source.allowance = BLOCK
        with tarfile.open(fileobj=source, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                source.allowance = math.inf
                if member.isfile():
                    yield member, archive.extractfile(member)
                source.allowance = BLOCK
        # tarfile takes a missing or damaged header for the end of the archive.
        if source.last_read != bytes(tarfile.BLOCKSIZE):
            stream.raise_damage()
            whole = len(source.last_read) == tarfile.BLOCKSIZE
            raise tarfile.ReadError("a header is invalid" if whole else "it has no end mark")
        closed = True


def _tar_members(stream: Stream) -> Iterator[Stream]:
    ignore_files: dict[str, bytes] = {}
    members, where = _Members(stream, ignore_files.__getitem__), ""

    def files() -> Iterator[tuple[str, int, IO[bytes]]]:
        nonlocal where
        for number, (header, content) in enumerate(_tar_files(stream)):
            name, where = _member_name(header.name), f" at or after its member {encodable(header.name)}"
            if name.rpartition("/")[2] in IGNORE_FILES:
                ignore_files[name] = content.read(MAX_IGNORE_FILE)
            if name in ignore_files or number < _MOST_LISTED:
                members.add(name)
            if not is_hidden(name):
                yield name, header.size, content

    try:
        with as_damage(stream.label):
            rest, held, room = files(), list[tuple[str, int, IO[bytes]]](), LOOK_AHEAD
            for name, size, content in rest:
                unwanted = is_installed(name) and not is_installed(f"{members.stem}/")
                room -= tarfile.BLOCKSIZE + (0 if unwanted else size)
                if room < 0:
                    held.append((name, size, content))
                    break
                held.append((name, size, io.BytesIO(b"" if unwanted else content.read())))
            else:
                members.spare_if_all_ignored(name for name, _, _ in held)
            for name, _, content in chain(held, rest):
                yield from members.streams(name, partial(closing, content))
    except Damaged as error:
        raise Damaged(stream.label, error.cause, where) from None


def open_zip(file: IO[bytes], label: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except StokerError:
        raise
    except Exception:
        raise Damaged(label, "it does not end with a zip file's list of members") from None


def _zip_members(stream: Stream) -> Iterator[Stream]:
    with stream.seekable() as file:
        archive = open_zip(file, stream.label)
        names = {info: _member_name(info.filename.replace("\\", "/")) for info in archive.infolist()}
        names = {info: name for info, name in names.items() if name and not name.endswith("/")}
        by_name = {name: info for info, name in names.items()}

        def opened(info: zipfile.ZipInfo) -> IO[bytes]:
            label = f"{stream.label}/{names[info]}"
            if info.flag_bits & 1:
                raise StokerError(f"{label} is encrypted. Unpack the archive first.")
            with as_damage(label):
                try:
                    return archive.open(_as_stored(info) if info.compress_type == zipfile.ZIP_BZIP2 else info)
                except NotImplementedError:
                    message = f"{label} is compressed in a way that Stoker cannot read. Unpack it first."
                    raise StokerError(message) from None

        def read(name: str) -> bytes:
            with opened(by_name[name]) as source:
                return next(_unpacked(Stream(source, stream.file, stream, name))).head

        members = _Members(stream, read)
        for name in by_name:
            members.add(name)
        visible = {info: name for info, name in names.items() if not is_hidden(name)}
        members.spare_if_all_ignored(visible.values())
        stream.expansion.check(sum(info.file_size for info, name in visible.items() if not members.left_out(name)[1]))
        for info, name in sorted(visible.items(), key=lambda member: member[1].split("/")):
            yield from members.streams(name, partial(opened, info))


def _as_stored(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """zipfile expands bzip2 without bound. As stored, the member is a bzip2 file with checksums of its own."""
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC
    return stored
