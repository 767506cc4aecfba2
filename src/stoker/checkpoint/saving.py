"""Checkpoints that every rank writes its part of, in the background."""

import errno
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from stoker.checkpoint import folder, packing
from stoker.checkpoint.base import link_base
from stoker.checkpoint.bundle import BASE, file_names, spec_fields
from stoker.checkpoint.headroom import available_memory
from stoker.checkpoint.pieces import Piece
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.scratch import Scratch
from stoker.checkpoint.tensor_file import write_file
from stoker.checkpoint.tokenizer_file import TOKENIZER, write_tokenizer
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import ModelSpec
from stoker.pinning import pinned
from stoker.tokenizer import Tokenizer

_MEMORY_SHARE = 0.5  # of what is available, for the copies of all the ranks on a machine

_Files = Mapping[str, tuple[bytes, Iterable[memoryview]]]  # the header and the data of each
_Then = Callable[[float], None] | None


def _size(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
    return f"{size / scale:,.1f} {unit}"


def require_space(path: Path, needed: int) -> None:
    """`path` need not exist yet."""
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if (free := shutil.disk_usage(nearest).free) < needed:
        raise StokerError(
            f"The checkpoints need {_size(needed)}, and the disk of {path} has {_size(free)} free. "
            "Free some space, lower checkpoint.keep, or choose an --out on another disk."
        )


class Saver:
    """Every rank makes one with the same `attempt`, which no earlier launch used, and calls `save` equally often."""

    def __init__(
        self,
        run: RunFolder,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        rank: int = 0,
        ranks: int = 1,
        attempt: str = "",
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self._run, self._spec, self._tokenizer, self._sampling = run, spec, tokenizer, sampling
        self._rank, self._ranks, self._attempt = rank, ranks, attempt
        self._saves = 0
        self._buffer: Tensor | None = None
        self._streams = False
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
            self._buffer = None
            if failure is not None and self._ranks > 1:  # the others may be waiting in the next save already
                self._next_scratch().abandon(f"rank {self._rank} stopped before it: {failure!r}")

    def save(
        self,
        step: int,
        weights: Sequence[Piece],
        moments: Sequence[Piece],
        state: Mapping[str, Any],
        then: Callable[[float], None] | None = None,
    ) -> None:
        """The caller may change the pieces and `state` once this returns. The current CUDA stream copies them.

        On rank 0, the writing thread calls `then` with the seconds that it took, when the checkpoint is in place.
        """
        self.wait()
        scratch = self._next_scratch()
        with self._together(step, scratch):
            state = json.loads(json.dumps(dict(state)))
            files = self._pack(weights, moments)
        if self._streams:
            self._write(step, scratch, files, state, then)
            self.check()
        else:
            # A daemon, so that Ctrl-C can end a wait. A write that is cut short is only a leftover.
            arguments = (step, scratch, files, state, then)
            self._thread = threading.Thread(target=self._write, args=arguments, name="stoker-save", daemon=True)
            self._thread.start()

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

    def _next_scratch(self) -> Scratch:
        self._saves += 1
        return Scratch(self._run.scratch(self._attempt, self._saves), self._rank, self._ranks)

    def _pack(self, weights: Sequence[Piece], moments: Sequence[Piece]) -> _Files:
        layouts = [packing.lay_out(pieces, alone=self._ranks == 1) for pieces in (weights, moments)]
        sizes = [packing.padded_size(entries) for entries in layouts]
        self._reserve(sum(sizes), any(piece.tensor.is_cuda for piece in (*weights, *moments)))
        data: Iterable[Iterable[memoryview]]
        if self._buffer is None:
            data = map(packing.stream, layouts)
        else:
            data = map(packing.snapshot, layouts, (self._buffer, self._buffer[sizes[0] :]))
        contents = zip(map(packing.header, layouts), data, strict=True)
        return dict(zip(file_names(self._rank, self._ranks), contents, strict=True))

    def _reserve(self, size: int, from_cuda: bool) -> None:
        if self._streams or (self._buffer is not None and len(self._buffer) >= size):
            return
        self._buffer = None
        needed, available = size * int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks)), available_memory()
        if needed > _MEMORY_SHARE * available:
            self._streams = True
            log.warning(
                "Training will wait for each checkpoint: writing in the background needs %s of memory, "
                "which is too much of the %s that is available.",
                *(_size(needed), _size(available)),
            )
        else:
            self._buffer = (
                pinned(size, torch.uint8) if from_cuda else torch.empty(size, dtype=torch.uint8, device="cpu")
            )

    def _write(self, step: int, scratch: Scratch, files: _Files, state: Mapping[str, Any], then: _Then) -> None:
        started = time.monotonic()
        try:
            with self._together(step, scratch):
                if self._rank == 0:
                    self._run.tidy(spare=self._attempt if self._ranks > 1 else None)
                scratch.begin()
                scratch.mark(
                    {
                        name: write_file(scratch.path / name, header, _while_alive(data, scratch))
                        for name, (header, data) in files.items()
                    }
                )
                if self._rank == 0:
                    self._publish(step, scratch, state)
                else:
                    scratch.await_rename(next(iter(files)))
            if self._rank == 0 and then:
                then(time.monotonic() - started)
        except OSError as error:
            self._error = StokerError(f"Step {step} is saved, but {self._run.path} is not writable: {_cause(error)}.")
        except Exception as error:
            self._error = error

    def _publish(self, step: int, scratch: Scratch, state: Mapping[str, Any]) -> None:
        tokenizer = write_tokenizer(scratch.path, self._tokenizer)
        folder.sync(scratch.path / TOKENIZER)
        files, fields = scratch.collect(), spec_fields(self._spec)
        if self._spec.adapter:
            files[BASE], fields["origin"] = link_base(self._run, scratch.path)
        if self._sampling:
            fields["sampling"] = dict(self._sampling)
        headers = {name: checksums["header"] for name, checksums in files.items()}
        fields |= {"tokenizer": tokenizer, "state": state, "headers": headers}
        folder.seal(scratch.path, "stoker-model", fields, {name: sums["file"] for name, sums in files.items()})
        folder.publish(scratch.path, self._run.checkpoint(step))

    @contextmanager
    def _together(self, step: int, scratch: Scratch) -> Iterator[None]:
        """A failure in the block ends the save on all ranks."""
        try:
            yield
        except BaseException as error:
            where = f"on rank {self._rank}, " if self._ranks > 1 else ""
            reason = scratch.abandon(where + _cause(error))
            if not isinstance(error, OSError | StokerError):
                raise
            raise StokerError(
                f"Cannot save step {step} in {self._run.path}: {reason}. Earlier checkpoints are unharmed."
            ) from None


def _while_alive(data: Iterable[memoryview], scratch: Scratch) -> Iterator[memoryview]:
    for chunk in data:
        scratch.require_alive()
        yield chunk


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror}). Free some space, and run the same command to continue"
    return str(error) or type(error).__name__
