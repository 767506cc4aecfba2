"""A Dask cluster as an executor, checked before it gets any work."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import stoker
from stoker.errors import StokerError

_CONNECT_SECONDS, _WORKER_SECONDS = 10, 60


def _view_of(folder: Path) -> tuple[bool, str]:
    return folder.is_dir(), stoker.__version__


@contextmanager
def connected(address: str, folder: Path) -> Iterator[tuple[Executor, tuple[type[BaseException], ...]]]:
    """Yields the executor, and the errors that mean that a worker died. Every worker must see `folder`."""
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
            views = client.run(_view_of, folder)
        except Exception as error:
            raise StokerError(f"The cluster at {address} has no workers that can run Stoker: {error}") from None
        for worker, (shared, version) in views.items():
            if not shared:
                raise StokerError(f"The worker {worker} cannot see {folder}. Put --out on a shared disk.")
            if version != stoker.__version__:
                raise StokerError(f"The worker {worker} has Stoker {version}. Install {stoker.__version__} on it.")
        yield client.get_executor(pure=False), (KilledWorker, CancelledError)
