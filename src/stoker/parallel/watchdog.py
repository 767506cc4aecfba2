"""Ends every rank when one fails, dies or freezes.

Each rank posts a report at every tick and watches the rank before it, so the load on the board grows linearly.
Whoever finds something wrong claims the verdict, and the first claim stands for all.
Time is counted in a rank's own ticks: no clocks are compared, and a suspension of the whole job is one long tick.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import psutil

from stoker.messages import printable
from stoker.parallel.board import FOLDER, Board, Member, latest_attempt, polls
from stoker.parallel.verdict import CRASH, RankFailure, Report, Verdict, classify, judge

GRACE_TICKS = 10
BOARD_ERRORS = (OSError, RuntimeError)


class Watchdog:
    def __init__(self, board: Board, rank: int, members: list[Member], patience: float, launcher: int | None) -> None:
        self.board, self.members, self.patience, self.launcher = board, members, patience, launcher
        self.report = Report(rank, members[rank].host)
        self.verdict: Verdict | None = None
        self.timed_out: Callable[[], bool] = lambda: False  # for collectives that cannot raise in the main thread
        # How long other ranks get to fail in the same way, and the main thread to react to a verdict.
        self.grace = min(max(patience / 12, 1), 5)
        self.tick = self.grace / GRACE_TICKS
        self._ticks_unanswered = self._ticks_condemned = 0
        self._posting, self._stopped = threading.Lock(), threading.Event()
        # The guard never touches the board, whose calls block if the store's machine vanishes.
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._watch, self._guard)]

    def start(self) -> None:
        self._beat()
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(self.grace)

    def check(self) -> None:
        if self.verdict and self.verdict.message:
            raise RankFailure(self.verdict.message, self.verdict.status)

    def settle(self, error: BaseException | None, stop_agreed: bool) -> Verdict:
        """Tell the others how this rank ended, and wait for the job's verdict."""
        self._ticks_condemned = 0
        if self.verdict is None:
            ending, message = classify(error)
            self.report.message, self.report.ending = message, ending
            if ending == "crashed":
                _print_traceback(error)
            # The others may take any time to finish or to save. Otherwise they are probably waiting for this rank.
            patient = ending == "finished" or (ending == "interrupted" and stop_agreed)
            try:
                self._await_verdict(float("inf") if patient else 0 if ending == "crashed" else self.grace)
            except BOARD_ERRORS:
                self._lose_board()
            if ending == "cut off" and self.verdict and self.verdict.message.endswith(message):
                _print_traceback(error)
        # The store may end with this process, so the others get a moment to read the verdict.
        with suppress(*BOARD_ERRORS):
            self.board.post(f"informed.{self.report.rank}", True)
            any(self.board.has(self._keys("informed")) for _ in polls(3 * self.tick))
        assert self.verdict
        return self.verdict

    def _await_verdict(self, seconds: float) -> None:
        rank, ending = self.report.rank, self.report.ending
        if ending in ("refused", "crashed"):
            self.board.claim("first", rank)
        self._beat()
        self.board.post(f"ended.{rank}", True)
        before = self._reports() if ending == "cut off" else []
        for _ in polls(seconds, self.tick):
            if self._has_verdict():
                return
            if self.board.has(self._keys("ended")):
                break
        # A rank that has not beaten since the connection broke is the one that broke it.
        pairs = zip(before, self._reports(), strict=True) if before else ()
        self._conclude(silent=[now.rank for then, now in pairs if now.beats == then.beats and not now.ending])

    def _watch(self) -> None:
        watched = (self.report.rank - 1) % len(self.members)
        beats, silence, ticks_timed_out, work = 0, 0.0, 0, self._cpu_seconds(watched)
        while not self._stopped.wait(self.tick):
            try:
                if self._has_verdict():
                    self.board.post(f"informed.{self.report.rank}", True)
                    return
                self._beat()
                peer = self._report_of(watched)
                silence += self.tick
                # Native code that holds the GIL stops a heartbeat too, but unlike a frozen rank it uses the CPU.
                if peer.beats != beats or self._cpu_seconds(watched) > work + self.patience / 10:
                    beats, silence, work = peer.beats, 0.0, self._cpu_seconds(watched)
                if not self.report.ending and self.timed_out():
                    self.report.message, self.report.ending = "An NCCL collective timed out.", "cut off"
                    ticks_timed_out = 1
                ticks_timed_out += bool(ticks_timed_out)
                deserted = peer.ending not in (None, "cut off") and peer.calls < self.report.calls
                if silence > self.patience or deserted or ticks_timed_out > GRACE_TICKS:
                    self._conclude(silent=[watched] if silence > self.patience else [])
                self._ticks_unanswered = 0
            except OSError:
                pass  # a full disk may clear before the guard's patience ends
            except RuntimeError:
                return self._lose_board()

    def _guard(self) -> None:
        while not self._stopped.wait(self.tick):
            end_if_orphaned(self.launcher)
            if self.verdict is None:
                self._ticks_unanswered += 1
                if self._ticks_unanswered * self.tick > self.patience:
                    self._lose_board()
                continue
            self._ticks_condemned += 1
            status, message = self.verdict
            if self._ticks_condemned * self.tick > (self.grace if message else self.patience):
                announce(message)
                _end_process(status)

    def _beat(self) -> None:
        with self._posting:  # an older report must not overtake the last one
            self.report.beats += 1
            self.board.post(f"report.{self.report.rank}", asdict(self.report))

    def _has_verdict(self) -> bool:
        if self.verdict is None and (posted := self.board.read("verdict")):
            self.verdict = Verdict(*posted)
        return self.verdict is not None

    def _conclude(self, silent: list[int]) -> None:
        if not self._has_verdict():
            first = self.board.read("first")
            self.verdict = Verdict(*self.board.claim("verdict", judge(self._reports(), first, silent)))

    def _lose_board(self) -> None:
        if self.verdict is None:
            own = self.report.ending in ("refused", "crashed")
            lost = Verdict(
                CRASH, f"Lost contact with the job's store. Is {self.members[0].host} down, or its disk full?"
            )
            self.verdict = judge([self.report], None, []) if own else lost

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}.{rank}" for rank in range(len(self.members))]

    def _report_of(self, rank: int) -> Report:
        posted = self.board.read(f"report.{rank}")
        return Report(**posted) if posted else Report(rank, self.members[rank].host)

    def _reports(self) -> list[Report]:
        if self.board.has(keys := self._keys("report")):
            return [Report(**posted) for posted in self.board.read_all(keys)]
        return [self._report_of(rank) for rank in range(len(self.members))]

    def _cpu_seconds(self, rank: int) -> float:
        """Known only for a living process on this machine."""
        if self.members[rank].host == self.report.host:
            with suppress(psutil.Error):
                return sum(psutil.Process(self.members[rank].pid).cpu_times()[:2])
        return 0.0


def end_if_orphaned(launcher: int | None) -> None:
    """A rank that outlived its launcher would write in the run's folder beside the next job."""
    if launcher is not None and os.getppid() != launcher:
        _print_error("The launcher of this rank has died.")
        _end_process(CRASH)


def announce(message: str) -> None:
    """Print why the job failed, unless `launch` can read it from the board and will say so itself."""
    if message and not (FOLDER in os.environ and posted_failure(Path(os.environ[FOLDER]))):
        _print_error(message)


def posted_failure(folder: Path) -> Verdict | None:
    verdict = latest_attempt(folder).read("verdict")
    return Verdict(*verdict) if verdict and Verdict(*verdict).message else None


def _print_error(message: str) -> None:
    with suppress(OSError):  # not through sys.stderr, whose lock a stuck main thread may hold
        os.write(2, printable(f"error: {message}\n").encode(errors="backslashreplace"))


def _end_process(status: int) -> NoReturn:
    with suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    os._exit(status)


def _print_traceback(error: BaseException | None) -> None:
    print("".join(traceback.format_exception(error)), end="", file=sys.stderr, flush=True)
