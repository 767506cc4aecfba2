"""Ends all ranks of a job together, with one message that names the rank and the cause.

PyTorch's elastic agent notices only a rank that exits. So each rank also counts its heartbeats in a store, and watches
the count of the rank before it. The first failure that is posted to the store holds for all ranks. Time is counted in a
rank's own ticks, so a job that is suspended as a whole goes on when it is resumed.
"""

import json
import os
import re
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

import psutil

from stoker.errors import StokerError
from stoker.messages import printable

CRASH, USER_ERROR, INTERRUPT = 1, StokerError.status, 130  # exit statuses
NO_HEARTBEAT = "no heartbeat, so dead or frozen."
STARTUP_SECONDS = 1800
# `launch` gives its ranks a private folder and its own process id in these environment variables.
LAUNCH_FOLDER, LAUNCH_PID = "STOKER_LAUNCH_FOLDER", "STOKER_LAUNCH_PID"


class RankFailure(StokerError):
    """The job has failed, on this rank or another. `status` is the exit status that suits the cause."""

    def __init__(self, message: str, status: int = CRASH) -> None:
        super().__init__(message)
        self.status = status


class FolderStore:
    """The calls of PyTorch's stores that are used here, with a file for each key.

    A TCPStore asks the name server even about loopback. A FileStore grows with every heartbeat, and a rank can freeze
    while it holds the lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def set(self, key: str, value: str) -> None:
        self._temporary_file(value).replace(self.folder / key)

    def compare_set(self, key: str, expected: Literal[""], value: str) -> bytes:
        with suppress(FileExistsError):
            (self.folder / key).symlink_to(self._temporary_file(value))
        return self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all((self.folder / key).exists() for key in keys)

    def get(self, key: str) -> bytes:
        return (self.folder / key).read_bytes()

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def _temporary_file(self, value: str) -> Path:
        path = self.folder / uuid.uuid4().hex
        path.write_text(value, encoding="ascii")
        return path


class Heartbeat:
    """One rank's heartbeat. It starts once all ranks have arrived, and no later call of `store` waits for a rank."""

    def __init__(self, store: Any, rank: int, world_size: int, patience: float) -> None:
        self.failure: RankFailure | None = None
        self.nccl_timed_out: Callable[[], bool] = lambda: False
        # How long the other ranks get to fail in the same way, and the main thread to react to a failure.
        self.grace = min(max(patience / 12, 1), 5)
        self._store, self._rank, self._world_size, self._patience = store, rank, world_size, patience
        self._tick = self.grace / 10
        self._stalled = 0.0  # seconds since the store last answered
        store.set(f"beats.{rank}", "0")
        store.set(f"process.{rank}", json.dumps([socket.gethostname(), os.getpid()]))
        await_ranks(lambda: store.check(self._keys("process")))
        self.hosts, self._pids = zip(*map(json.loads, store.multi_get(self._keys("process"))), strict=True)
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._watch_peer, self._watch_self)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self.grace)

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure from None

    def finish(self, error: BaseException | None, stop_agreed: bool) -> None:
        """Tell the other ranks how this one ended, and wait until all have ended or the job has failed."""
        if self.failure:
            return
        message = "" if error is None or isinstance(error, KeyboardInterrupt) else describe(error)
        with suppress(OSError, RuntimeError):  # without the store, the rank's own error is all there is to say
            self._store.set(f"ended.{self._rank}", json.dumps(message))
            if error is None or isinstance(error, KeyboardInterrupt):
                # After the last step or a stop that all agreed on, the others may take any time to save.
                messages = self._await_endings(float("inf") if error is None or stop_agreed else self.grace)
                if not messages:
                    self._fail([self._rank], "interrupted while the other ranks went on.", INTERRUPT)
                elif any(messages):
                    wait_until(lambda: self.failure is not None)
            elif isinstance(error, StokerError | OSError):
                together = self._await_endings(self.grace) == {message}
                self._fail([] if together else [self._rank], message, USER_ERROR)
            elif _is_failed_collective(error):
                self._explain_failed_collective(message)
            else:
                traceback.print_exception(error)
                self._fail([self._rank], message)
        if self.failure and LAUNCH_FOLDER not in os.environ:
            time.sleep(3 * self._tick)  # torchrun's store may end with this node, so the others get time to read it

    def _await_endings(self, seconds: float) -> set[str]:
        """The messages with which the ranks have ended, or none unless all have."""
        keys = self._keys("ended")
        wait_until(lambda: self.failure is not None or self._store.check(keys), seconds)
        return set(map(json.loads, self._store.multi_get(keys))) if self._store.check(keys) else set()

    def _explain_failed_collective(self, message: str) -> None:
        """The cause is usually on another rank, which gets the time to post it."""
        before = self._store.multi_get(self._keys("beats"))
        if wait_until(lambda: self.failure is not None, 1.5 * self.grace):
            return
        after = self._store.multi_get(self._keys("beats"))
        running = [rank for rank in range(self._world_size) if not self._store.check([f"ended.{rank}"])]
        if silent := [rank for rank in running if before[rank] == after[rank]]:
            self._fail(silent, NO_HEARTBEAT)
        elif running and re.search(r"(?i)timed out|timeout", message):
            self._fail(running, "hung or far behind, so the other ranks timed out.")
        else:
            self._fail([self._rank], message)

    def _fail(self, ranks: list[int], message: str, status: int = CRASH) -> None:
        names = ", ".join(f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:4])
        if len(ranks) > 4:
            names += f" and {len(ranks) - 4} more"
        failure = RankFailure(f"{names}: {message}" if ranks else message, status)
        self.failure = self.failure or post_failure(self._store, failure)

    def _watch_peer(self) -> None:
        peer = (self._rank - 1) % self._world_size
        seen, cpu_seconds, silence, beats = b"", 0.0, 0.0, 0
        while not self._stopped.wait(self._tick) and not self.failure:
            with suppress(OSError, RuntimeError):  # a full disk may clear before `_watch_self` gives up on the store
                beats += 1
                self._store.set(f"beats.{self._rank}", str(beats))
                peer_beats = self._store.get(f"beats.{peer}")
                silence += self._tick
                # Native code that holds the GIL stops a heartbeat too, but unlike a frozen rank it uses the CPU.
                if peer_beats != seen or self._cpu_seconds(peer) > cpu_seconds + self._patience / 10:
                    seen, cpu_seconds, silence = peer_beats, self._cpu_seconds(peer), 0.0
                if silence > self._patience:
                    self._fail([peer], NO_HEARTBEAT)
                elif self.nccl_timed_out():
                    message = "An NCCL collective timed out."
                    self._store.set(f"ended.{self._rank}", json.dumps(message))
                    self._explain_failed_collective(message)
                self.failure = read_failure(self._store) or self.failure
                self._stalled = 0.0

    def _watch_self(self) -> None:
        """End the process if its main thread is stuck. This never calls the store, which blocks if its host is gone."""
        while not self._stopped.wait(self._tick) and not self.failure:
            self._stalled += self._tick
            if self._stalled > self._patience:
                self.failure = RankFailure(
                    f"Lost contact with the job's store. Is {self.hosts[0]} down, or its disk full?"
                )
        if not self._stopped.wait(self.grace) and self.failure:
            exit_rank(self.failure)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}.{rank}" for rank in range(self._world_size)]

    def _cpu_seconds(self, rank: int) -> float:
        """Known only for a living process on this machine."""
        with suppress(psutil.Error):
            if self.hosts[rank] == self.hosts[self._rank]:
                return sum(psutil.Process(self._pids[rank]).cpu_times()[:2])
        return 0.0


def describe(error: BaseException | None) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, StokerError | OSError) else f"{type(error).__name__}: {error}"


def _is_failed_collective(error: BaseException) -> bool:
    """Gloo raises a plain RuntimeError that starts with its source file, and pipelines wrap it in another."""
    if re.search(r"^Dist\w*Error|gloo.transport", describe(error)):
        return True
    return error.__cause__ is not None and _is_failed_collective(error.__cause__)


def read_failure(store: Any) -> RankFailure | None:
    return RankFailure(*json.loads(store.get("failure"))) if store.check(["failure"]) else None


def post_failure(store: Any, failure: RankFailure) -> RankFailure:
    """Post the job's failure unless it has one, and return the one that holds."""
    return RankFailure(*json.loads(store.compare_set("failure", "", json.dumps([str(failure), failure.status]))))


def wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Poll at growing intervals. Only the pauses count, and not the time during which the job was suspended."""
    pause = 0.001
    while not condition():
        if seconds <= 0:
            return False
        time.sleep(pause)
        seconds -= pause
        pause = min(pause * 1.5, 0.1)
    return True


def await_ranks(all_arrived: Callable[[], bool]) -> None:
    if not wait_until(all_arrived, STARTUP_SECONDS):
        raise StokerError(f"Some ranks did not start within {STARTUP_SECONDS // 60} minutes. See each machine's log.")


def exit_rank(failure: RankFailure) -> NoReturn:
    """End this process and its children at once. A normal exit would wait for collectives that never end."""
    with suppress(OSError):
        launcher_reports = LAUNCH_FOLDER in os.environ and Path(os.environ[LAUNCH_FOLDER], "failure").exists()
        if not launcher_reports:  # not through sys.stderr, whose lock a stuck main thread may hold
            os.write(2, printable(f"error: {failure}\n").encode(errors="backslashreplace"))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(failure.status)


def _kill_if_stopped(rank: psutil.Process, seconds: float) -> None:
    """torchrun restarts a node only when one of its ranks exits, so a rank that is alone there runs this beside it."""
    agent, stopped_for = psutil.Process(rank.ppid()), 0.0
    while os.getppid() == rank.pid:
        # If the agent is stopped too, the job is suspended.
        frozen = rank.status() == psutil.STATUS_STOPPED and agent.status() != psutil.STATUS_STOPPED
        stopped_for = stopped_for + 0.25 if frozen else 0.0
        if stopped_for > seconds:
            rank.kill()
        time.sleep(0.25)


if __name__ == "__main__":
    with suppress(psutil.Error):
        _kill_if_stopped(psutil.Process(int(sys.argv[1])), float(sys.argv[2]))
