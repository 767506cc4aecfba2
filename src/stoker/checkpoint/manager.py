"""Saving checkpoints in the background, with every rank writing its own part.

The ranks of one save meet in a staging folder, with nothing between them but the file system. A save ends when that
folder is renamed: by rank 0 to the checkpoint's name, or by any rank to say that it failed. Only one rename can
succeed, so all ranks learn the same outcome, and a rename needs no free space.
"""

import errno
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stoker.checkpoint import atomic, storage
from stoker.checkpoint.bundle import BASE, file_names, link_base, spec_fields
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.storage import TensorChunk
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.errors import StokerError
from stoker.hardware.host_memory import available_memory
from stoker.messages import log
from stoker.model import ModelSpec
from stoker.pinning import pinned
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.huggingface import TOKENIZER

TIMEOUT = 600.0  # seconds in which nothing is written, after which the ranks that are awaited count as dead
_REASON_TIMEOUT = 2.0  # seconds for the rank that failed to say why
_MEMORY_SHARE = 0.5  # of what is available, for the snapshots of all the ranks on a machine


class _File(NamedTuple):
    header: bytes
    data: Iterable[memoryview]


class CheckpointManager:
    """Every rank makes one with the same `attempt`, which no earlier launch used, and calls `save` equally often."""

    def __init__(
        self,
        run: RunFolder,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        rank: int = 0,
        world_size: int = 1,
        attempt: str = "",
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self._run = run
        self._spec = spec
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._rank = rank
        self._world_size = world_size
        self._attempt = attempt
        self._saves = 0
        self._snapshot_buffer: Tensor | None = None
        self._in_background = True
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        try:
            self.wait()
        except Exception as error:
            if failure is None:
                failure = error
                raise
            log.warning("%s", error)  # it must not hide the failure that is on its way out
        finally:
            self._snapshot_buffer = None
            if failure is not None and self._world_size > 1:  # the others may be waiting in the next save already
                self._next_staging().abort(f"rank {self._rank} stopped before it: {failure!r}")

    def save(
        self,
        step: int,
        weights: Sequence[TensorChunk],
        optimizer_state: Sequence[TensorChunk],
        state: Mapping[str, Any],
        on_saved: Callable[[float], None] | None = None,
    ) -> None:
        """The caller may change the chunks and `state` once this returns. The current CUDA stream copies them.

        On rank 0, the writing thread calls `on_saved` with the seconds that it took, when the checkpoint is in place.
        """
        self.wait()
        staging = self._next_staging()
        with self._failing_together(step, staging):
            state = json.loads(json.dumps(dict(state)))
            files = self._files(weights, optimizer_state)
        arguments = (step, staging, files, state, on_saved)
        if self._in_background:
            # A daemon, so that Ctrl-C can end a wait. A write that is cut short is only a leftover.
            self._thread = threading.Thread(target=self._write, args=arguments, name="stoker-save", daemon=True)
            self._thread.start()
        else:
            self._write(*arguments)
            self.check()

    def wait(self) -> None:
        """Block until the last checkpoint is in place, or raise why it is not."""
        if self._thread:
            self._thread.join()
        self.check()

    def check(self) -> None:
        """Raise the error of a write that has failed, once."""
        if error := self._error:
            self._error = None
            raise error

    def _next_staging(self) -> "_StagingFolder":
        self._saves += 1
        return _StagingFolder(self._run.staging_stem(self._attempt, self._saves), self._rank, self._world_size)

    def _files(self, *contents: Sequence[TensorChunk]) -> dict[str, _File]:
        """For a save in the background, their data is a snapshot. Otherwise it is copied as it is written."""
        by_file = [storage.tensors_by_key(chunks, alone=self._world_size == 1) for chunks in contents]
        buffer = self._reserve([tensor for tensors in by_file for tensor in tensors.values()])
        files = {}
        for name, tensors in zip(file_names(self._rank, self._world_size), by_file, strict=True):
            header = storage.encode_header((key, tensor.dtype, tensor.shape) for key, tensor in tensors.items())
            if buffer is None:
                files[name] = _File(header, storage.stream(tensors.values()))
            else:
                files[name] = _File(header, storage.snapshot(tensors.values(), buffer))
                buffer = buffer[storage.snapshot_size(tensors.values()) :]
        return files

    def _reserve(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """A buffer for a snapshot of the tensors, or None if the machine cannot spare one."""
        size = storage.snapshot_size(tensors)
        if not self._in_background or (self._snapshot_buffer is not None and len(self._snapshot_buffer) >= size):
            return self._snapshot_buffer
        self._snapshot_buffer = None
        needed = size * int(os.environ.get("LOCAL_WORLD_SIZE", self._world_size))
        available = available_memory()
        if needed > _MEMORY_SHARE * available:
            self._in_background = False
            log.warning(
                "Training will wait for each checkpoint: writing in the background needs %s of memory, "
                "which is too much of the %s that is available.",
                _format_bytes(needed),
                _format_bytes(available),
            )
        elif any(tensor.is_cuda for tensor in tensors):
            self._snapshot_buffer = pinned(size, torch.uint8)
        else:
            self._snapshot_buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._snapshot_buffer

    def _write(
        self,
        step: int,
        staging: "_StagingFolder",
        files: Mapping[str, _File],
        state: Mapping[str, Any],
        on_saved: Callable[[float], None] | None,
    ) -> None:
        started = time.monotonic()
        try:
            with self._failing_together(step, staging):
                if self._rank == 0:
                    self._run.remove_unfinished_saves(keep_attempt=self._attempt if self._world_size > 1 else None)
                staging.begin()
                written = {}
                for name, file in files.items():
                    checksums = storage.write_file(staging.path / name, file.header, staging.while_alive(file.data))
                    written[name] = {**checksums, "table": file.header[8:].decode()}
                staging.report(written)
                if self._rank == 0:
                    self._commit(step, staging, state)
                else:
                    staging.wait_for_rename(next(iter(files)))
            if self._rank == 0 and on_saved:
                on_saved(time.monotonic() - started)
        except OSError as error:
            self._error = StokerError(f"Step {step} is saved, but {self._run.path} is not writable: {_cause(error)}.")
        except Exception as error:
            self._error = error

    def _commit(self, step: int, staging: "_StagingFolder", state: Mapping[str, Any]) -> None:
        """Once all ranks have written their files, add the manifest and give the folder its name."""
        tokenizer = write_tokenizer(staging.path, self._tokenizer)
        atomic.sync(staging.path / TOKENIZER)
        files = staging.gather_reports()
        if self._world_size > 1:
            index = {name: file["table"] for name, file in files.items()}
            atomic.replace_text(staging.path / storage.INDEX, json.dumps(index))
        fields = spec_fields(self._spec)
        if self._spec.adapter:
            files[BASE], fields["origin"] = link_base(self._run, staging.path)
        if self._sampling:
            fields["sampling"] = dict(self._sampling)
        headers = {name: checksums["header"] for name, checksums in files.items()}
        fields |= {"tokenizer": tokenizer, "state": state, "headers": headers}
        atomic.seal(staging.path, "stoker-model", fields, {name: sums["file"] for name, sums in files.items()})
        atomic.publish(staging.path, self._run.checkpoint(step))

    @contextmanager
    def _failing_together(self, step: int, staging: "_StagingFolder") -> Iterator[None]:
        """A failure in the block ends the save on all ranks."""
        try:
            yield
        except BaseException as error:
            where = f"on rank {self._rank}, " if self._world_size > 1 else ""
            reason = staging.abort(where + _cause(error))
            if not isinstance(error, OSError | StokerError):
                raise
            raise StokerError(
                f"Cannot save step {step} in {self._run.path}: {reason}. Earlier checkpoints are unharmed."
            ) from None


class _StagingFolder:
    """One rank's view of the folder in which a save is made."""

    def __init__(self, stem: Path, rank: int, world_size: int) -> None:
        self.path = stem.with_name(stem.name + atomic.PARTIAL)
        self._failed = stem.with_name(f"{stem.name}.failed{atomic.PARTIAL}")
        self._rank = rank
        self._reports = [f"rank-{each}.json" for each in range(world_size)]

    def begin(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.require_alive()

    def require_alive(self) -> None:
        if self._failed.exists():
            raise StokerError("another rank failed. Check the free space on the disk")

    def while_alive(self, data: Iterable[memoryview]) -> Iterator[memoryview]:
        for block in data:
            self.require_alive()
            yield block

    def report(self, fields: dict[str, Any]) -> None:
        """Say that this rank's files are on the disk."""
        atomic.replace_text(self.path / self._reports[self._rank], json.dumps(fields))

    def gather_reports(self) -> dict[str, Any]:
        """Wait for every rank's report, and take them out of the folder. Returns their fields."""
        self._wait(lambda: set(self._reports) <= set(atomic.contents(self.path)))
        fields: dict[str, Any] = {}
        for name in self._reports:
            fields |= json.loads((self.path / name).read_bytes())
            (self.path / name).unlink()
        return fields

    def wait_for_rename(self, own_file: str) -> None:
        """Watch a file leave, and not the checkpoint arrive: it may be there from before, or be pruned at once."""
        self._wait(lambda: not (self.path / own_file).exists())
        self.require_alive()

    def _wait(self, done: Callable[[], bool]) -> None:
        pause, since, written = 0.001, time.monotonic(), self._bytes_written()
        while not done():
            self.require_alive()
            if time.monotonic() - since > TIMEOUT:
                if self._bytes_written() == written:
                    raise StokerError(f"another rank has died or hangs: nothing was written for {TIMEOUT:.0f} s")
                since, written = time.monotonic(), self._bytes_written()
            pause = min(1.5 * pause, 0.1)
            time.sleep(pause)

    def _bytes_written(self) -> int:
        with suppress(OSError):
            return sum(file.stat().st_size for file in self.path.glob("*.safetensors"))
        return 0

    def abort(self, reason: str) -> str:
        """End the save on all ranks, and delete its files. Returns the reason of the rank that failed first.

        Each rank leaves a note that it knows, and the last one removes the notes.
        """
        first = not self._failed.exists() and self._declare_failure()
        shutil.rmtree(self.path, ignore_errors=True)  # a rank that came late has made it again
        with suppress(OSError):
            for file in self._failed.iterdir():
                if file.suffix != ".note":
                    file.unlink(missing_ok=True)
            if not first:
                reason = self._first_reason() or reason
        with suppress(OSError):  # on a full disk the note stays empty, and still counts
            (self._failed / f"{self._rank}.note").write_text(reason, encoding="utf-8")
        with suppress(OSError):
            if len(list(self._failed.glob("*.note"))) == len(self._reports):
                shutil.rmtree(self._failed, ignore_errors=True)
        return reason

    def _declare_failure(self) -> bool:
        with suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.rename(self._failed)
            return True
        with suppress(OSError):  # a disk with no room for a folder may have it for an empty file
            self._failed.touch(exist_ok=False)
            return True
        return False

    def _first_reason(self) -> str | None:
        deadline = time.monotonic() + _REASON_TIMEOUT
        while self._failed.is_dir() and time.monotonic() < deadline:
            for note in self._failed.glob("*.note"):
                if reason := note.read_text(encoding="utf-8", errors="replace"):
                    return reason
            time.sleep(0.01)
        return None


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror}). Free some space, and run the same command to continue"
    return str(error) or type(error).__name__


def require_space(path: Path, needed: int) -> None:
    """`path` need not exist yet."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if (free := shutil.disk_usage(nearest).free) < needed:
        raise StokerError(
            f"The checkpoints need {_format_bytes(needed)}, and the disk of {path} has {_format_bytes(free)} free. "
            "Free some space, lower checkpoint.keep, or choose an --out on another disk."
        )


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
