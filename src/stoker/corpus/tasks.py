"""Stages of independent tasks, run here, in local processes or on a Dask cluster.

A task is a pure function that writes its files into the work folder by rename. Its small result goes there last, and
marks it as done, so a job that was killed skips it. Nothing depends on who ran a task or when.
"""

import json
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil
from numpy.typing import NDArray

from stoker.corpus.cluster import connected
from stoker.errors import StokerError
from stoker.messages import log

_WORKER_BYTES = 2**29  # what a worker usually needs
_REPORT_SECONDS = 10


@dataclass(frozen=True)
class Workers:
    """Where tasks run. It changes nothing in their results."""

    count: int | None = None  # local processes; None: one for each core
    cluster: str | None = None  # the address of a Dask scheduler

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise StokerError(f"--workers must be at least 1, not {self.count}.")
        if self.count and self.cluster:
            raise StokerError("Give only one of --workers and --cluster. A cluster has its own workers.")


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """The name is unique until the rename, because a worker of a killed job may still be writing the same file."""
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    with unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def save_array(path: Path, array: NDArray[Any]) -> None:
    with writing(path) as file:
        np.save(file, array)


def _run(marker: Path, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Messages are kept with the result, so that the user sees them in order, and again in a continued job."""
    messages, thread = [], threading.get_ident()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            messages.append((record.levelno, record.getMessage()))
        return record.thread != thread

    log.addFilter(divert)
    try:
        result = function(*arguments)
    finally:
        log.removeFilter(divert)
    with writing(marker) as file:
        file.write(json.dumps([result, messages]).encode())


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process that starts in this block inherits that, so Ctrl-C cannot catch it before it runs `_follow`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _follow(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Tasks(ExitStack):
    def __init__(self, folder: Path, workers: Workers) -> None:
        super().__init__()
        self.folder, self._workers = folder.resolve(), workers
        self._executor: Executor | None = None
        self._deaths: tuple[type[BaseException], ...] = (BrokenExecutor,)
        if workers.cluster:
            self._executor, self._deaths = self.enter_context(connected(workers.cluster, self.folder))

    def map(self, stage: str, function: Callable[..., Any], jobs: Iterable[Sequence[Any]]) -> list[Any]:
        """`function(*job)` for each job. Results pass through JSON. Of several errors, the first job's is raised."""
        listed = list(jobs)
        markers = [self.folder / f"{stage.replace(' ', '-')}-{number}.done" for number in range(len(listed))]
        todo = [(marker, function, job) for marker, job in zip(markers, listed, strict=True) if not marker.exists()]
        executor, reported = self._executor or (self._start() if len(todo) > 1 else None), time.monotonic()
        with _interrupts_held():
            waits = [executor.submit(_run, *task).result if executor else partial(_run, *task) for task in todo]
        for done, wait in enumerate(waits, len(listed) - len(todo) + 1):
            try:
                wait()
            except self._deaths:
                raise StokerError("A worker died, perhaps for want of memory. Try fewer with --workers.") from None
            if time.monotonic() - reported > _REPORT_SECONDS:
                log.info("%s: %d of %d", stage.capitalize(), done, len(listed))
                reported = time.monotonic()
        return [self._result(marker) for marker in markers]

    def once(self, stage: str, function: Callable[[], Any]) -> Any:
        """A task that runs in this process."""
        if not (marker := self.folder / f"{stage}.done").exists():
            _run(marker, function, ())
        return self._result(marker)

    @staticmethod
    def _result(marker: Path) -> Any:
        result, messages = json.loads(marker.read_bytes())
        for level, message in messages:
            log.log(level, "%s", message)
        return result

    def _start(self) -> Executor | None:
        """loky's processes are fresh ones that do not import the caller's script, which so needs no main guard."""
        if self._workers.count == 1:
            return None
        import loky

        count = self._workers.count or min(loky.cpu_count(), psutil.virtual_memory().total // (2 * _WORKER_BYTES))
        if count > 1:
            one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")
            pool = loky.ProcessPoolExecutor(count, initializer=_follow, initargs=(os.getpid(),), env=one_thread)
            self.push(lambda failure, *_: pool.shutdown(kill_workers=failure is not None))
            self._executor = pool
        return self._executor
