"""A process's place among the ranks of a job: joining them, their process group, and the small collectives."""

# torch.distributed does not declare its stores as exports.
# mypy: disable-error-code="attr-defined"

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stoker.errors import StokerError
from stoker.hardware import current
from stoker.messages import log
from stoker.parallel import heartbeat
from stoker.parallel.heartbeat import LAUNCH_FOLDER, LAUNCH_PID, FolderStore, Heartbeat, RankFailure

LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
_PARENT = os.getppid()
_joined: "DistContext | None" = None


class DistContext:
    """One process alone, or one that stands for all in PyTorch's fake process group.

    In a job, every rank calls the same methods in the same order, from one thread. None of them waits for the GPU.
    """

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size, self.is_main = rank, world_size, rank == 0
        self.local_rank, self.local_size = 0, 1
        self.attempt = new_attempt()
        self.hosts = [socket.gethostname()] * world_size

    @contextmanager
    def connected(self, device: torch.device, timeout: float) -> Iterator[None]:
        """The default process group, unless the caller has made one. All but `broadcast_object` need it."""
        if _initialized():
            yield
            return
        with current(device), _on_loopback():
            try:
                _init_process_group(dist.HashStore(), self, device, timeout)
                yield
                dist.destroy_process_group()
            finally:
                _abort_process_groups()

    def broadcast_object(self, value: Any = None) -> Any:
        """The main rank's JSON value. The others wait for it as long as that rank lives."""
        return value

    def start_any(self, flag: bool) -> Callable[[], bool]:
        """Start `any` in the background, and return a function that waits for its answer."""
        return lambda: flag

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        return self.start_any(flag)()

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """The values of each rank, on every rank."""
        return [[float(value) for value in values] for _ in range(self.world_size)]

    def barrier(self) -> None:
        self.any(False)


class _MultiProcessContext(DistContext):
    """One of the processes that `launch`, torchrun or the caller has started."""

    def __init__(self, rank: int, world_size: int, patience: float) -> None:
        super().__init__(rank, world_size)
        self._callers_group = _initialized()
        self._store: Any
        if LAUNCH_FOLDER in os.environ:
            self.attempt, self._store = os.environ["TORCHELASTIC_RUN_ID"], FolderStore(Path(os.environ[LAUNCH_FOLDER]))
        else:
            shared: Any = dist.distributed_c10d._get_default_store() if self._callers_group else _torchrun_store()
            # A connection serves one call at a time, and a process group can wait on the original for minutes.
            shared = dist.PrefixStore("stoker", shared.clone())
            self.attempt = agree_on_attempt(shared, rank, world_size)
            self._store = dist.PrefixStore(self.attempt, shared)
        self.heartbeat = Heartbeat(self._store, rank, world_size, patience)
        self.hosts = list(self.heartbeat.hosts)
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.hosts[:rank].count(self.hosts[rank])))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.hosts.count(self.hosts[rank])))
        self._group: dist.ProcessGroup | None = None  # gloo, whatever the device
        self._after_barrier = False  # ranks that have agreed to stop pass a barrier before they raise
        self._calls = count()

    @contextmanager
    def connected(self, device: torch.device, timeout: float) -> Iterator[None]:
        # After an error the groups stay until its cause is known: closing them provokes errors on other ranks.
        self.heartbeat.raise_if_failed()
        self._disconnect()
        with current(device):
            # Each group has keys of its own, so that none finds the address of a rank that has ended.
            name = f"{self.attempt}.group.{next(self._calls)}"
            if isinstance(self._store, FolderStore) and not self._callers_group:
                _init_process_group(dist.FileStore(str(self._store.folder / name), -1), self, device, timeout)
            elif not self._callers_group:
                _init_process_group(dist.PrefixStore(name, _torchrun_store()), self, device, timeout)
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
            self.heartbeat.nccl_timed_out = _nccl_timed_out
            yield
            self.barrier()  # no rank closes a connection that another still reads
            self.heartbeat.nccl_timed_out = lambda: False
            dist.destroy_process_group(self._group if self._callers_group else None)
            self._group = None

    def broadcast_object(self, value: Any = None) -> Any:
        key = f"broadcast.{next(self._calls)}"
        if self.is_main:
            self._store.set(key, json.dumps(value))
        heartbeat.wait_until(
            lambda: self._store.check([key]) or self._store.check(["ended.0"]) or bool(self.heartbeat.failure)
        )
        self.heartbeat.raise_if_failed()
        if not self._store.check([key]):
            raise dist.DistError("Rank 0 ended while the other ranks waited for it.")
        return json.loads(self._store.get(key))

    def start_any(self, flag: bool) -> Callable[[], bool]:
        assert self._group is not None, "`any` works only inside `connected`"
        self.heartbeat.raise_if_failed()
        self._after_barrier = False
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        work = dist.all_reduce(flags, group=self._group, async_op=True)

        def answer() -> bool:
            work.wait()
            return bool(flags)

        return answer

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        assert self._group is not None, "`gather` works only inside `connected`"
        self.heartbeat.raise_if_failed()
        own = torch.tensor(values, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(rows, own, group=self._group)
        return [row.tolist() for row in rows]

    def barrier(self) -> None:
        super().barrier()
        self._after_barrier = True

    def leave(self, error: BaseException | None) -> None:
        """Wait for the other ranks, and raise the job's failure unless `error` already says the same."""
        self.heartbeat.finish(error, stop_agreed=self._after_barrier)
        self._disconnect()  # after a failure, the heartbeat ends the process if this blocks
        if not (isinstance(error, StokerError | OSError) and heartbeat.describe(error) == str(self.heartbeat.failure)):
            self.heartbeat.raise_if_failed()

    def _disconnect(self) -> None:
        if not self._callers_group:
            _abort_process_groups()
        elif self._group is not None:
            dist.destroy_process_group(self._group)
        self._group = None


def world_size() -> int | None:
    """The number of ranks if this process is one of them, without joining them."""
    if _initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if _launched() else None


def is_main_process() -> bool:
    """Whether this process is alone or rank 0, without joining."""
    return not _launched() or os.environ["RANK"] == "0"


@contextmanager
def join_ranks(patience: float = 60.0) -> Iterator[DistContext]:
    """This process's place in its job. All ranks leave the block together, and if one fails, all do.

    A rank counts as dead after `patience` seconds without a heartbeat. An inner block belongs to the outer one.
    """
    global _joined
    size, local_launch = world_size(), LAUNCH_FOLDER in os.environ
    if _joined or size is None or (size == 1 and not local_launch):
        yield _joined or DistContext()
        return
    rank = dist.get_rank() if _initialized() else int(os.environ["RANK"])
    if _initialized() and dist.get_backend() == "fake":
        yield DistContext(rank, size)
        return
    with ExitStack() as stack:
        if _launched():
            left = threading.Event()
            threading.Thread(target=_watch_launcher, args=(left,), daemon=True).start()
            stack.callback(left.set)
        context = _MultiProcessContext(rank, size, patience)
        stack.callback(context.heartbeat.stop)
        if context.local_size == 1 and _launched() and not local_launch:
            seconds = patience + context.heartbeat.grace
            command = [sys.executable, "-P", heartbeat.__file__, str(os.getpid()), str(seconds)]
            # In a session of its own, it misses the signals that ask the rank's process group to save and stop.
            watcher = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
            stack.callback(watcher.kill)
        if not context.is_main:
            stack.callback(log.setLevel, log.level)
            log.setLevel(max(log.level, logging.ERROR))
        _joined = context
        try:
            yield context
        except BaseException as error:
            context.leave(error)
            raise
        else:
            context.leave(None)
        finally:
            _joined = None


@contextmanager
def fake_process_group(size: int) -> Iterator[None]:
    """Be rank 0 of `size` in PyTorch's fake group, whose collectives return at once with meaningless values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def new_attempt() -> str:
    """A name for one start of a job's ranks, which is safe in a file name."""
    return uuid.uuid4().hex[:12]


def agree_on_attempt(store: Any, rank: int, world_size: int) -> str:
    """A new name that all ranks share, under which no earlier attempt has left anything in the store.

    torchrun's store outlives a restart, and its nodes count restarts differently, so rank 0 makes up the name. The
    others sign up under whichever name they find, and trust it once rank 0 has confirmed it with their own token in it.
    """
    token = attempt = new_attempt()
    if rank == 0:
        store.set("attempt", attempt)

    def confirmed() -> bool:
        nonlocal attempt
        if not store.check(["attempt"]):
            return False
        attempt = store.get("attempt").decode()
        signed_up = store.compare_set(f"{attempt}.rank.{rank}", "", token).decode() == token
        if rank == 0 and store.check([f"{attempt}.rank.{other}" for other in range(world_size)]):
            store.set(f"{attempt}.confirmed", "1")
        return bool(signed_up and store.check([f"{attempt}.confirmed"]))

    heartbeat.await_ranks(confirmed)
    return attempt


def exit_if_orphaned() -> None:
    """A rank that outlived its launcher would write in the run's folder beside the next job."""
    if os.getppid() != int(os.environ.get(LAUNCH_PID, _PARENT)):
        if LAUNCH_FOLDER in os.environ:
            shutil.rmtree(os.environ[LAUNCH_FOLDER], ignore_errors=True)
        heartbeat.exit_rank(RankFailure("The launcher of this rank has died."))


def _watch_launcher(left: threading.Event) -> None:
    while not left.wait(0.1):
        exit_if_orphaned()


@contextmanager
def _on_loopback() -> Iterator[None]:
    before = {name: os.environ[name] for name in LOOPBACK if name in os.environ}
    os.environ.update(LOOPBACK)
    try:
        yield
    finally:
        for name in LOOPBACK:
            os.environ.pop(name, None)
        os.environ.update(before)


def _init_process_group(store: Any, context: DistContext, device: torch.device, timeout: float) -> None:
    """Make the default group. Given the device, NCCL connects at once, and makes subgroups by splitting."""
    gpu = None
    if device.type == "cuda":
        gpu = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    hook = sys.excepthook
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(
        "gloo" if gpu is None else "nccl",
        store=store,
        rank=context.rank,
        world_size=context.world_size,
        timeout=timedelta(seconds=timeout),
        device_id=gpu,
    )
    sys.excepthook = hook  # PyTorch wraps it once more for each default group, and never unwraps it


def _abort_process_groups() -> None:
    """Drop all groups without waiting for their collectives, as `destroy_process_group` would with NCCL."""
    if _initialized():
        dist.distributed_c10d._abort_process_group()


def _nccl_timed_out() -> bool:
    """NCCL raises nothing in Python. PyTorch notes the timeout, waits a minute for dumps, and aborts the process."""
    for group, (backend, _) in list(dist.distributed_c10d._world.pg_map.items()):
        if backend == "nccl" and group._get_backend(torch.device("cuda")).get_error().name == "TIMEOUT":
            return True
    return False


@cache
def _torchrun_store() -> Any:
    """Kept for the life of the process, because with some of torchrun's settings rank 0 is its server."""
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched() -> bool:
    return "RANK" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ
