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

from forking import Fork, forked_ranks
from stoker.errors import StokerError
from stoker.parallel.context import LOOPBACK, agree_on_attempt, fake_process_group, join_ranks, world_size
from stoker.parallel.heartbeat import FolderStore, Heartbeat, RankFailure, post_failure
from stoker.parallel.launch import launch, send_to_launcher
from support import only_in_test_all

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

CPU, HOST = torch.device("cpu"), socket.gethostname()
LAUNCHER = """
import sys
from parallel.test_ranks import scenes
from stoker.parallel.launch import launch
try:
    launch(scenes(sys.argv[2]), int(sys.argv[1]), patience=2, restarts=1, on_restart=sys.exit)
except KeyboardInterrupt:
    sys.exit(130)
"""


def scenes(*names):
    """A function for `launch` that plays the next scene of rank_program.py in each attempt."""

    def play(ranks):
        from parallel import rank_program

        rank_program.SCENES[names[rank_program.begin()]](ranks)

    return play


class Job:
    """The notes that rank_program.py leaves, and the processes that a test starts."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, *arguments, kind=subprocess.Popen):
        self.processes.append(kind([sys.executable, *map(str, arguments)], start_new_session=True))
        return self.processes[-1]

    def launcher(self, devices, scene):
        process = self.start("-c", LAUNCHER, devices, scene, kind=Fork)
        self.wait_for("ready", devices)
        return process

    def notes(self, rank, key):
        path = self.folder / f"{rank}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note[key] for note in map(json.loads, lines) if key in note]

    def wait_for(self, key, devices):
        eventually(lambda: all(self.notes(rank, key) for rank in range(devices)))

    def left_nothing(self):
        return not self.living() and not [*self.folder.glob("stoker-ranks-*"), *self.folder.glob("torchelastic*")]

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
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("NOTES", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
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
    with join_ranks() as ranks:
        assert (world_size(), ranks.world_size, ranks.is_main, ranks.hosts) == (None, 1, True, [HOST])
        assert (ranks.broadcast_object([1]), ranks.any(True), ranks.gather([2])) == ([1], True, [[2.0]])
        with ranks.connected(CPU, 60):
            assert dist.get_world_size() == 1
        with pytest.raises(ZeroDivisionError), ranks.connected(CPU, 60):
            raise ZeroDivisionError
    assert not dist.is_initialized()
    assert dict(os.environ) == environment


def test_a_fake_group_is_used_and_left_alone():
    with fake_process_group(8):
        with join_ranks() as ranks, ranks.connected(CPU, 60):
            assert (world_size(), ranks.world_size) == (8, 8)
            assert (ranks.broadcast_object(3), ranks.gather([1])) == (3, [[1.0]] * 8)
        assert dist.is_initialized()


def test_ranks_do_not_believe_what_an_earlier_attempt_left():
    store = dist.HashStore()

    def attempt():
        def arrive(rank):
            time.sleep(0.05 * (rank == 0))
            return agree_on_attempt(store, rank, 3)

        with ThreadPoolExecutor(3) as pool:
            return set(pool.map(arrive, range(3)))

    old, new = attempt(), attempt()
    store.set("attempt", "unconfirmed")  # whose rank 0 died before the others came
    store.set("unconfirmed.rank.0", "token")
    last = attempt()
    assert len(old) == len(new) == len(last) == 1 and len(old | new | last | {"unconfirmed"}) == 4


@pytest.mark.parametrize("kind", ["folder", "store"])
def test_the_first_failure_holds(kind, tmp_path):
    store = FolderStore(tmp_path) if kind == "folder" else dist.HashStore()
    post_failure(store, RankFailure("First.", 2))
    holds = post_failure(store, RankFailure("Second."))
    assert (str(holds), holds.status) == ("First.", 2)


@pytest.fixture
def heartbeats(tmp_path, monkeypatch):
    """Three ranks in this process, with a shorter grace."""
    monkeypatch.setattr("stoker.parallel.heartbeat.exit_rank", lambda failure: None)
    with ThreadPoolExecutor(3) as pool:
        three = list(pool.map(lambda rank: Heartbeat(FolderStore(tmp_path), rank, 3, 600), range(3)))
    for heartbeat in three:
        heartbeat.grace, heartbeat._tick = 1, 0.01
    yield three
    for heartbeat in three:
        heartbeat.stop()


def test_a_real_cause_wins_over_a_broken_connection_and_reaches_a_finished_rank(heartbeats):
    closed = RuntimeError("[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    errors = [None, closed, OSError(28, "No space left on device")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda heartbeat, error: heartbeat.finish(error, False), heartbeats, errors))
    expected = (2, f"rank 2 on {HOST}: No space left on device.")
    assert [(each.failure.status, str(each.failure)) for each in heartbeats] == [expected] * 3


def test_a_timeout_that_cannot_raise_names_the_rank_behind(heartbeats):
    heartbeats[0].nccl_timed_out = heartbeats[1].nccl_timed_out = lambda: True
    eventually(lambda: heartbeats[2].failure)
    assert str(heartbeats[2].failure).startswith(f"rank 2 on {HOST}: hung")


def test_launch_restarts_after_a_kill_and_a_freeze(job, monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    causes, handler, environment = [], signal.getsignal(signal.SIGINT), dict(os.environ)
    with forked_ranks():
        launch(scenes("kill", "freeze", "hold the GIL", "talk"), 2, patience=3, restarts=3, on_restart=causes.append)
    assert causes[0].startswith(f"rank 1 on {HOST}: killed by SIGKILL")
    assert causes[1:] == [f"rank 1 on {HOST}: no heartbeat, so dead or frozen."] * 2
    assert_talked(job, [[0, 2, 0, 2, 2], [1, 2, 1, 2, 2]])
    assert set(job.notes(1, "addresses")[0]) <= {"127.0.0.1", "::1"}
    assert 1 <= int(job.notes(0, "threads")[0]) <= max(os.cpu_count() // 2, 1)
    assert signal.getsignal(signal.SIGINT) is handler and dict(os.environ) == environment
    assert job.left_nothing() and capfd.readouterr().err == ""


def test_two_launches_at_once_need_no_port_and_no_name_server(job, monkeypatch):
    for lookup in ("getfqdn", "getaddrinfo", "gethostbyaddr"):
        monkeypatch.setattr(socket, lookup, pytest.fail)
    (job.folder / "cloudpickle.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(job.folder)

    def run(name):
        heard, listening = [], psutil.Process().net_connections()

        def hear(message):
            heard.append((message, psutil.Process().net_connections() == listening))

        launch(lambda ranks: send_to_launcher(ranks.broadcast_object(name)), 1, on_message=hear)
        return heard

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, "ab")) == [[("a", True)], [("b", True)]]


def test_a_users_error_ends_a_stuck_rank_and_is_not_retried(job, capfd):
    with forked_ranks(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(launch, scenes("refuse"), 2, patience=12, restarts=3, on_restart=pytest.fail).exception()
    assert (type(error), error.status, str(error)) == (RankFailure, 2, f"rank 1 on {HOST}: Bad shard.")
    assert capfd.readouterr().err == "" and job.left_nothing()


def test_a_crash_shows_its_traceback_once(job, capfd):
    with forked_ranks(), pytest.raises(RankFailure, match=r"^rank 1 on .*: ZeroDivisionError") as caught:
        launch(scenes("crash"), 2)
    assert caught.value.status == 1 and capfd.readouterr().err.count("Traceback") == 1


def test_launch_gives_up_on_ranks_that_never_join(job, monkeypatch):
    (job.folder / "sitecustomize.py").write_text(
        "import os, signal, time\n"
        "if os.environ['RANK'] == '0': time.sleep(100)\n"
        "os._exit(7) if 'RESTARTED' in os.environ else os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(job.folder), prepend=os.pathsep)
    with pytest.raises(StokerError, match=r"rank 1 on .*: exited with status 7"):
        launch(print, 2, patience=0.5, restarts=1, on_restart=lambda cause: monkeypatch.setenv("RESTARTED", cause))
    assert os.environ["RESTARTED"].startswith(f"rank 1 on {HOST}: no heartbeat") and job.left_nothing()


def test_progress_renews_the_restarts(job):
    causes, saved = [], iter([0, 0, 10, 20, 5])
    with forked_ranks(), pytest.raises(StokerError, match="exited with status 7"):
        launch(scenes(*["exit"] * 9), 1, restarts=1, progress=saved.__next__, on_restart=causes.append)
    assert len(causes) == 3


def test_an_error_in_the_caller_lets_the_ranks_save(job):
    heard = []

    def hear(message):
        heard.append(message)
        if len(heard) == 2:
            raise LookupError

    with forked_ranks(), pytest.raises(LookupError):
        launch(scenes("count"), 1, restarts=1, on_restart=pytest.fail, on_message=hear)
    assert heard == [[0, 0], [0, 1]] and job.notes(0, "saved") and job.left_nothing()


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
    assert launcher.wait(60) == 130 and job.left_nothing()


def test_a_rank_does_not_outlive_its_launcher(job, capfd):
    job.launcher(1, "idle").kill()
    eventually(job.left_nothing)
    assert "error: The launcher of this rank has died." in capfd.readouterr().err


@only_in_test_all
def test_two_torchrun_nodes_share_each_failure_and_restart(job, monkeypatch, capfd):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    program = ["-m", "parallel.rank_program"]
    nodes = [job.start(*torchrun, f"--master-port={port}", f"--node-rank={node}", *program) for node in range(2)]
    assert [node.wait(300) for node in nodes] == [0, 0]

    expected = {
        "share": f"RankFailure: rank 0 on {HOST}: {job.folder / 'absent'}: No such file or directory.",
        "together": "StokerError: Diverged.",
        "crash": f"RankFailure: rank 1 on {HOST}: ZeroDivisionError: division by zero",
        "stop": "KeyboardInterrupt: ",
        "lone stop": f"RankFailure: rank 1 on {HOST}: interrupted while the other ranks went on.",
        "early end": f"RankFailure: rank 1 on {HOST}: DistError: Rank 0 ended while the other ranks waited for it.",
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
