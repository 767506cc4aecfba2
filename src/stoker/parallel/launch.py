"""Starts the ranks of a job on this machine, and ends or restarts them together."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from stoker.errors import StokerError
from stoker.parallel.board import FOLDER, LAUNCHER, LOOPBACK, latest_attempt, polls
from stoker.parallel.sentinel import is_stopped
from stoker.parallel.verdict import CRASH, INTERRUPT, USER_ERROR, RankFailure, Verdict, classify
from stoker.parallel.watchdog import announce, posted_failure

if TYPE_CHECKING:
    from stoker.parallel.context import DistContext

TICK = 0.05
UNWIND_SECONDS = 5  # for the survivors of a failure to close their files and restore the terminal


def launch(
    module: str,
    arguments: Sequence[str],
    devices: int,
    restarts: int,
    on_restart: Callable[[str], None],
    patience: float = 60.0,
    progress: Callable[[], int] = lambda: 0,
) -> None:
    """Run `python -m module *arguments` once for each device, until all succeed. The module calls `run_rank`.

    Raises StokerError for a user's error or when the restarts are used up, and KeyboardInterrupt after a signal.
    `patience` is for a stopped rank that no other watches: one that is alone, starting or exiting.
    The restarts are counted anew whenever `progress` has reached a new high.
    """
    if os.name != "posix":
        raise StokerError("Training on several devices needs Linux or macOS. On Windows, use WSL.")
    command = [sys.executable, "-P", "-m", module, *arguments]  # -P keeps the current directory off sys.path
    job, remaining, reached = _Job(), restarts, progress()
    with job.signals_caught():
        while True:
            status, cause = job.run(command, devices, patience)
            if status == INTERRUPT or (status == 0 and job.signals):
                raise KeyboardInterrupt
            if status == 0:
                return
            if (now := progress()) > reached:
                remaining, reached = restarts, now
            if status == USER_ERROR or job.signals or not remaining:
                raise RankFailure(cause, status)
            remaining -= 1
            on_restart(cause)


def run_rank(main: Callable[["DistContext"], None], patience: float = 60.0) -> NoReturn:
    """Run `main` as one rank. Exits with 0, 1 after a crash, 2 after a user's error, or 130 after an interrupt."""
    from stoker.parallel.context import joined  # the launcher itself needs no PyTorch

    try:
        with joined(patience) as ranks:
            main(ranks)
    except KeyboardInterrupt:
        sys.exit(INTERRUPT)
    except (StokerError, OSError) as error:
        status = error.status if isinstance(error, StokerError) else USER_ERROR
        announce(classify(error)[1])
    except Exception:
        status = CRASH
        traceback.print_exc()
    else:
        sys.exit(0)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # a normal exit waits for collectives that will never end


class _Job:
    """The ranks' processes. Each has a session of its own, so a terminal's signals reach only the launcher."""

    def __init__(self) -> None:
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.signals: list[int] = []

    def run(self, command: list[str], devices: int, patience: float) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="stoker-ranks-", ignore_cleanup_errors=True) as name:
            folder = Path(name).absolute()
            try:
                for rank in range(devices):
                    stdin, environment = subprocess.DEVNULL if rank else None, _environment(rank, devices, folder)
                    self.ranks.append(subprocess.Popen(command, env=environment, stdin=stdin, start_new_session=True))
                return self._supervise(folder, patience)
            finally:
                self._signal_groups(signal.SIGKILL)
                while self.ranks:
                    self.ranks.pop().wait()

    @contextmanager
    def signals_caught(self) -> Iterator[None]:
        before = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                before[number] = signal.signal(number, lambda number, _: self.signals.append(number))
            before[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, lambda *_: self._suspend())
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _supervise(self, folder: Path, patience: float) -> Verdict:
        forwarded: set[int] = set()
        stopped_for = [0.0] * len(self.ranks)
        while self.signals.count(signal.SIGINT) < 2:
            for number in set(self.signals) - forwarded:
                forwarded.add(number)
                for process in self.ranks:
                    process.send_signal(number)
            codes = [process.poll() for process in self.ranks]
            if any(codes) and (failure := posted_failure(folder)):
                return self._fail(folder, failure)
            for rank, code in enumerate(codes):
                if code is not None and -code in {*forwarded, signal.SIGINT}:
                    return self._fail(folder, Verdict(INTERRUPT, "Interrupted."))  # outside training: nothing to save
                if code == INTERRUPT and not latest_attempt(folder).has(["roster"]):
                    return Verdict(INTERRUPT)
                if code not in (None, 0, INTERRUPT):
                    return self._fail(folder, _death(rank, code))
                stopped_for[rank] = (
                    stopped_for[rank] + TICK if code is None and is_stopped(self.ranks[rank].pid) else 0.0
                )
                if stopped_for[rank] > patience:
                    return self._fail(folder, Verdict(CRASH, f"rank {rank} on {socket.gethostname()}: frozen."))
            if None not in codes:
                return Verdict(INTERRUPT if INTERRUPT in codes else 0)
            time.sleep(TICK)
        return Verdict(INTERRUPT)

    def _fail(self, folder: Path, verdict: Verdict) -> Verdict:
        """Tell the ranks that have met, and let them unwind. A cause that they have already found stands."""
        if (room := latest_attempt(folder)).has(["roster"]):
            with suppress(OSError):
                room.claim("verdict", verdict)
            for _ in polls(UNWIND_SECONDS, TICK):
                if all(process.poll() is not None or is_stopped(process.pid) for process in self.ranks):
                    break
        return posted_failure(folder) or verdict

    def _suspend(self) -> None:
        """Ctrl-Z stops the whole job."""
        self._signal_groups(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_groups(signal.SIGCONT)

    def _signal_groups(self, number: int) -> None:
        for process in self.ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)  # the rank and the workers that it started


def _environment(rank: int, devices: int, folder: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    return {
        "OMP_NUM_THREADS": str(max(cores // devices, 1)),
        **os.environ,
        **LOOPBACK,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(devices)),
        FOLDER: str(folder),
        LAUNCHER: str(os.getpid()),
    }


def _death(rank: int, code: int) -> Verdict:
    names = {-number: number.name for number in signal.Signals}
    what = f"killed by {names[code]}" if code in names else f"exited with status {code}"
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return Verdict(USER_ERROR if code == USER_ERROR else CRASH, f"rank {rank} on {socket.gethostname()}: {what}.{hint}")
