"""Trains each case of a JSON list on this job's ranks and on one process, and writes how far they differ."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent.parent))

from stoker import kernels
from stoker.config import merge, nest
from stoker.parallel.launch import run_rank
from stoker.training.objective import Batch, NextToken
from stoker.training.settings import RunSettings
from stoker.training.trainer import Hook, Trainer
from support import random_weights, small_spec

CPU = torch.device("cpu")


class Samples:
    """Each is a function of its index."""

    def __init__(self, spec):
        self.spec = spec

    def windows(self, first, count):
        rows = (np.random.default_rng(index) for index in range(first, first + count))
        return np.array([row.integers(self.spec.vocab_size, size=self.spec.context + 1) for row in rows])

    def dropout_keys(self, first, count):
        return np.arange(first, first + count, dtype=np.int32) * 1000


def unequal_labels(model, batch):
    """A sequence has from none to all of its labels, by its first token. Token 3 opens a document."""
    length = batch.targets.shape[1]
    labelled = torch.arange(length) < (batch.tokens[:, :1] % (length + 8) - 7)
    return NextToken(separator=3, z_loss=1e-3)(model, Batch(batch.tokens, batch.targets.where(labelled, -1), batch[2]))


class Records(Hook, list):
    observe = list.append


def assembled(optimizer, tensors):
    """Every rank's part of every tensor, replicas and twins included."""
    mine = [(name, part, tensors[name].clone()) for name, part in optimizer.parts.items()]
    every = [mine]
    if type(optimizer).__name__ == "ShardedOptimizer":
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, mine)
    return [entry for entries in every for entry in entries]


def train(settings, ranks):
    trainer = Trainer(settings, Samples(settings.model), CPU, unequal_labels, ranks)
    optimizer, records, grads = trainer.optimizer, Records(), []
    optimizer.load((name, w) for name, w in random_weights(settings.model).items() if name in optimizer.parts)
    if settings.parallel.distributed:
        trainer.model.zero.publish()
    update = optimizer.update

    def watched(*arguments):
        optimizer.settle()
        grads[:] = grads or assembled(optimizer, optimizer.grads)
        return update(*arguments)

    optimizer.update = watched
    trainer.run(10, [records])
    return grads, assembled(optimizer, optimizer.master), records


def error(parts, wholes):
    """The largest relative error of any tensor, in which a value that no rank holds counts in full."""
    worst = 0.0
    for name, _, whole in wholes:
        seen, squares = torch.zeros_like(whole), 0.0
        for part, local in ((part, local) for other, part, local in parts if other == name):
            for (mine, theirs), (_, mark) in zip(part.pairs(local, whole), part.pairs(local, seen), strict=True):
                squares += (mine - theirs).square().sum() * (1 if not mark.any() else 0)
                worst = max(worst, float((mine - theirs).norm() / whole.norm()))
                mark.fill_(1)
        worst = max(worst, float((squares + whole[seen == 0].square().sum()).sqrt() / whole.norm()))
    return worst


def compare(case, ranks):
    model = small_spec(case.pop("spec"), layers=4, context=16, hidden=48).model_dump()
    base = {"model": model, "train": {"steps": 10, "batch_size": 12, "micro_batch_size": 2}, "optimizer": {"lr": 3e-3}}
    settings = RunSettings.parse(merge(merge(base, {"parallel": {"devices": ranks.size}}), nest(case)))
    with kernels.use(settings.kernels):
        grads, weights, records = train(settings, ranks)
    if not ranks.first:
        return None
    plain = settings.model_dump() | {"parallel": {}}
    plain["train"] |= {"micro_batch_size": 12, "recompute": "none"}
    true_grads, true_weights, true_records = train(RunSettings.parse(plain), None)
    pairs = list(zip(records, true_records, strict=True))
    return {
        "gradients": error(grads, true_grads),
        "weights": error(weights, true_weights),
        "losses": max(abs(ours.loss / true.loss - 1) for ours, true in pairs),
        "norms": max(abs(ours.grad_norm / true.grad_norm - 1) for ours, true in pairs),
    }


def main(ranks):
    torch.set_num_threads(1)
    with ranks.connected(CPU, 300):
        results = {name: compare(case, ranks) for name, case in json.loads(sys.argv[1]).items()}
    if ranks.first:
        Path(sys.argv[2]).write_text(json.dumps(results))


if __name__ == "__main__":
    run_rank(main, patience=300)
