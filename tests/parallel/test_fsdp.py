"""What FSDP is made to do at each ZeRO stage, seen from rank 0 of a fake process group."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from parallel.layouts import CPU, Samples
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext, fake_process_group
from stoker.parallel.dims import ParallelDims
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import small_spec

LAYERS, MICRO_BATCHES = 2, 3
UNITS = LAYERS + 2  # the embedding, and the root with the head


class Collectives(TorchDispatchMode):
    """Counts those that carry weights or gradients, and not just a few totals."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        for kind in ("allgather", "reduce_scatter", "allreduce"):
            if function.namespace == "c10d" and kind in function.name():
                tensor = arguments[0][0] if kind == "allreduce" else arguments[0]
                if tensor.numel() > 2:
                    self.counts[kind, tensor.dtype] += 1
        return function(*arguments, **options or {})


def trainer_of(ranks, precision, **parallel):
    table = {
        "model": small_spec("llama", layers=LAYERS, context=4, tied_head=False).model_dump(),
        "train": {"batch_size": MICRO_BATCHES * ranks, "micro_batch_size": 1, "precision": precision, "device": "cpu"},
        "optimizer": {"kind": "adamw"},
        "parallel": {"devices": ranks} | parallel,
    }
    settings = RunSettings.parse(table)
    return Trainer(settings, Samples(settings.model), CPU, CausalLMLoss(), DistContext(0, ranks))


@pytest.mark.parametrize(
    ("parallel", "gathers", "scatters", "all_reduces"),
    [
        ({"zero": 0}, 0, 0, UNITS),
        ({"zero": 1}, UNITS, UNITS, 0),
        ({"zero": 2, "replicas": 2}, UNITS, MICRO_BATCHES * UNITS, UNITS),
        ({"zero": 3}, 1 + 2 * MICRO_BATCHES * (UNITS - 1), MICRO_BATCHES * UNITS, 0),
    ],
    ids=str,
)
def test_a_block_is_one_collective_and_gradients_travel_in_fp32(parallel, gathers, scatters, all_reduces):
    with fake_process_group(4):
        trainer = trainer_of(4, "bf16", **parallel)
        trainer.next_step(0.1, 4 * MICRO_BATCHES)
        with Collectives() as seen:
            trainer.next_step(0.1, 4 * MICRO_BATCHES)
    assert seen.counts == Counter(
        {
            ("allgather", torch.bfloat16): gathers,
            ("reduce_scatter", torch.float32): scatters,
            ("allreduce", torch.float32): all_reduces,
        }
    )


def test_a_rank_has_a_few_process_groups_however_many_ranks_there_are():
    counts = []
    for devices in (16, 512):
        with fake_process_group(devices):
            dims = ParallelDims(ParallelSettings(devices=devices, tensor=2, pipeline=2, replicas=2), CPU)
            assert dims.dp_shard_tp.size() == devices // 4
            counts.append(len(dist.distributed_c10d._world.pg_map))
    assert counts[0] == counts[1] <= 6


def test_the_whole_model_follows_each_update_and_can_keep_its_addresses():
    with DistContext().connected(CPU, 60):
        trainer = trainer_of(1, "bf16", zero=1)
        shared, fixed = trainer.model.whole(), trainer.model.whole(fixed_addresses=True)
        addresses = [weight.data_ptr() for weight in fixed.parameters()]
        first = fixed.embedding.weight.detach().clone()
        for _ in range(2):
            trainer.next_step(1.0, MICRO_BATCHES)
            assert trainer.model.whole() is shared and trainer.model.whole(fixed_addresses=True) is fixed
            for name, weight in (*shared.named_parameters(), *fixed.named_parameters()):
                assert torch.equal(weight, trainer.optimizer.master[name].bfloat16()), name
    assert not torch.equal(fixed.embedding.weight, first)
    assert addresses == [weight.data_ptr() for weight in fixed.parameters()]
