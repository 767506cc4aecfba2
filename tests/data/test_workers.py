"""The same bytes come out, whoever does the work and however often it is interrupted."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import stoker
from forking import run_forked
from preparing import WORDS, gibberish, source
from stoker import StokerError
from stoker.corpus import Tasks, Workers
from stoker.data.warm_up import workers_ahead
from support import EXHAUSTIVE, command, only_in_test_all, run_cli, snapshot


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Every stage, on four sources. Returns the arguments, and the folder that one worker writes."""
    folder, draw = tmp_path_factory.mktemp("job"), random.Random(0)
    licence = gibberish(-1, 60)

    def texts(count):
        return [" ".join(draw.choices(WORDS[:900], k=150)) + f"\n{licence}" * (n % 5 == 0) for n in range(count)]

    shared = texts(20)
    sources = [
        f"{source(folder, name, texts(60) + [text + name for text in shared])}@{1 + at}"
        for at, name in enumerate("abcd")
    ]
    arguments = [
        "prepare",
        *sources,
        "--vocab-size",
        600,
        "--repeats",
        200,
        "--quality",
        source(folder, "good", texts(50)),
    ]
    arguments += ["--exclude", source(folder, "eval", shared[:2]), "--set", "data.quality_alpha=1"]
    assert run_cli(*arguments, "--workers", 1, "--out", folder / "one").returncode == 0
    return arguments, snapshot(folder / "one")


@only_in_test_all
def test_two_workers(job, tmp_path):
    assert run_cli(*job[0], "--workers", 2, "--out", tmp_path).returncode == 0
    assert snapshot(tmp_path) == job[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_killed_job_continues_and_its_workers_end_with_it(job, tmp_path):
    arguments, done = [*job[0], "--workers", 2, "--out", tmp_path / "data"], {}
    for stage in ("cleaning", "comparing", "encoding") if EXHAUSTIVE else ("cleaning", "encoding"):
        process = subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL)
        wait_until(lambda stage=stage: any(tmp_path.glob(f".*/*/{stage}-*.done")))
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        process.wait()
        wait_until(lambda workers=workers: not any(w.is_running() and w.status() != "zombie" for w in workers))
        now = {path: path.stat().st_mtime_ns for path in tmp_path.glob(".*/*/*.done")}
        assert workers and done.items() < now.items()  # nothing was done twice
        done = now
    last = run_cli(*arguments)
    assert "Continuing" in last.stderr
    assert snapshot(tmp_path / "data") == job[1]
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_cluster(job, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        done = run_cli(*job[0], "--cluster", cluster.scheduler_address, "--out", tmp_path / "data")
        assert done.returncode == 0, done.stderr
        with distributed.Client(cluster) as client:
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": ')
        with pytest.raises(StokerError, match="line 2"):
            stoker.prepare(tmp_path / "bad.jsonl", tmp_path / "bad", cluster=cluster.scheduler_address)
    assert snapshot(tmp_path / "data") == job[1]


def test_no_cluster_at_the_address(story, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("stoker.corpus.tasks._CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StokerError, match="No Dask scheduler"):
        stoker.prepare(story, tmp_path / "data", cluster=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert not list(tmp_path.iterdir())


def test_a_worker_that_dies_is_reported(tmp_path):
    with Tasks(tmp_path, Workers(2)) as tasks, pytest.raises(StokerError, match="worker died"):
        tasks.map("dying", os._exit, [(1,), (1,)])


def test_a_script_needs_no_main_guard(tmp_path):
    paths = [str(source(tmp_path, name, [gibberish(name)])) for name in "ab"]
    (tmp_path / "script.py").write_text(
        f"import stoker\nprint(stoker.prepare({paths}, 'data', workers=2).documents_kept)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "2\n"


def test_the_warm_ups_compile_what_the_stages_call(tmp_path):
    """A call with other types would be compiled again, by every worker."""
    script = (
        "import sys, numba, stoker\n"
        "from stoker.data.warm_up import WARM_UPS\n"
        "def compiled():\n"
        "    modules = [module for name, module in sys.modules.items() if name.startswith('stoker.')]\n"
        "    found = [each for one in modules for each in vars(one).values() if numba.extending.is_jitted(each)]\n"
        "    return {(each.__name__, types) for each in found for types in each.signatures}\n"
        "for warm_up in WARM_UPS:\n"
        "    warm_up()\n"
        "before = compiled()\n"
        "stoker.prepare(sys.argv[1], 'data', workers=1)\n"
        "print(len(before) > 10, compiled() - before)"
    )
    texts = source(tmp_path, "texts", [gibberish(number, 400) for number in range(200)])
    assert run_forked([sys.executable, "-c", script, texts], cwd=tmp_path).stdout == "True set()\n"


def test_workers_that_were_started_ahead_do_the_job_and_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.data.warm_up.LARGE_BYTES", 100)
    monkeypatch.setattr("stoker.data.warm_up.WARM_UPS", (os.getpid,))
    texts = source(tmp_path, "texts", [gibberish(0)])
    with workers_ahead([texts], tmp_path / "data", Workers(2)):
        started = {child.pid for child in psutil.Process().children()}
        with Tasks(tmp_path, Workers(2)) as tasks:
            used = set(tasks.map("naming", os.getpid, [(), ()]))
        assert used <= started
        assert not any(map(psutil.pid_exists, used))
