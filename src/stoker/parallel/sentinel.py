"""A process that kills its parent if that stays stopped: `python -m stoker.parallel.sentinel RANK_PID SECONDS`.

torchrun restarts a node only when one of that node's ranks exits, so a frozen rank that is alone there needs this.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import sleep

import psutil

TICK = 0.25


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


@contextmanager
def killed_if_stopped(seconds: float) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(seconds)]
    # In a session of its own, it misses the signals that ask the rank's process group to save and stop.
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as sentinel:
        try:
            yield
        finally:
            sentinel.kill()


def _watch(rank: int, seconds: float) -> None:
    launcher, stopped_for = psutil.Process(rank).ppid(), 0.0
    while os.getppid() == rank:
        # If the launcher is stopped too, the job is suspended.
        stopped_for = stopped_for + TICK if is_stopped(rank) and not is_stopped(launcher) else 0.0
        if stopped_for > seconds:
            os.kill(rank, signal.SIGKILL)
        sleep(TICK)


if __name__ == "__main__":
    with suppress(psutil.Error, ProcessLookupError):
        _watch(int(sys.argv[1]), float(sys.argv[2]))
