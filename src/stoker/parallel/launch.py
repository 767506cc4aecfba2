"""Runs a function on several ranks of this machine, through PyTorch's `elastic_launch`.

The elastic agent starts the ranks, watches them, and ends them all when one exits. It runs in a thread of its own,
because in the main thread it would kill the ranks 30 seconds after a signal, even in the middle of a save. The calling
thread does what the agent lacks: it passes on signals and messages, kills frozen ranks, and decides on a restart.
"""

# ruff: noqa: E402
# mypy: disable-error-code="attr-defined, no-untyped-call"

import logging

# The agent would report each failure again in its own words, and on macOS it warns as it is imported.
logging.getLogger("torch.distributed.elastic").addHandler(logging.NullHandler())
logging.getLogger("torch.distributed.elastic").propagate = False

import json
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import cloudpickle
import psutil
import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import api as agent_api
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.launcher import LaunchConfig, elastic_launch

from stoker.errors import StokerError
from stoker.messages import log
from stoker.parallel import heartbeat
from stoker.parallel.context import LOOPBACK, DistContext, exit_if_orphaned, join_ranks, new_attempt
from stoker.parallel.heartbeat import CRASH, INTERRUPT, LAUNCH_FOLDER, LAUNCH_PID, USER_ERROR, RankFailure

_TICK = 0.05
_UNWIND_SECONDS = 5  # for the survivors of a failure to close their files and restore the terminal


def launch(
    function: Callable[[DistContext], object],
    world_size: int,
    *,
    patience: float = 60.0,
    restarts: int = 0,
    progress: Callable[[], int] = lambda: 0,
    on_restart: Callable[[str], None] = lambda cause: None,
    on_message: Callable[[Any], None] = lambda message: None,
) -> None:
    """Call `function` in each of `world_size` new processes, which get it by cloudpickle, until all of them succeed.

    Raises RankFailure for a user's error or when the restarts are used up, and KeyboardInterrupt after a signal.
    The restarts are counted anew whenever `progress` has reached a new high. `on_message` gets what the ranks pass to
    `send_to_launcher`. If it raises an error, the ranks are stopped as by SIGTERM, and the error is passed on.
    """
    if os.name != "posix":
        raise StokerError("Training on several devices needs Linux or macOS. On Windows, use WSL.")
    payload = pickle.dumps((sys.path, log.level, patience, cloudpickle.dumps(function)))
    launcher = _Launcher(world_size, patience, on_message)
    remaining, reached = restarts, progress()
    with launcher.catching_signals():
        while True:
            failure = launcher.run(payload)
            if launcher.callback_error:
                raise launcher.callback_error
            if failure is None and not launcher.signals:
                return
            if failure is None or failure.status == INTERRUPT:
                raise KeyboardInterrupt
            if (now := progress()) > reached:
                remaining, reached = restarts, now
            if failure.status == USER_ERROR or launcher.signals or not remaining:
                raise failure
            remaining -= 1
            on_restart(str(failure))


def send_to_launcher(message: Any) -> None:
    """Pass a JSON value from a rank to the `on_message` of its `launch`."""
    with Path(os.environ[LAUNCH_FOLDER], "messages").open("a", encoding="ascii") as messages:
        messages.write(json.dumps(message) + "\n")


class _Launcher:
    """The calling thread's part. Each rank has a session of its own, so a terminal's signals reach only this one."""

    def __init__(self, world_size: int, patience: float, on_message: Callable[[Any], None]) -> None:
        self.world_size, self.patience, self.on_message = world_size, patience, on_message
        self.signals: list[int] = []
        self.callback_error: Exception | None = None
        self.ranks: dict[int, psutil.Process] = {}

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        handlers = dict.fromkeys([signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], self._note_signal)
        handlers[signal.SIGTSTP] = self._suspend
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number, handler in handlers.items():
                    stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
            yield

    def run(self, payload: bytes) -> RankFailure | None:
        """One attempt. Its ranks meet in a folder that only this user can open."""
        attempt, self.ranks = new_attempt(), {}
        with TemporaryDirectory(prefix="stoker-ranks-", ignore_cleanup_errors=True) as name:
            store = heartbeat.FolderStore(Path(name).absolute())
            (store.folder / "payload").write_bytes(payload)
            with (store.folder / "messages").open("w+b") as messages, ThreadPoolExecutor(1) as pool:
                agent = pool.submit(_run_agent, attempt, self.world_size, store.folder)
                try:
                    failure, dead = self._monitor(agent, attempt, store, messages)
                finally:
                    self._signal_ranks(signal.SIGKILL)
                    while not wait([agent], _TICK).done:
                        self.ranks |= _find_ranks(attempt)
                        self._signal_ranks(signal.SIGKILL)
                self._deliver(messages)
        exit_codes = agent.result()
        if not dead and (failure or not exit_codes):
            return failure
        # The agent ends the other ranks with SIGTERM, so any other end is the cause.
        rank = min(dead or exit_codes, key=lambda rank: exit_codes.get(rank) == -signal.SIGTERM)
        return self._explain_exit(rank, exit_codes.get(rank, 0))

    def _monitor(
        self, agent: Future[dict[int, int]], attempt: str, store: heartbeat.FolderStore, messages: BinaryIO
    ) -> tuple[RankFailure | None, list[int]]:
        """Watch until the attempt is over. Returns its failure, and the ranks whose death that was."""
        forwarded: set[int] = set()
        stopped_ticks: dict[int, int] = {}
        dead, unwinding = [], 0.0
        while not wait([agent], _TICK).done:
            if len(self.ranks) < self.world_size:
                self.ranks |= _find_ranks(attempt)
            self._deliver(messages)
            joined = store.check([f"process.{rank}" for rank in range(self.world_size)])
            if self.signals.count(signal.SIGINT) > 1 or (self.signals and not joined):
                return RankFailure("Interrupted.", INTERRUPT), []
            for number in set(self.signals) - forwarded:
                forwarded.add(number)
                for process in self.ranks.values():
                    with suppress(psutil.Error):
                        process.send_signal(number)

            # The heartbeat takes long to miss a dead rank, and never misses a stopped one that is starting or exiting.
            states = {rank: _process_state(process) for rank, process in self.ranks.items()}
            stopped_ticks = {rank: stopped_ticks.get(rank, 0) + 1 for rank in states if states[rank] == "stopped"}
            frozen = [rank for rank, ticks in stopped_ticks.items() if ticks * _TICK > self.patience]
            died = [rank for rank in states if states[rank] == "dead" and not store.check([f"ended.{rank}"])]
            failure = heartbeat.read_failure(store)
            if failure is None and (died or frozen) and len(states) == self.world_size:
                dead = died
                failure = RankFailure(f"{_name((died or frozen)[0])}: {heartbeat.NO_HEARTBEAT}")
                with suppress(OSError):  # a full disk may be the cause
                    failure = heartbeat.post_failure(store, failure)
            if failure:
                unwinding += _TICK
                if unwinding > _UNWIND_SECONDS or not joined or "running" not in states.values():
                    return failure, dead
        return heartbeat.read_failure(store), dead

    def _deliver(self, messages: BinaryIO) -> None:
        lines, newline, unfinished = messages.read().rpartition(b"\n")
        messages.seek(-len(unfinished), os.SEEK_CUR)
        if newline and not self.callback_error:
            try:
                for line in lines.split(newline):
                    self.on_message(json.loads(line))
            except Exception as error:
                self.callback_error = error
                self.signals.append(signal.SIGTERM)

    def _explain_exit(self, rank: int, code: int) -> RankFailure:
        if code == INTERRUPT or -code in (*self.signals, signal.SIGINT):  # outside training, so nothing was to save
            return RankFailure("Interrupted.", INTERRUPT)
        if code == -signal.SIGKILL:
            return RankFailure(f"{_name(rank)}: killed by SIGKILL. The system may have run out of memory.")
        if -code in list(signal.Signals):
            return RankFailure(f"{_name(rank)}: killed by {signal.Signals(-code).name}.")
        return RankFailure(f"{_name(rank)}: exited with status {code}.", USER_ERROR if code == USER_ERROR else CRASH)

    def _note_signal(self, number: int, _: object) -> None:
        self.signals.append(number)

    def _suspend(self, number: int, _: object) -> None:
        """Ctrl-Z stops the whole job."""
        self._signal_ranks(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_ranks(signal.SIGCONT)

    def _signal_ranks(self, number: int) -> None:
        for process in self.ranks.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)  # the rank and the workers that it started


class _LocalRendezvous(StaticTCPRendezvous):
    """A rendezvous of one node, in memory. PyTorch's own would listen on every interface."""

    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        super().__init__("127.0.0.1", 0, 0, 1, parameters.run_id, 0)

    def get_backend(self) -> str:
        return "stoker"

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        return rendezvous.RendezvousInfo(dist.HashStore(), 0, 1, rendezvous.RendezvousStoreInfo(self.master_addr, 0))


class _RankEnvironment(DefaultLogsSpecs):
    """Keeps no logs, and adds to the ranks' environment, which the agent offers only to its `LogsSpecs`."""

    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__(log_dir=os.devnull)
        self._variables = variables

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        for environment in envs.values():
            environment.update(self._variables)
        return super().reify(envs)


def _run_agent(attempt: str, world_size: int, folder: Path) -> dict[int, int]:
    """Run the ranks once, and return the exit codes of those that failed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(cores // world_size, 1)))}
    variables |= LOOPBACK | {LAUNCH_FOLDER: str(folder), LAUNCH_PID: str(os.getpid())}
    rendezvous.rendezvous_handler_registry.register("stoker", _LocalRendezvous)
    # For its log alone, the agent would look up the host's name many times, and wait for a name server each time.
    agent_api._get_fq_hostname = socket.gethostname
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=world_size,
        run_id=attempt,
        rdzv_backend="stoker",
        max_restarts=0,  # the agent would also restart after a user's error or Ctrl-C
        monitor_interval=_TICK,
        logs_specs=_RankEnvironment(variables),
    )
    try:
        elastic_launch(config, sys.executable)("-P", "-m", __name__)  # -P keeps the current directory off sys.path
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    finally:
        os.environ.pop("TORCHELASTIC_SIGNALS_TO_HANDLE", None)  # which the agent leaves behind
    return {}


def _find_ranks(attempt: str) -> dict[int, psutil.Process]:
    """The processes that the agent has started, which it does not tell."""
    found = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            environment = child.environ()
            if environment.get("TORCHELASTIC_RUN_ID") == attempt:
                found[int(environment["RANK"])] = child
    return found


def _process_state(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return {psutil.STATUS_STOPPED: "stopped", psutil.STATUS_ZOMBIE: "dead"}.get(process.status(), "running")
    return "dead"


def _name(rank: int) -> str:
    return f"rank {rank} on {socket.gethostname()}"


def _run_rank() -> None:
    """The program of each rank. It finds modules where the caller of `launch` does."""
    exit_if_orphaned()
    sys.path[:], level, patience, function = pickle.loads(Path(os.environ[LAUNCH_FOLDER], "payload").read_bytes())
    log.setLevel(level)
    try:
        with join_ranks(patience) as context:
            try:
                pickle.loads(function)(context)
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPT)
    except (StokerError, OSError) as error:
        exit_if_orphaned()  # then another rank has removed the folder
        heartbeat.exit_rank(RankFailure(heartbeat.describe(error), getattr(error, "status", USER_ERROR)))


if __name__ == "__main__":
    _run_rank()
