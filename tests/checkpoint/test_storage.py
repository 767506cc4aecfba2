import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker import StokerError
from stoker.checkpoint import atomic, manager, storage
from stoker.checkpoint.bundle import load_bundle, open_checkpoint, write_tensors
from stoker.checkpoint.storage import TensorChunk
from support import random_weights, snapshot

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def cut(rng, name, tensor, at=None):
    """Views that tile the tensor. Some are empty."""
    at = at or (0,) * tensor.ndim
    if not tensor.ndim or rng.random() < 0.55:
        return [TensorChunk(name, at, tensor)]
    axis = rng.randrange(tensor.ndim)
    first, second = tensor.tensor_split([rng.randint(0, tensor.shape[axis])], axis)
    further = (*at[:axis], at[axis] + first.shape[axis], *at[axis + 1 :])
    return cut(rng, name, first, at) + cut(rng, name, second, further)


def distribute(rng, tensors, ranks):
    by_rank = [[] for _ in range(ranks)]
    for name, tensor in tensors.items():
        for _ in range(rng.choice([1, 1, 2])):  # replicas, cut another way
            for chunk in cut(rng, name, tensor):
                rng.choice(by_rank).append(chunk)
    return by_rank


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(24))
def test_any_layout_reads_back_in_any_other(seed, device, job, monkeypatch):
    rng, ranks = random.Random(seed), 1 + seed % 4
    monkeypatch.setattr(storage, "BLOCK", rng.choice([24, 100, 2**20]))
    if seed % 3 == 0:
        monkeypatch.setattr(manager, "available_memory", lambda: 0)
    shapes = [[rng.randint(1, 7) for _ in range(rng.randint(0, 3))] for _ in range(12)]
    tensors = {f"t.{n}": torch.randint(0, 99, shape).to(device, rng.choice(DTYPES)) for n, shape in enumerate(shapes)}
    by_rank = distribute(rng, tensors, ranks) if ranks > 1 else [[TensorChunk.whole(*pair) for pair in tensors.items()]]
    assert not any(job.launch(ranks, lambda checkpoints, rank: checkpoints.save(1, by_rank[rank], by_rank[~rank], {})))

    for stored in open_checkpoint(job.run.checkpoint(1)):
        assert stored.keys() == tensors.keys()
        for name, tensor in tensors.items():
            torch.testing.assert_close(stored[name], tensor.cpu(), rtol=0, atol=0)
            target = torch.full_like(tensor, -1, dtype=torch.float64)
            for chunk in cut(rng, name, target):
                stored.load_into(chunk)
            assert torch.equal(target, tensor.double())
    for rank, file in enumerate(sorted(job.run.checkpoint(1).glob("model*"))):
        expected = tensors if ranks == 1 else {key(chunk): chunk.tensor for chunk in by_rank[rank]}
        torch.testing.assert_close(load_file(file), expected, rtol=0, atol=0, check_device=False)


def key(chunk):
    sides = (f"{start}:{start + size}" for start, size in zip(chunk.offsets, chunk.tensor.shape, strict=True))
    return f"{chunk.name}[{','.join(sides)}]"


def test_parameters_and_an_empty_shard_past_the_end(job):
    weight = torch.nn.Parameter(torch.randn(3, 2))
    by_rank = [[TensorChunk("w", (0, 0), weight)], [TensorChunk("w", (5, 0), weight[:0])]]
    assert not any(job.launch(2, lambda checkpoints, rank: checkpoints.save(1, by_rank[rank], [], {})))
    weights, state = open_checkpoint(job.run.checkpoint(1))
    weights.load_into(TensorChunk("w", (0, 0), target := torch.nn.Parameter(torch.zeros(3, 2))))
    assert torch.equal(target, weight) and weights.shape("w") == (3, 2) and not state


@pytest.mark.parametrize(("name", "at", "shape"), [("w", (1, 0), (2, 4)), ("w", (0,), (2,)), ("v", (0, 0), (1, 1))])
def test_a_chunk_that_is_not_stored_is_refused(name, at, shape, job):
    weights, _ = open_checkpoint(job.save(1, ranks=2))
    with pytest.raises(StokerError, match=f"does not hold all of {name}"):
        weights.load_into(TensorChunk(name, at, torch.empty(shape)))


def test_a_gap_is_not_hidden_by_a_replica(job):
    assert not any(job.launch(3, lambda checkpoints, rank: checkpoints.save(1, job.rows(rank // 2 * 2, 1), [], {})))
    with pytest.raises(StokerError, match="does not hold all"):
        open_checkpoint(job.run.checkpoint(1))[0]["w"]


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_only_the_files_that_overlap_are_read_and_their_damage_is_caught(damage, job):
    other = job.save(7, ranks=2) / "model-00001.safetensors"
    data = other.read_bytes()
    if damage == "missing":
        other.unlink()
    else:
        other.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    weights, _ = open_checkpoint(other.parent)
    weights.load_into(mine := job.rows(0, 0)[0])
    assert (mine.tensor == 7).all()
    for read in (lambda: weights["w"], lambda: weights.load_into(job.rows(1, 0)[0])):
        with pytest.raises(StokerError, match=r"00001\.safetensors is missing or damaged"):
            read()


def test_a_damaged_index_is_caught(job):
    index = job.save(1, ranks=2) / storage.INDEX
    index.write_text(index.read_text().replace("[0:1,", "[1:2,"))
    with pytest.raises(StokerError, match=r"index\.json is missing or damaged"):
        open_checkpoint(index.parent)[0]["w"]


@pytest.mark.parametrize("indexed", [True, False])
def test_files_are_opened_one_at_a_time(indexed, job, monkeypatch):
    """Without an index, as in released checkpoints, each file's header has to be read."""
    checkpoint = job.save(3, ranks=5)
    if not indexed:
        manifest = atomic.read_record(checkpoint / atomic.MANIFEST, "stoker-model")
        for name in (storage.INDEX, atomic.MANIFEST):
            (checkpoint / name).unlink()
        atomic.seal(checkpoint, "stoker-model", {"headers": manifest["headers"]})
    opened, open_file = [], Path.open

    def spy(path, *arguments, **options):
        file = open_file(path, *arguments, **options)
        if path.suffix == ".safetensors":
            assert all(each.closed for each in opened)
            opened.append(file)
        return file

    monkeypatch.setattr(Path, "open", spy)
    open_checkpoint(checkpoint)[0].load_into(TensorChunk("w", (1, 0), rows := torch.zeros(2, 4)))
    assert (rows == 3).all()
    ranks = {int(Path(file.name).stem.removeprefix("model-")) for file in opened}
    assert ranks == ({1, 2} if indexed else set(range(5)))


def test_a_verified_reader_outlives_its_checkpoint(job):
    weights = load_bundle(job.save(1, ranks=2)).weights
    job.save(2)
    job.run.prune(keep=1)
    assert job.steps() == [2] and (weights["w"] == 1).all()


def test_a_file_that_is_replaced_between_reads_is_verified_again(job):
    weights, state = open_checkpoint(checkpoint := job.save(1))
    assert (weights["w"] == 1).all() and (state["w"] == -1).all()
    (checkpoint / "optimizer.safetensors").replace(checkpoint / "model.safetensors")
    with pytest.raises(StokerError, match="missing or damaged"):
        weights["w"]


def test_whole_tensors_are_read_without_importing_the_planner(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.checkpoint.metadata", None)
    weights, _ = open_checkpoint(job.save(2, ranks=3))
    assert weights["w"].tolist() == [[2] * 4] * 3
    with pytest.raises(ImportError):
        weights.load_into(job.rows(0, 0)[0])


def test_files_of_the_safetensors_library_open(tmp_path):
    tensors = {"a": torch.randn(3, 5), "b": torch.tensor(2), "empty": torch.zeros(0, 3)}
    for name in ("model", "optimizer"):
        write_tensors(tmp_path / f"{name}.safetensors", tensors)
    atomic.seal(tmp_path, "stoker-model", {})
    for stored in open_checkpoint(tmp_path):
        torch.testing.assert_close(dict(stored), tensors, rtol=0, atol=0)


def test_other_commands_read_a_sharded_checkpoint(job, tmp_path):
    weights = random_weights(job.spec)
    for ranks in (1, 3):
        by_rank = distribute(random.Random(ranks), weights, ranks)
        assert not any(
            job.launch(
                ranks, lambda checkpoints, rank, by_rank=by_rank: checkpoints.save(len(by_rank), by_rank[rank], [], {})
            )
        )
        stoker.export(job.run.checkpoint(ranks), tmp_path / f"export-{ranks}")
    assert snapshot(tmp_path / "export-1") == snapshot(tmp_path / "export-3")
    assert load_bundle(job.run.checkpoint(3)).spec == job.spec
    one, three = (stoker.load(path, device="cpu") for path in (job.run.checkpoint(1), job.run.path))
    assert one.generate("a", max_tokens=8, seed=0) == three.generate("a", max_tokens=8, seed=0)
