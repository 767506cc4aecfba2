"""From a stored file to the plain streams inside it: compression and archives, within limits."""

import bz2
import copy
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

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

_COMPRESSED_SUFFIXES = re.compile(r"(\.(gz|gzip|xz|bz2|zst|zstd))+$")
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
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
                    parts.append(part := self._pull(min(self._step, BLOCK - size)))
                    size, self._ended = size + len(part), not part
        except Damaged as error:
            self._damage = error
        if self.layer:
            self.expansion.count(self.layer, size)
        return b"".join(parts)


def streams(file: SourceFile) -> Iterator[Stream]:
    """The file's content, or each member's if it is an archive. Read one before asking for the next."""
    with file.open() as stored:
        yield from _unpacked(Stream(stored, file))


def _unpacked(stream: Stream) -> Iterator[Stream]:
    head, suffix = stream.head, stream.suffix
    if opener := next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None):
        with opener(stream, "rb") as expanded:
            yield from _unpacked(Stream(expanded, stream.file, stream))
    elif (head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]) or (head and suffix in _TAR_SUFFIXES):
        yield from _tar_members(stream)
    elif (head and suffix == ".zip") or (not suffix and head.startswith(b"PK\x03\x04")):  # not .docx, .jar, .npz
        yield from _zip_members(stream)
    else:
        yield stream


def _member(source: IO[bytes], archive: Stream, name: str) -> Iterator[Stream]:
    return _unpacked(Stream(source, archive.file, archive, encodable(name).removeprefix("./").lstrip("/")))


def _tar_members(stream: Stream) -> Iterator[Stream]:
    closed = False  # whether the last block was an end mark

    class Header(tarfile.TarInfo):
        """Left to itself, tarfile takes a missing or damaged header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal closed
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                    closed = True
                elif not closed or isinstance(error, tarfile.InvalidHeaderError):  # type: ignore[attr-defined]
                    raise tarfile.ReadError(str(error).replace("empty header", "it has no end mark")) from None
                raise
            closed = False
            return header

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            if self.type in b"LKxXg" and self.size > BLOCK:  # long names and attributes, which are read whole
                raise tarfile.ReadError("a header is over 1 MiB")
            return super()._proc_member(archive)  # type: ignore[misc]

    where = ""
    try:
        # Reading past the end mark finds archives that were joined, and reaches the compression's checksum.
        with (
            as_damage(stream.label),
            tarfile.open(fileobj=stream, mode="r|", tarinfo=Header, ignore_zeros=True) as archive,  # type: ignore[call-overload]
        ):
            while member := archive.next():
                archive.members.clear()
                where = f" at or after its member {encodable(member.name)}"
                if member.isfile() and not is_hidden(member.name):
                    yield from _member(archive.extractfile(member), stream, member.name)
    except Damaged as error:
        raise Damaged(stream.label, error.cause, where) from None


def _zip_members(stream: Stream) -> Iterator[Stream]:
    with stream.seekable() as file:
        try:
            archive = zipfile.ZipFile(file)
        except Exception:
            raise Damaged(stream.label, "it does not end with a zip file's list of members") from None
        members = {info: info.filename.replace("\\", "/") for info in archive.infolist()}
        members = {info: name for info, name in members.items() if not name.endswith("/") and not is_hidden(name)}
        stream.expansion.check(sum(info.file_size for info in members))
        for info, name in sorted(members.items(), key=lambda member: member[1].split("/")):
            if info.flag_bits & 1:
                raise StokerError(f"{stream.label}/{name} is encrypted. Unpack the archive first.")
            with as_damage(f"{stream.label}/{name}"):
                try:
                    source = archive.open(_as_stored(info) if info.compress_type == zipfile.ZIP_BZIP2 else info)
                except NotImplementedError:
                    raise StokerError(
                        f"{stream.label}/{name} is compressed in a way that Stoker cannot read. Unpack it first."
                    ) from None
            with source:
                yield from _member(source, stream, name)


def _as_stored(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """zipfile expands bzip2 without bound. As stored, the member is a bzip2 file with checksums of its own."""
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC
    return stored
