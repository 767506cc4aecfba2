import errno
import gc
import itertools
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

from stoker import StokerError
from stoker.checkpoint import manager, storage
from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.storage import TensorChunk
from stoker.hardware.host_memory import cgroup_headroom
from stoker.pinning import pinned
from support import snapshot


def values(checkpoint):
    return open_checkpoint(checkpoint)[0]["w"].unique().tolist()


def before_writing(monkeypatch, action):
    write = storage.write_file
    monkeypatch.setattr(storage, "write_file", lambda path, *rest: (action(path), write(path, *rest))[1])


def test_training_goes_on_while_a_copy_is_written(job, monkeypatch):
    go, calls = threading.Event(), []
    before_writing(monkeypatch, lambda path: go.wait(20))
    chunks, state = job.rows(0, 1), {"step": 1, "retries": {2: 1, 10: 1}}
    with job.manager() as checkpoints:
        checkpoints.save(1, chunks, [], state, lambda seconds: calls.append((seconds > 0, job.steps())))
        chunks[0].tensor.zero_()
        state["retries"].clear()
        checkpoints.check()
        assert job.steps() == []
        go.set()
    assert calls == [(True, [1])] and values(job.run.latest()) == [1]
    assert job.run.checkpoints()[job.run.latest()]["retries"] == {"2": 1, "10": 1}


def test_without_the_memory_training_waits_and_is_told_once(job, monkeypatch, capsys):
    monkeypatch.setattr(manager, "available_memory", lambda: 100)
    with job.manager() as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, job.rows(0, step), [], {"step": step})
            assert values(job.run.checkpoint(step)) == [step]
    assert capsys.readouterr().err.count("Training will wait") == 1


@pytest.mark.parametrize("ranks", [1, 3])
def test_steps_are_saved_again_while_rank_0_prunes(ranks, job):
    def work(checkpoints, rank):
        for value, step in enumerate([1, 2, 2, 3, 2, 3, 3]):
            checkpoints.save(step, job.rows(rank, value), [], {"step": step}, lambda _: job.run.prune())
        checkpoints.wait()
        assert values(job.run.checkpoint(3)) == [6]

    job.save(2, ranks=2)
    assert job.launch(ranks, work) == [None] * ranks
    assert job.names() == ["step-0000002", "step-0000003"] and values(job.run.checkpoint(2)) == [4]


def test_prune_spares_a_save_that_another_rank_has_begun(job):
    job.save(5)
    with job.manager(1, 2, "x") as early, job.manager(0, 2, "x") as late:
        early.save(3, job.rows(1, 3), [], {"step": 3})
        while not list(job.run.path.glob("checkpoints/.*/rank-1.json")):
            time.sleep(0.001)
        RunFolder(job.run.path).prune()
        late.save(3, job.rows(0, 3), [], {"step": 3})
    assert values(job.run.checkpoint(3)) == [3]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("ranks", "culprit", "late"), [(1, 0, None), (3, 0, None), (3, 2, 0), (3, 1, 2)])
def test_a_full_disk_on_one_rank_ends_the_save_on_all(ranks, culprit, late, streamed, job, monkeypatch):
    def fail(path):
        if path.stem in ("optimizer", f"optimizer-{culprit:05d}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def work(checkpoints, rank):
        time.sleep(0.1 * (rank == late))
        checkpoints.save(1, job.rows(rank, 9), [], {"step": 1})

    job.save(1)
    before = snapshot(job.run.path)
    before_writing(monkeypatch, fail)
    monkeypatch.setattr(manager, "available_memory", lambda: 0 if streamed else 2**30)
    for error in job.launch(ranks, work):
        assert isinstance(error, StokerError) and "the disk is full" in str(error)
        assert ranks == 1 or f"on rank {culprit}" in str(error)
    assert snapshot(job.run.path) == before and job.names() == ["step-0000001"]


def test_a_write_that_the_system_refuses_and_the_next_one(job):
    resource = pytest.importorskip("resource")
    job.save(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with job.manager() as checkpoints:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            checkpoints.save(2, job.rows(0, 2, columns=2**19), [], {"step": 2})
            with pytest.raises(StokerError, match=r"Cannot save step 2 .* too large"):
                for _ in range(2000):
                    checkpoints.check()
                    time.sleep(0.01)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert job.names() == ["step-0000001"]
        checkpoints.save(3, job.rows(0, 3), [], {"step": 3})
    assert job.steps() == [1, 3]


def test_a_rank_that_fails_elsewhere_releases_the_others(job):
    def work(checkpoints, rank):
        if rank == 1:
            raise MemoryError("no room")
        checkpoints.save(1, job.rows(rank, 1), [], {})

    first, second, third = job.launch(3, work)
    assert isinstance(second, MemoryError)
    assert all("rank 1 stopped" in str(error) and "no room" in str(error) for error in (first, third))


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_dead_rank_is_not_awaited_for_ever(survivor, job, monkeypatch):
    monkeypatch.setattr(manager, "TIMEOUT", 0.05)
    with pytest.raises(StokerError, match="has died or hangs"), job.manager(survivor, 2) as checkpoints:
        checkpoints.save(1, job.rows(survivor, 1), [], {})
    job.save(2, ranks=2)
    assert job.names() == ["step-0000002"]


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(job, tmp_path, monkeypatch):
    """A copy of the run before each change stands for what a kill would leave."""
    job.save(1)
    copies, copying = [], threading.Lock()

    def spied(change):
        def spy(*arguments, **options):
            if copying.acquire(blocking=False):  # copying makes changes too
                copies.append(RunFolder(Path(shutil.copytree(job.run.path, tmp_path / str(len(copies))))))
                copying.release()
            return change(*arguments, **options)

        return spy

    with monkeypatch.context() as patch, job.manager() as checkpoints:
        for owner, names in ((Path, "rename replace mkdir unlink"), (os, "fsync unlink rmdir")):
            for name in names.split():
                patch.setattr(owner, name, spied(getattr(owner, name)))
        checkpoints.save(1, job.rows(0, 2), [], {"step": 1})
    found = []
    for run in copies:
        with run.claim():
            found += values(run.latest_intact())
            run.prune()
        assert list((run.path / "checkpoints").iterdir()) == [run.checkpoint(1)]
    assert len(found) > 10 and [value for value, _ in itertools.groupby(found)] == [1, 2]


def test_free_space(tmp_path):
    manager.require_space(tmp_path / "not" / "yet", 1)
    with pytest.raises(StokerError, match=r"need 1,000,000,000\.0 GB, .* has [\d,.]+ [GM]B free"):
        manager.require_space(tmp_path, 10**18)


def test_the_limits_of_cgroups(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/old\n0::/job/step\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "500\n",
        "sys/fs/cgroup/memory/old/memory.usage_in_bytes": "450\n",
        "sys/fs/cgroup/memory/old/memory.stat": "total_inactive_file 20\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "900\n",
        "sys/fs/cgroup/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_headroom(tmp_path)) == [70, 400]


def test_pages_are_unlocked_when_their_last_view_goes(monkeypatch):
    locked = {}

    class Runtime:
        def cudaHostRegister(self, address, size, flags):
            locked[address] = size
            return 0

        def cudaHostUnregister(self, address):
            del locked[address]

    stand_ins = {"is_available": lambda: True, "current_device": lambda: -1, "cudart": Runtime}
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    tensor = pinned(5000, torch.bfloat16)
    view, address = tensor[10:].fill_(1), tensor.data_ptr()
    assert tensor.shape == (5000,) and address % 4096 == 0
    del tensor
    assert locked[address] >= 10_000 and view.float().sum() == 4990
    del view
    assert not locked


@pytest.mark.gpu
def test_pinned_memory_is_locked_and_can_be_locked_again(capsys):
    source = torch.randn(3_000_001, device="cuda")
    for _ in range(3):
        host = pinned(len(source), torch.float32)
        assert host.is_pinned() and host[5:].is_pinned()
        host.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        assert torch.equal(host.cuda(), source)
        del host
        gc.collect()
    assert "Cannot lock" not in capsys.readouterr().err


@pytest.mark.gpu
def test_a_save_sees_the_work_queued_before_it_and_none_after(job):
    weight = torch.zeros(4096, 4096, device="cuda")
    with job.manager() as checkpoints, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in (1, 2):
            for _ in range(100):
                weight += 1
            checkpoints.save(step, [TensorChunk("w", (0, 0), weight)], [], {"step": step})
    assert [values(job.run.checkpoint(step)) for step in (1, 2)] == [[100], [200]]
