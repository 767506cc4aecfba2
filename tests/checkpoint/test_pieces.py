import random

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker import StokerError
from stoker.checkpoint import folder, saving, tensor_file
from stoker.checkpoint.bundle import load_bundle, open_checkpoint, write_tensors
from stoker.checkpoint.pieces import Piece
from support import random_weights, snapshot

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def cut(rng, name, tensor, at=None):
    """Views that tile the tensor. Some are empty."""
    at = at or (0,) * tensor.ndim
    if not tensor.ndim or rng.random() < 0.55:
        return [Piece(name, at, tensor)]
    axis = rng.randrange(tensor.ndim)
    first, second = tensor.tensor_split([rng.randint(0, tensor.shape[axis])], axis)
    further = (*at[:axis], at[axis] + first.shape[axis], *at[axis + 1 :])
    return cut(rng, name, first, at) + cut(rng, name, second, further)


def deal(rng, tensors, ranks):
    hands = [[] for _ in range(ranks)]
    for name, tensor in tensors.items():
        for _ in range(rng.choice([1, 1, 2])):  # replicas, cut another way
            for piece in cut(rng, name, tensor):
                rng.choice(hands).append(piece)
    return hands


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(24))
def test_any_layout_reads_back_in_any_other(seed, device, job, monkeypatch):
    rng, ranks = random.Random(seed), 1 + seed % 4
    monkeypatch.setattr(tensor_file, "CHUNK", rng.choice([24, 100, 2**20]))
    if seed % 3 == 0:
        monkeypatch.setattr(saving, "available_memory", lambda: 0)
    shapes = [[rng.randint(1, 7) for _ in range(rng.randint(0, 3))] for _ in range(12)]
    tensors = {f"t.{n}": torch.randint(0, 99, shape).to(device, rng.choice(DTYPES)) for n, shape in enumerate(shapes)}
    hands = deal(rng, tensors, ranks)
    assert not any(job.launch(ranks, lambda saver, rank: saver.save(1, hands[rank], hands[~rank], {})))

    for stored in open_checkpoint(job.run.checkpoint(1)):
        assert stored.keys() == tensors.keys()
        for name, tensor in tensors.items():
            torch.testing.assert_close(stored[name], tensor.cpu(), rtol=0, atol=0)
            target = torch.full_like(tensor, -1, dtype=torch.float64)
            for piece in cut(rng, name, target):
                stored.fill(piece)
            assert torch.equal(target, tensor.double())
    for rank, file in enumerate(sorted(job.run.checkpoint(1).glob("model*"))):
        expected = tensors if ranks == 1 else {key(piece): piece.tensor for piece in hands[rank]}
        torch.testing.assert_close(load_file(file), expected, rtol=0, atol=0, check_device=False)


def key(piece):
    sides = (f"{start}:{start + size}" for start, size in zip(piece.at, piece.tensor.shape, strict=True))
    return f"{piece.name}[{','.join(sides)}]"


def test_parameters_and_an_empty_shard_past_the_end(job):
    weight = torch.nn.Parameter(torch.randn(3, 2))
    hands = [[Piece("w", (0, 0), weight)], [Piece("w", (5, 0), weight[:0])]]
    assert not any(job.launch(2, lambda saver, rank: saver.save(1, hands[rank], [], {})))
    weights, moments = open_checkpoint(job.run.checkpoint(1))
    weights.fill(Piece("w", (0, 0), target := torch.nn.Parameter(torch.zeros(3, 2))))
    assert torch.equal(target, weight) and weights.shape("w") == (3, 2) and not moments


@pytest.mark.parametrize(("name", "at", "shape"), [("w", (1, 0), (2, 4)), ("w", (0,), (2,)), ("v", (0, 0), (1, 1))])
def test_a_box_that_is_not_stored_is_refused(name, at, shape, job):
    weights, _ = open_checkpoint(job.save(1, ranks=2))
    with pytest.raises(StokerError, match=f"does not hold all of {name}"):
        weights.fill(Piece(name, at, torch.empty(shape)))


def test_a_gap_is_not_hidden_by_a_replica(job):
    assert not any(job.launch(3, lambda saver, rank: saver.save(1, job.rows(rank // 2 * 2, 1), [], {})))
    with pytest.raises(StokerError, match="does not hold all"):
        open_checkpoint(job.run.checkpoint(1))[0]["w"]


def test_only_the_files_that_overlap_are_read(job):
    other = job.save(7, ranks=2) / "model-00001.safetensors"
    other.write_bytes(other.read_bytes()[:-1])
    weights, _ = open_checkpoint(other.parent)
    weights.fill(mine := job.rows(0, 0)[0])
    assert (mine.tensor == 7).all()
    with pytest.raises(StokerError, match=r"00001\.safetensors is missing or damaged"):
        weights["w"]


def test_a_reader_outlives_its_checkpoint(job):
    weights, moments = open_checkpoint(job.save(1, ranks=2))
    job.save(2)
    job.run.prune(keep=1)
    assert job.steps() == [2] and (weights["w"] == 1).all() and (moments["w"] == -1).all()


def test_files_of_the_safetensors_library_open(tmp_path):
    tensors = {"a": torch.randn(3, 5), "b": torch.tensor(2), "empty": torch.zeros(0, 3)}
    for name in ("model", "optimizer"):
        write_tensors(tmp_path / f"{name}.safetensors", tensors)
    folder.seal(tmp_path, "stoker-model", {})
    for stored in open_checkpoint(tmp_path):
        torch.testing.assert_close(dict(stored), tensors, rtol=0, atol=0)


def test_other_commands_read_a_sharded_checkpoint(job, tmp_path):
    weights = random_weights(job.spec)
    for ranks in (1, 3):
        hands = deal(random.Random(ranks), weights, ranks)
        assert not any(job.launch(ranks, lambda saver, rank, hands=hands: saver.save(len(hands), hands[rank], [], {})))
        stoker.export(job.run.checkpoint(ranks), tmp_path / f"export-{ranks}")
    assert snapshot(tmp_path / "export-1") == snapshot(tmp_path / "export-3")
    assert load_bundle(job.run.checkpoint(3)).spec == job.spec
    one, three = (stoker.load(path, device="cpu") for path in (job.run.checkpoint(1), job.run.path))
    assert one.generate("a", max_tokens=8, seed=0) == three.generate("a", max_tokens=8, seed=0)
