from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stoker.checkpoint.manager import CheckpointManager
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.storage import TensorChunk
from stoker.tokenizer import train_char
from support import small_spec


class Job:
    """A run folder, and ranks that save into it as threads."""

    def __init__(self, path):
        self.run, self.spec, self.tokenizer = RunFolder(path), small_spec("llama"), train_char(["abé"], False)
        with self.run.claim():
            self._launches = 0

    def manager(self, rank=0, ranks=1, attempt=""):
        return CheckpointManager(self.run, self.spec, self.tokenizer, rank, ranks, attempt)

    def launch(self, ranks, work):
        """Calls `work(checkpoints, rank)` on each rank. Returns what each raised."""
        self._launches += 1

        def one(rank):
            with self.manager(rank, ranks, str(self._launches)) as checkpoints:
                work(checkpoints, rank)

        with ThreadPoolExecutor(ranks) as pool:
            return [future.exception() for future in [pool.submit(one, rank) for rank in range(ranks)]]

    def rows(self, rank, value, columns=4):
        return [TensorChunk("w", (rank, 0), torch.full((1, columns), float(value)))]

    def save(self, step, ranks=1, loss=None, **state):
        """A checkpoint whose one weight is full of its step."""
        state |= {"step": step, "val": loss and {"loss": loss}}

        def work(checkpoints, rank):
            checkpoints.save(step, self.rows(rank, step), self.rows(rank, -step), state)

        assert self.launch(ranks, work) == [None] * ranks
        return self.run.checkpoint(step)

    def names(self):
        return sorted(path.name for path in (self.run.path / "checkpoints").iterdir())

    def steps(self):
        return [state["step"] for state in self.run.checkpoints().values()]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.checkpoint.manager.TIMEOUT", 20)  # so that a broken protocol fails instead of hanging
    return Job(tmp_path / "run")
