"""Stages of independent tasks, run here, in local processes or on a Dask cluster.

A task is a pure function that writes its files into the work folder by rename. Its small result goes there last, and
marks it as done, so a job that was killed skips it. Nothing depends on who ran a task or when.
"""

import gc
import json
import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil
from numpy.typing import NDArray

import stoker
from stoker.errors import StokerError
from stoker.messages import log
from stoker.startup import RARE_THRESHOLD

LARGE_BYTES = 2**23  # of files, which then make several parts, so that workers are sure to be needed

_WORKER_BYTES = 2**29  # what a worker usually needs
_REPORT_SECONDS = 10
_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60

WarmUps = Sequence[Callable[[], None]]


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

    def local_count(self) -> int:
        if self.count:
            return self.count
        import loky

        return min(loky.cpu_count(), psutil.virtual_memory().total // (2 * _WORKER_BYTES))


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
    """A process that starts in this block inherits that, so Ctrl-C cannot catch it before it is set up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _set_up_worker(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(RARE_THRESHOLD)
    threading.Thread(target=watch, daemon=True).start()


class _LocalPool:
    """loky's processes are fresh ones that do not import the caller's script, which so needs no main guard."""

    def __init__(self, count: int, warm_ups: WarmUps) -> None:
        import loky

        one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")
        self.executor = loky.ProcessPoolExecutor(
            count, initializer=_set_up_worker, initargs=(os.getpid(),), env=one_thread
        )
        self._warm_ups = list(warm_ups)
        while warm_ups and len(self._warm_ups) < count:
            self._warm_ups.append(warm_ups[-1])

    def warm_up(self) -> None:
        """Nothing waits for these. One that fails does so again in the task that needs it, which reports it."""
        with _interrupts_held():
            while self._warm_ups:
                self.executor.submit(self._warm_ups.pop(0))

    def close(self) -> None:
        """Every result is on disk, so there is no reason to wait for a warm-up, or for interpreters to wind down."""
        self.executor.shutdown(kill_workers=True)


_spare_pools: list[_LocalPool] = []


def start_spare_workers(workers: Workers, warm_ups: WarmUps) -> None:
    """Start local workers ahead of time. The next `Tasks` that needs any takes them over."""
    if (count := workers.local_count()) > 1:
        _spare_pools.append(_LocalPool(count, warm_ups))
        _spare_pools[-1].warm_up()


def stop_spare_workers() -> None:
    while _spare_pools:
        _spare_pools.pop().close()


def _cluster_view(folder: Path) -> tuple[bool, str]:
    return folder.is_dir(), stoker.__version__


@contextmanager
def _connected(address: str, folder: Path) -> Iterator[tuple[Executor, tuple[type[BaseException], ...]]]:
    """Yield a Dask cluster's executor, and the errors that mean that a worker died. Each must see `folder`."""
    import asyncio

    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise StokerError("--cluster needs Dask: pip install distributed") from None

    async def greet() -> None:  # a plain Client would wait for ever on a port that listens and is no scheduler
        async with asyncio.timeout(_CONNECT_SECONDS), Client(address, asynchronous=True, set_as_default=False):
            pass

    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
            thread.submit(asyncio.run, greet()).result()
    except Exception as error:  # what answers decides which
        reason = str(error) or "it timed out"
        raise StokerError(f"No Dask scheduler answers at {address} ({reason}). Give it as tcp://HOST:8786.") from None
    with Client(address, set_as_default=False) as client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            views = client.run(_cluster_view, folder)
        except Exception as error:
            raise StokerError(f"The cluster at {address} has no workers that can run Stoker: {error}") from None
        for worker, (shared, version) in views.items():
            if not shared:
                raise StokerError(f"The worker {worker} cannot see {folder}. Put --out on a shared disk.")
            if version != stoker.__version__:
                raise StokerError(f"The worker {worker} has Stoker {version}. Install {stoker.__version__} on it.")
        yield client.get_executor(pure=False), (KilledWorker, CancelledError)


class Tasks(ExitStack):
    """Runs the stages of one job in `folder`. Local workers start at the first stage that has several tasks.

    If the job `is_large`, they start at the first stage of all. They run the `warm_ups` once that stage has no more
    work for them. The last of those is for every other worker, and for this process while it waits.
    """

    def __init__(self, folder: Path, workers: Workers, warm_ups: WarmUps = (), is_large: bool = False) -> None:
        super().__init__()
        self.folder, self._workers = folder.resolve(), workers
        self._warm_ups, self._is_large = warm_ups, is_large
        self._executor: Executor | None = None
        self._deaths: tuple[type[BaseException], ...] = (BrokenExecutor,)
        if workers.cluster:
            self._executor, self._deaths = self.enter_context(_connected(workers.cluster, self.folder))

    def map(self, stage: str, function: Callable[..., Any], jobs: Iterable[Sequence[Any]]) -> list[Any]:
        """`function(*job)` for each job. Results pass through JSON. Of several errors, the first job's is raised."""
        return self.submit(stage, function, jobs)()

    def submit(
        self, stage: str, function: Callable[..., Any], jobs: Iterable[Sequence[Any]]
    ) -> Callable[[], list[Any]]:
        """Start `map`, and return the function that finishes it. The caller may do other work in between."""
        listed = list(jobs)
        markers = [self.folder / f"{stage.replace(' ', '-')}-{number}.done" for number in range(len(listed))]
        todo = [(marker, function, job) for marker, job in zip(markers, listed, strict=True) if not marker.exists()]
        new_pool = None
        if not self._executor and (len(todo) > 1 or (todo and self._is_large)):
            new_pool = self._start_pool()
        with self._reporting_deaths():
            with _interrupts_held():
                waits = [self._begin(*task) for task in todo]
            if new_pool and self._warm_ups:
                new_pool.warm_up()
                self._warm_ups[-1]()

        def finish() -> list[Any]:
            reported = time.monotonic()
            for done, wait in enumerate(waits, len(listed) - len(todo) + 1):
                with self._reporting_deaths():
                    wait()
                if time.monotonic() - reported > _REPORT_SECONDS:
                    log.info("%s: %d of %d", stage.capitalize(), done, len(listed))
                    reported = time.monotonic()
            return [self._result(marker) for marker in markers]

        return finish

    def once(self, stage: str, function: Callable[[], Any]) -> Any:
        """A task that runs in this process."""
        marker = self.folder / f"{stage}.done"
        if not marker.exists():
            _run(marker, function, ())
        return self._result(marker)

    def _begin(self, *task: Any) -> Callable[[], None]:
        """Return what waits for the task. Without workers, that runs it."""
        return self._executor.submit(_run, *task).result if self._executor else partial(_run, *task)

    @contextmanager
    def _reporting_deaths(self) -> Iterator[None]:
        try:
            yield
        except self._deaths:
            raise StokerError("A worker died, perhaps for want of memory. Try fewer with --workers.") from None

    @staticmethod
    def _result(marker: Path) -> Any:
        result, messages = json.loads(marker.read_bytes())
        for level, message in messages:
            log.log(level, "%s", message)
        return result

    def _start_pool(self) -> _LocalPool | None:
        count = self._workers.local_count()
        if count <= 1:
            return None
        pool = _spare_pools.pop() if _spare_pools else _LocalPool(count, self._warm_ups)
        self.callback(pool.close)
        self._executor = pool.executor
        return pool
