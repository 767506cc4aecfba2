import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from forking import Fork, forked_ranks
from stoker.errors import StokerError
from stoker.parallel.board import LOOPBACK, FolderBoard, Member, StoreBoard, meet
from stoker.parallel.context import joined, world_size
from stoker.parallel.launch import launch
from stoker.parallel.verdict import Report, classify, judge
from stoker.parallel.watchdog import Watchdog
from support import only_in_test_all

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

CPU, HOST = torch.device("cpu"), socket.gethostname()
LAUNCHER = """
import sys
from stoker.parallel.launch import launch
try:
    launch("rank_program", sys.argv[2:], int(sys.argv[1]), 1, sys.exit)
except KeyboardInterrupt:
    sys.exit(130)
"""


class Job:
    """The notes that rank_program.py leaves, and the processes that a test starts."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, *arguments, kind=subprocess.Popen):
        self.processes.append(kind([sys.executable, *map(str, arguments)], start_new_session=True))
        return self.processes[-1]

    def launcher(self, devices, scene):
        process = self.start("-c", LAUNCHER, devices, self.folder, scene, kind=Fork)
        self.wait_for("ready", devices)
        return process

    def notes(self, rank, key):
        path = self.folder / f"{rank}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note[key] for note in map(json.loads, lines) if key in note]

    def wait_for(self, key, devices):
        eventually(lambda: all(self.notes(rank, key) for rank in range(devices)))

    def living(self):
        found = []
        for rank in range(3):
            for pid, born in zip(self.notes(rank, "pid"), self.notes(rank, "born"), strict=False):
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if abs(process.create_time() - born) < 5 and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    job = Job(tmp_path)
    yield job
    for process in [*job.processes, *job.living()]:
        process.kill()
        process.wait()


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_talked(job, places):
    for rank, place in enumerate(places):
        assert job.notes(rank, "place") == [place] * 2
        assert job.notes(rank, "said") == [[{"from": 0}, False, True, [[0.1], [1.1]], 3]] * 2
        assert job.notes(rank, "logs")[-1] == (rank == 0)
    assert job.notes(0, "attempt") == job.notes(1, "attempt")


def test_a_lone_process_has_a_group_only_while_connected():
    environment = dict(os.environ)
    with joined() as ranks:
        assert (world_size(), ranks.world_size, ranks.is_main, ranks.hosts) == (None, 1, True, [HOST])
        assert (ranks.broadcast_object([1]), ranks.any(True), ranks.gather([2])) == ([1], True, [[2.0]])
        with ranks.connected(CPU, 60):
            assert dist.get_world_size() == 1
        with pytest.raises(ZeroDivisionError), ranks.connected(CPU, 60):
            raise ZeroDivisionError
    assert not dist.is_initialized()
    assert dict(os.environ) == environment


def test_a_fake_group_is_used_and_left_alone():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        with joined() as ranks, ranks.connected(CPU, 60):
            assert (world_size(), ranks.world_size, ranks.broadcast_object(3), ranks.gather([1])) == (
                8,
                8,
                3,
                [[1.0]] * 8,
            )
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["folder", "store"])
def test_ranks_do_not_believe_what_an_earlier_attempt_left(kind, tmp_path):
    board = FolderBoard(tmp_path) if kind == "folder" else StoreBoard(dist.HashStore())

    def attempt():
        def arrive(rank):
            time.sleep(0.05 * (rank == 0))
            return meet(board, rank, 3, lambda: None)[0]

        with ThreadPoolExecutor(3) as pool:
            return set(pool.map(arrive, range(3)))

    old, new = attempt(), attempt()
    assert len(old) == len(new) == 1 and old != new
    assert (board.claim("key", 0), board.claim("key", 1)) == (0, 0)


def test_the_first_real_cause_wins():
    closed = RuntimeError("[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    errors = [closed, StokerError("Later."), OSError(28, "No space left on device")]
    reports = [Report(rank, "h", 1, 1, False, *classify(error)) for rank, error in enumerate(errors)]
    assert judge(reports, first=2, silent=[]) == (2, "rank 2 on h: No space left on device.")


def test_a_timeout_that_cannot_raise_names_the_rank_behind(tmp_path):
    members = [Member("h", os.getpid(), "")] * 3
    watchdogs = [Watchdog(FolderBoard(tmp_path), rank, members, 60, None) for rank in range(3)]
    watchdogs[0].timed_out = lambda: True
    watchdogs[1].report.waiting = True
    for watchdog in watchdogs:
        watchdog.tick, watchdog.grace = 0.01, 600  # the guard must not end this process
        watchdog.start()
    try:
        eventually(lambda: watchdogs[0].verdict)
    finally:
        for watchdog in watchdogs:
            watchdog.stop()
    assert watchdogs[0].verdict.message.startswith("rank 2 on h: hung")


def test_launch_restarts_after_a_kill_and_a_freeze(job, monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (job.folder / "psutil.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(job.folder)
    causes, handler = [], signal.getsignal(signal.SIGINT)
    launch("rank_program", [str(job.folder), "kill", "freeze", "talk"], 2, 2, causes.append)
    assert causes[0].startswith(f"rank 1 on {HOST}: killed by SIGKILL")
    assert causes[1].startswith(f"rank 1 on {HOST}: no heartbeat")
    assert_talked(job, [[0, 2, 0, 2, 2], [1, 2, 1, 2, 2]])
    assert set(job.notes(1, "addresses")[0]) <= {"127.0.0.1", "::1"}
    assert 1 <= int(job.notes(0, "threads")[0]) <= max(os.cpu_count() // 2, 1)
    assert signal.getsignal(signal.SIGINT) is handler
    assert not job.living() and "error:" not in capfd.readouterr().err


def test_a_users_error_ends_a_stuck_rank_and_is_not_retried(job, capfd):
    with forked_ranks(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(launch, "rank_program", [str(job.folder), "refuse"], 2, 3, pytest.fail).exception()
    assert isinstance(error, StokerError) and str(error) == f"rank 1 on {HOST}: Bad shard."
    printed = capfd.readouterr().err
    assert "Bad shard" not in printed and "Traceback" not in printed and not job.living()


def test_launch_gives_up_on_ranks_that_never_join(job):
    causes = []
    with forked_ranks(), pytest.raises(StokerError, match=r"rank 1 on .*: exited with status 7"):
        launch("rank_program", [str(job.folder), "freeze at once", "exit", "exit"], 2, 1, causes.append, patience=1)
    assert causes == [f"rank 1 on {HOST}: frozen."] and not job.living()


def test_progress_renews_the_restarts(job):
    causes, saved = [], iter([0, 0, 10, 20, 5])
    with forked_ranks(), pytest.raises(StokerError, match="exited with status 7"):
        launch("rank_program", [str(job.folder), *["exit"] * 9], 1, 1, causes.append, progress=saved.__next__)
    assert len(causes) == 3


def test_a_suspended_job_goes_on_and_each_signal_arrives_once(job):
    launcher = job.launcher(2, "signals")
    launcher.send_signal(signal.SIGTSTP)
    eventually(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(2.5)  # longer than the ranks' patience
    assert [rank.status() for rank in job.living()] == [psutil.STATUS_STOPPED] * 2
    for number in (signal.SIGCONT, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.killpg(launcher.pid, number)  # as a terminal does
    assert launcher.wait(120) == 130
    assert job.notes(0, "caught") == [sorted([signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])]


def test_a_second_ctrl_c_ends_the_ranks_at_once(job):
    launcher = job.launcher(2, "deaf")
    launcher.send_signal(signal.SIGINT)
    job.wait_for("heard", 2)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130 and not job.living()


def test_a_rank_does_not_outlive_its_launcher(job, capfd):
    job.launcher(1, "idle").kill()
    eventually(lambda: not job.living())
    assert "error: The launcher of this rank has died." in capfd.readouterr().err


@only_in_test_all
def test_two_torchrun_nodes_share_each_failure_and_restart(job, monkeypatch, capfd):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    program = ["-m", "rank_program", job.folder, "tour", "talk"]
    nodes = [job.start(*torchrun, f"--master-port={port}", f"--node-rank={node}", *program) for node in range(2)]
    assert [node.wait(300) for node in nodes] == [0, 0]

    expected = {
        "share": f"RankFailure: rank 0 on {HOST}: {job.folder / 'absent'}: No such file or directory.",
        "together": "StokerError: Diverged.",
        "crash": f"RankFailure: rank 1 on {HOST}: ZeroDivisionError: division by zero",
        "stop": "KeyboardInterrupt: ",
        "lone stop": f"RankFailure: rank 1 on {HOST}: interrupted while the other ranks went on.",
        "early end": f"RankFailure: rank 0 on {HOST}: finished while the other ranks went on.",
        "hang": f"RankFailure: rank 1 on {HOST}: hung or far behind, so the other ranks timed out.",
        "borrowed": [[0.0], [1.0]],
        "left alone": 2,
    }
    assert job.notes(0, "tour") == job.notes(1, "tour") == [expected]
    assert job.notes(1, "logs")[0]
    assert_talked(job, [[0, 2, 0, 1, 2], [1, 2, 0, 1, 2]])
    printed = capfd.readouterr().err
    assert printed.count('in <lambda>\n    "crash"') == 1
    assert f"error: rank 1 on {HOST}: no heartbeat" in printed
