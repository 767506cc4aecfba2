"""Folders that appear whole or not at all, with a manifest of their format and checksums."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from stoker.errors import StokerError
from stoker.messages import log

MANIFEST = "manifest.json"
PARTIAL = ".stoker-partial"  # ends the name of anything that is being written or removed
REPLACED = ".replaced"  # ends the name of a folder while another takes its place
VERSIONS = {"stoker-base": 1, "stoker-data": 1, "stoker-model": 1, "stoker-run": 1}
_HASHING_THREADS = 8
_WORTH_KEEPING = 2**26  # bytes of work that stay after an error


class DamageError(StokerError):
    """A stored file is not as it was written. A caller that has a remedy of its own quotes only the `finding`."""

    def __init__(self, finding: str, remedy: str) -> None:
        super().__init__(finding, remedy)
        self.finding, self._remedy = finding, remedy

    def __str__(self) -> str:
        return f"{self.finding}. {self._remedy}."


def damaged(path: Path) -> DamageError:
    finding = f"{path} is missing or damaged: it does not match its checksum"
    return DamageError(finding, f"Restore it from a copy, or delete {path.parent}")


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link(source: Path, target: Path) -> None:
    """A stored file never changes, so a second name is as good as a copy, and takes no space."""
    try:
        os.link(source, target)
    except OSError:
        sync(shutil.copyfile(source, target))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def contents(folder: Path) -> list[str]:
    """The names in a folder, without the leftovers of an interrupted write or of macOS's Finder."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [name for name in names if not name.endswith(PARTIAL) and name != ".DS_Store"]


def occupied(out: Path) -> StokerError:
    what = f"already holds other files, such as {contents(out)[0]}" if out.is_dir() else "is a file"
    return StokerError(f"--out {out} {what}. Nothing was changed. Choose a new or empty folder.")


def require_local(out: Path) -> None:
    """A URL is a valid relative path too: hf://me/model would be the folder `me/model` in one called `hf:`."""
    if out.parts and re.fullmatch(r"[a-z][a-z0-9+.:-]+:", out.parts[0], re.IGNORECASE):
        url = out.as_posix().replace(":/", "://", 1)
        tool = "`hf upload`" if out.parts[0].lower() == "hf:" else "another tool"
        raise StokerError(
            f"--out {url} is a URL, and Stoker writes only to this machine's files. Nothing was written. "
            f"Give a path, and upload the result with {tool}."
        )


def require_vacant(out: Path) -> None:
    require_local(out)
    if out.exists() and (not out.is_dir() or contents(out)):
        raise occupied(out)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` if the block succeeds."""
    # An empty folder that exists may be a mount point or a shell's directory, so it is filled in place.
    in_place = folder.exists()
    scratch = folder / PARTIAL if in_place else _partial(folder)
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with _sole_writer(folder, scratch.with_name(f".lock{scratch.name}")):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
            files = sorted(scratch.iterdir(), key=lambda file: file.name == MANIFEST)
            for path in [*files, scratch]:
                sync(path)
            require_vacant(folder)
            if in_place:
                for file in files:
                    file.rename(folder / file.name)
            else:
                scratch.rename(folder)
            sync(folder if in_place else folder.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def resumable(folder: Path, job: str) -> Iterator[Path]:
    """Yields a work folder for `folder`, which outlives an interruption. Only the same `job` finds it as it was left.

    Use it inside `staged`, which holds the lock.
    """
    beside = folder.resolve().parent / f".{folder.resolve().name}.work{PARTIAL}"
    work_root = folder / f".work{PARTIAL}" if folder.exists() and not beside.exists() else beside
    work = work_root / xxhash.xxh3_64_hexdigest(job.encode())
    if work.exists():
        log.info("Continuing the work that was interrupted.")
    else:
        shutil.rmtree(work_root, ignore_errors=True)
        work.mkdir(parents=True)
    try:
        yield work
    except StokerError:
        if sum(file.stat().st_size for file in work.glob("*.*") if file.exists()) < _WORTH_KEEPING:
            _discard(work_root, work)
        else:  # the cause may pass, as a network's failure does
            log.info("The work so far stays in %s. The same command continues it.", work_root)
        raise
    _discard(work_root, work)


def _discard(work_root: Path, work: Path) -> None:
    work.rename(work_root / "discarded")  # so that a kill cannot leave a part of it to be continued
    shutil.rmtree(work_root, ignore_errors=True)


def take_lock(lock: Path, refusal: str) -> AbstractContextManager[object]:
    """Take the lock now or raise `refusal`. Leaving the returned context releases it."""
    try:
        return FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise StokerError(refusal) from None


@contextmanager
def _sole_writer(folder: Path, lock: Path) -> Iterator[None]:
    held = take_lock(lock, f"Another job is writing {folder}. Wait for it, or choose another --out.")
    try:
        with held:
            yield
    finally:
        lock.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its real name."""
    if folder.exists():
        shutil.rmtree(_partial(folder), ignore_errors=True)
        shutil.rmtree(folder.rename(_partial(folder)))


def publish(scratch: Path, folder: Path) -> None:
    """Rename `scratch` to `folder`. One that is there already stays whole until the new one is in place."""
    old = folder.with_name(folder.name + REPLACED)
    sync(scratch)
    try:
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
        sync(folder.parent)
    finally:
        finish_publish(old)


def finish_publish(old: Path) -> None:
    """Finish a `publish`, which a kill may have cut short: drop the old folder, or give it its name back."""
    folder = old.with_name(old.name.removesuffix(REPLACED))
    if folder.exists():
        remove(old)
    elif old.exists():
        old.rename(folder)


def replace_text(path: Path, text: str) -> None:
    _partial(path).write_bytes(text.encode())
    sync(_partial(path))
    _partial(path).replace(path)


def write_record(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    record = {"format": kind, "version": VERSIONS[kind], **fields}
    replace_text(path, _canonical_text(json.loads(json.dumps(record))))  # as it will be read: keys become strings


def _canonical_text(record: Mapping[str, Any]) -> str:
    """The one text of a record, with its own checksum. Any other is damage, even if it parses the same."""
    fields = {key: value for key, value in record.items() if key != "self"}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
    return json.dumps({**record, "self": checksum}, indent=2) + "\n"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def holds(path: Path, kind: str) -> bool:
    """Whether `path` is a JSON record of this kind. Other tools write a manifest.json too."""
    return _json_object(_read(path)).get("format") == kind


def read_record(path: Path, kind: str) -> dict[str, Any]:
    text = _read(path)
    record = _json_object(text)
    version = record.get("version")
    expected = _canonical_text(record | {"version": VERSIONS[kind]}).encode()
    newer = record.get("format") == kind and isinstance(version, int) and version > VERSIONS[kind]
    # A flipped bit can raise the version too, but then all else is as this version writes it.
    if newer and text.replace(f": {version},".encode(), f": {VERSIONS[kind]},".encode(), 1) != expected:
        raise StokerError(f"{path.parent} has format version {version}. Upgrade Stoker to read it.")
    if record.get("format") != kind or text != expected:
        advice = f"Or delete {path.parent}"
        if kind == "stoker-run":
            advice = "Its checkpoints still load by their own folders"
        raise DamageError(f"{path} is missing, damaged or edited", f"Restore it from a copy. {advice}")
    return record


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def seal(folder: Path, kind: str, fields: Mapping[str, Any], known: Mapping[str, str] | None = None) -> None:
    """Write the manifest, with a checksum of every file that is in the folder by now. Some may be `known`."""
    known = known or {}
    checksums = {name: known.get(name) or _checksum(folder / name) for name in sorted({*contents(folder), *known})}
    write_record(folder / MANIFEST, kind, {**fields, "xxh3_128": checksums})


def verify(folder: Path, manifest: Mapping[str, Any], names: Iterable[str]) -> None:
    """Hashing releases the GIL, so the files of many ranks are checked several at a time."""

    def check(name: str) -> None:
        if not (folder / name).is_file() or _checksum(folder / name) != manifest["xxh3_128"].get(name):
            raise damaged(folder / name)

    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        list(pool.map(check, names))
