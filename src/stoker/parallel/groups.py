"""Making and ending PyTorch's process groups, and the stores at which their ranks meet."""

# torch.distributed does not declare its stores as exports.
# mypy: disable-error-code="attr-defined"

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from stoker.hardware import current
from stoker.parallel.board import FOLDER, LOOPBACK, Board, FolderBoard, StoreBoard

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


@contextmanager
def pretended(size: int) -> Iterator[None]:
    """Be rank 0 of `size` in PyTorch's fake group, whose collectives return at once with meaningless values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def job_board() -> Board:
    if FOLDER in os.environ:
        return FolderBoard(Path(os.environ[FOLDER]))
    store = dist.distributed_c10d._get_default_store() if initialized() else _torchrun_store()
    return StoreBoard(dist.PrefixStore("stoker", store))


def job_store(name: str) -> "Store":
    """Keys that only the groups called `name` use, so that none finds the address of a rank that has ended."""
    if FOLDER in os.environ:
        return dist.FileStore(str(Path(os.environ[FOLDER], name)), -1)
    return dist.PrefixStore(name, _torchrun_store())


def create(store: "Store", rank: int, size: int, device: torch.device, timeout: float) -> None:
    """Make the default group. Given the device, NCCL connects at once, and makes subgroups by splitting."""
    gpu = None
    if device.type == "cuda":
        gpu = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    hook = sys.excepthook
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(
        "gloo" if gpu is None else "nccl",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=gpu,
    )
    sys.excepthook = hook  # PyTorch wraps it once more for each default group, and never unwraps it


def abort() -> None:
    """Drop all groups without waiting for their collectives, as `destroy_process_group` would with NCCL."""
    if initialized():
        dist.distributed_c10d._abort_process_group()


@contextmanager
def lone_group(device: torch.device, timeout: float) -> Iterator[None]:
    """A default group of one rank, which listens only on loopback."""
    before = {name: os.environ[name] for name in LOOPBACK if name in os.environ}
    os.environ.update(LOOPBACK)
    try:
        with current(device):
            create(dist.HashStore(), 0, 1, device, timeout)
            yield
            dist.destroy_process_group()
    finally:
        abort()
        for name in LOOPBACK:
            os.environ.pop(name, None)
        os.environ.update(before)


def nccl_timed_out() -> bool:
    """NCCL raises nothing in Python. PyTorch notes the timeout, waits a minute for dumps, and aborts the process."""
    for group, (backend, _) in list(dist.distributed_c10d._world.pg_map.items()):
        if backend == "nccl" and group._get_backend(torch.device("cuda")).get_error().name == "TIMEOUT":
            return True
    return False


@cache
def _torchrun_store() -> "Store":
    """Kept for the life of the process, because with some of torchrun's settings rank 0 is its server."""
    store, _, _ = next(dist.rendezvous("env://"))
    return store
