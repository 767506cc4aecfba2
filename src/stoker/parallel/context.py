"""The processes of one job: joining them, and the little that they say to each other outside the model."""

import json
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stoker.hardware import current
from stoker.messages import log
from stoker.parallel import groups
from stoker.parallel.board import FOLDER, LAUNCHER, meet, new_name, polls
from stoker.parallel.sentinel import killed_if_stopped
from stoker.parallel.verdict import USER_ERROR, RankFailure
from stoker.parallel.watchdog import Watchdog, end_if_orphaned

_PARENT = os.getppid()
_active: list["DistContext"] = []


class DistContext:
    """One process alone, or one that stands for all in PyTorch's fake process group.

    In a job, every rank calls the same methods in the same order, from one thread.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.world_size, self.is_main = rank, size, rank == 0
        self.local_rank, self.local_size = 0, 1
        self.attempt = new_name()  # the same on all ranks, new after each restart, and safe in a file name
        self.hosts = [socket.gethostname()] * size

    def broadcast_object(self, value: Any = None) -> Any:
        """Rank 0's JSON value. The others wait for it as long as rank 0 lives. It needs no connection."""
        return value

    @contextmanager
    def connected(self, device: torch.device, timeout: float) -> Iterator[None]:
        """The default process group, unless the caller has made one. `any`, `gather` and `barrier` need it."""
        with nullcontext() if groups.initialized() else groups.lone_group(device, timeout):
            yield

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank. Like `gather` and `barrier`, it never waits for the GPU."""
        return flag

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        return [[float(value) for value in values] for _ in range(self.world_size)]

    def barrier(self) -> None:
        self.any(False)


class _Team(DistContext):
    """One of several real processes."""

    def __init__(self, rank: int, size: int, patience: float) -> None:
        super().__init__(rank, size)
        launcher = int(os.environ.get(LAUNCHER, _PARENT)) if _launched() else None
        self.borrowed = groups.initialized()
        board = groups.job_board()
        self.attempt, members = meet(board, rank, size, partial(end_if_orphaned, launcher))
        self.hosts = [member.host for member in members]
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.hosts[:rank].count(self.hosts[rank])))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.hosts.count(self.hosts[rank])))
        self.board = board.within(self.attempt)
        self.watchdog = Watchdog(self.board, rank, members, patience, launcher)
        self.group: dist.ProcessGroup | None = None  # gloo, whatever the device
        self.stop_agreed = False

    def broadcast_object(self, value: Any = None) -> Any:
        with self._call() as number:
            key = f"shared.{number}"
            if self.is_main:
                self.board.post(key, value)
                return json.loads(json.dumps(value))  # as the others see it
            for _ in polls():
                if self.board.has([key]):
                    break
                self.watchdog.check()
            return self.board.read(key)

    @contextmanager
    def connected(self, device: torch.device, timeout: float) -> Iterator[None]:
        # After an error the groups stay until there is a verdict: closing them provokes errors on other ranks.
        self.disconnect()
        with current(device):
            with self._call() as number:
                if not self.borrowed:
                    store = groups.job_store(f"{self.attempt}.groups.{number}")
                    groups.create(store, self.rank, self.world_size, device, timeout)
                self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
            self.watchdog.timed_out = groups.nccl_timed_out
            yield
            self.barrier()  # no rank closes a connection that another still reads
            self.watchdog.timed_out = lambda: False
            dist.destroy_process_group(self.group if self.borrowed else None)
            self.group = None

    def disconnect(self) -> None:
        if not self.borrowed:
            groups.abort()
        elif self.group is not None:
            dist.destroy_process_group(self.group)
        self.group = None

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        with self._call():
            dist.all_reduce(flags, group=self._connection())
        self.stop_agreed |= bool(flags)
        return bool(flags)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        own = torch.tensor(values, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(own) for _ in range(self.world_size)]
        with self._call():
            dist.all_gather(rows, own, group=self._connection())
        return [row.tolist() for row in rows]

    def leave(self, error: BaseException | None) -> None:
        """Wait for the job's verdict, and raise it unless `error` already says the same."""
        status, message = self.watchdog.settle(error, self.stop_agreed)
        self.disconnect()  # the watchdog ends the process if this blocks
        if message and not (status == USER_ERROR and message == self.watchdog.report.message):
            raise RankFailure(message, status) from None

    @contextmanager
    def _call(self) -> Iterator[int]:
        self.watchdog.check()
        report = self.watchdog.report
        report.calls += 1
        report.waiting = True
        try:
            yield report.calls
        finally:
            report.waiting = False

    def _connection(self) -> "dist.ProcessGroup":
        assert self.group is not None, "any, gather and barrier work only inside `connected`"
        return self.group


def world_size() -> int | None:
    """The number of ranks if this process is one, without joining them."""
    if groups.initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if _launched() else None


def is_first() -> bool:
    """Whether this process is alone or rank 0, without joining."""
    return not _launched() or os.environ["RANK"] == "0"


@contextmanager
def joined(patience: float = 60.0) -> Iterator[DistContext]:
    """This process's place in its job. All ranks leave the block together, and if one fails, all do.

    A rank counts as dead after `patience` seconds without a heartbeat. An inner block belongs to the outer one.
    """
    size = world_size()
    if _active or size is None or (size == 1 and FOLDER not in os.environ):  # alone, unless `launch` watches it
        yield _active[0] if _active else DistContext()
        return
    rank = dist.get_rank() if groups.initialized() else int(os.environ["RANK"])
    if groups.initialized() and dist.get_backend() == "fake":
        yield DistContext(rank, size)
        return
    team, level = _Team(rank, size, patience), log.level
    with ExitStack() as stack:
        team.watchdog.start()
        stack.callback(team.watchdog.stop)
        if team.local_size == 1 and _launched() and FOLDER not in os.environ:
            stack.enter_context(killed_if_stopped(patience + team.watchdog.grace))
        _active.append(team)
        stack.callback(_active.clear)
        if not team.is_main:
            log.setLevel(max(level, logging.ERROR))
            stack.callback(log.setLevel, level)
        try:
            yield team
        except BaseException as error:
            team.leave(error)
            raise
        team.leave(None)


def _launched() -> bool:
    return "RANK" in os.environ and (FOLDER in os.environ or "TORCHELASTIC_RUN_ID" in os.environ)
