"""A notice board that the ranks of one job share, and how they first meet at it.

No call waits for another rank, so a dead or frozen one blocks nobody.
"""

import json
import os
import socket
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stoker.errors import StokerError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# `launch` hands each rank the board's folder and its own process id in these environment variables.
FOLDER, LAUNCHER = "STOKER_LAUNCH_FOLDER", "STOKER_LAUNCH_PID"
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")
STARTUP_SECONDS = 1800


class Board(ABC):
    """JSON values by key."""

    prefix = ""

    def within(self, attempt: str) -> Self:
        board = copy(self)
        board.prefix = f"{attempt}."
        return board

    @abstractmethod
    def post(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def claim(self, key: str, value: Any) -> Any:
        """Post the value unless the key has one already, and return the one that stands."""

    @abstractmethod
    def has(self, keys: Sequence[str]) -> bool: ...

    @abstractmethod
    def read_all(self, keys: Sequence[str]) -> list[Any]:
        """The values of keys that exist."""

    def read(self, key: str) -> Any:
        return self.read_all([key])[0] if self.has([key]) else None


class StoreBoard(Board):
    def __init__(self, store: "Store") -> None:
        # A connection serves one call at a time, and a process group can wait on the original for minutes.
        self.store: Store = store.clone()  # type: ignore[attr-defined]

    def post(self, key: str, value: Any) -> None:
        self.store.set(self.prefix + key, json.dumps(value))

    def claim(self, key: str, value: Any) -> Any:
        return json.loads(self.store.compare_set(self.prefix + key, "", json.dumps(value)))

    def has(self, keys: Sequence[str]) -> bool:
        return self.store.check([self.prefix + key for key in keys])

    def read_all(self, keys: Sequence[str]) -> list[Any]:
        return [json.loads(value) for value in self.store.multi_get([self.prefix + key for key in keys])]


class FolderBoard(Board):
    """A file for each key. PyTorch's FileStore grows with every heartbeat, and a rank can freeze holding its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, key: str, value: Any) -> None:
        self._draft(value).replace(self._path(key))

    def claim(self, key: str, value: Any) -> Any:
        with suppress(FileExistsError):
            self._path(key).symlink_to(self._draft(value))
        return self.read(key)

    def has(self, keys: Sequence[str]) -> bool:
        return all(self._path(key).exists() for key in keys)

    def read_all(self, keys: Sequence[str]) -> list[Any]:
        return [json.loads(self._path(key).read_bytes()) for key in keys]

    def _path(self, key: str) -> Path:
        return self.folder / (self.prefix + key)

    def _draft(self, value: Any) -> Path:
        draft = self.folder / uuid.uuid4().hex
        draft.write_text(json.dumps(value), encoding="ascii")
        return draft


class Member(NamedTuple):
    host: str
    pid: int
    token: str


def latest_attempt(folder: Path) -> Board:
    board = FolderBoard(folder)
    return board.within(board.read("attempt"))


def new_name() -> str:
    return uuid.uuid4().hex[:12]


def polls(seconds: float = float("inf"), longest: float = 0.2) -> Iterator[None]:
    """Yield at growing intervals. It adds up its pauses, so time during which the job was suspended does not count."""
    pause = 0.001
    while seconds > 0:
        yield
        time.sleep(pause)
        seconds -= pause
        pause = min(pause * 1.5, longest)


def meet(board: Board, rank: int, size: int, check: Callable[[], None]) -> tuple[str, list[Member]]:
    """Wait for all ranks, calling `check` meanwhile. Returns the attempt's name and the ranks' processes.

    torchrun's store outlives a restart and its nodes count restarts differently, so rank 0 makes up a name.
    The others answer whichever name they find, and believe only a roster that holds their own fresh token.
    """
    me, answered = Member(socket.gethostname(), os.getpid(), new_name()), None
    seats = [f"member.{other}" for other in range(size)]
    if rank == 0:
        board.post("attempt", me.token)
    for _ in polls(STARTUP_SECONDS):
        check()
        if (attempt := board.read("attempt")) is None:
            continue
        room = board.within(attempt)
        if attempt != answered:
            room.post(seats[rank], me)
            answered = attempt
        if rank == 0 and room.has(seats):
            room.post("roster", room.read_all(seats))
        if (roster := room.read("roster")) and me in (members := [Member(*member) for member in roster]):
            return attempt, members
    absent = [str(other) for other, seat in enumerate(seats) if rank == 0 and not room.has([seat])]
    who = f"Rank {', '.join(absent)}" if absent else "Some ranks"
    raise StokerError(f"{who} did not start within {STARTUP_SECONDS // 60} minutes. See the log of each machine.")
