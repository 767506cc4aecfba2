"""Counts the bytes that each rank holds for each parameter, in bf16 with AdamW."""

import gc
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parallel.layouts import CPU, Samples
from stoker.cost_model.memory import state
from stoker.model import parameter_count
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.sizing import workload
from stoker.training.trainer import Trainer


def paper(stage, ranks):
    """Rajbhandari et al. 2020, with 2-byte weights, 4-byte gradients and K = 12."""
    return [18, 6 + 12 / ranks, 2 + 16 / ranks, 18 / ranks][stage]


def expected_bytes(stage, ranks):
    """While micro-batches accumulate in stages 0 and 1, FSDP holds their sum beside the optimizer's gradient."""
    return paper(stage, ranks) + {0: 4, 1: 4 / ranks}.get(stage, 0)


def storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_cpu]


class Census(TorchDispatchMode):
    """Sees each storage that any operation makes, so it also finds those that only C++ holds."""

    def __init__(self):
        super().__init__()
        self.made, self.scattered = weakref.WeakSet(), weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local shard
        result = function(*arguments, **options or {})
        if "reduce_scatter" in function.name():
            self.scattered.update(storages(arguments))
        elif function is torch.ops.aten.split.Tensor:
            # Gloo reduces a copy, which first shows when it is cut into shards. Its own thread frees that, maybe late.
            self.scattered.update(storage for storage in storages(result) if storage not in self.made)
        self.made.update(storages(result))
        return result

    def live(self):
        """The bytes of the state, and those of the gradients that are being reduced."""
        gc.collect()
        every, buffers = (sum(storage.nbytes() for storage in each) for each in (self.made, self.scattered))
        return every - buffers, buffers


def measure(ranks, stage, model):
    """Before the last of three micro-batches in the second step, when no activation is alive."""
    table = {"model": model, "optimizer": {"kind": "adamw"}, "parallel": {"devices": ranks.world_size, "zero": stage}}
    train = {"steps": 2, "batch_size": 3 * ranks.world_size, "micro_batch_size": 1, "precision": "bf16"}
    settings, census, calls, found = RunSettings.parse(table | {"train": train}), Census(), [], []

    class Counting(CausalLMLoss):
        def inputs(self, batch):
            calls.append(None)
            if len(calls) == 6:
                found.extend(census.live())
            return super().inputs(batch)

    with census:
        Trainer(settings, Samples(settings.model), CPU, Counting(), ranks).train(2)
    found.append(sum(state(workload(settings))[0]))
    sizes = (size / parameter_count(settings.model) for size in found)
    return dict(zip(("state", "buffers", "planned"), sizes, strict=True))


def all_stages(ranks, model):
    gc.freeze()  # what exists now is no part of any count, and slows each collection
    with ranks.connected(CPU, 300):
        return [measure(ranks, stage, model) for stage in range(4)]
