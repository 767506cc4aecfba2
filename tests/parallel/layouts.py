"""Trains each case on this job's ranks and on one process, and returns how far they differ."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from papers import PAPERS
from stoker import kernels, register
from stoker.config import merge, nest
from stoker.data import Sampler
from stoker.hardware import pick_device
from stoker.training.callback import Callback
from stoker.training.objective import Batch, CausalLMLoss
from stoker.training.sampled_softmax import with_sampled_softmax
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import random_weights, small_spec

CPU = torch.device("cpu")


class Samples:
    """Each is a function of its index."""

    rows = Sampler.rows

    def __init__(self, spec):
        self.spec = spec

    def windows(self, first, count):
        rows = (np.random.default_rng(index) for index in range(first, first + count))
        return np.array([row.integers(self.spec.vocab_size, size=self.spec.context + 1) for row in rows])

    def dropout_seeds(self, first, count):
        return np.arange(first, first + count, dtype=np.int32) * 1000


class UnequalLabels(CausalLMLoss):
    """A sequence has from none to all of its labels, by its first token."""

    def loss(self, model, hidden, batch):
        length = batch.targets.shape[1]
        labelled = torch.arange(length, device=batch.tokens.device) < (batch.tokens[:, :1] % (length + 8) - 7)
        return super().loss(model, hidden, Batch(batch.tokens, batch.targets.where(labelled, -1), *batch[2:]))


unequal_labels = UnequalLabels(separator=3, z_loss=1e-3)


class Sometimes(nn.Module):
    """A user's feed-forward. Many micro-batches, and some whole steps, leave `rare` unused, and all leave `never`."""

    def __init__(self, width):
        super().__init__()
        self.always, self.rare, self.never = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        chosen = x[:, :1, :1] > 1.2
        return self.always(x) + chosen * self.rare(x) if chosen.any() else self.always(x)


class Records(Callback, list):
    on_step_end = list.append


def assembled(optimizer, tensors):
    """Every rank's part of every tensor, with all its copies."""
    mine = [(name, part, tensors[name].to(CPU, copy=True)) for name, part in optimizer.shards.items()]
    every = [mine]
    if type(optimizer).__name__ == "ShardedOptimizer":
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, mine)
    return [entry for entries in every for entry in entries]


def train(settings, ranks):
    samples, objective = Samples(settings.model), unequal_labels
    if settings.train.sampled_softmax:
        objective = with_sampled_softmax(objective, samples, settings)
    trainer = Trainer(settings, samples, pick_device(settings.train.device), objective, ranks)
    optimizer, records, steps = trainer.optimizer, Records(), []
    optimizer.load((name, w) for name, w in random_weights(settings.model).items() if name in optimizer.shards)
    trainer.model.sync_params()
    update = optimizer.update

    def watched(*arguments):
        optimizer.wait_for_grads()
        steps.append((assembled(optimizer, optimizer.grads), *map(float, arguments[:3])))
        return update(*arguments)

    optimizer.update = watched
    trainer.train(10, [records])
    return steps, assembled(optimizer, optimizer.master), records


def joined(parts, like):
    wholes = {name: torch.zeros_like(whole) for name, whole in like.items()}
    for name, part, local in parts:
        for mine, whole in part.pairs(local, wholes[name]):
            whole.copy_(mine)
    return wholes


def error(parts, wholes):
    """The largest relative error of any tensor. A value that no rank holds is wrong, and so is a wrong copy."""
    wholes = {name: whole for name, _, whole in wholes}
    norms = {name: whole.norm().clamp(min=1e-30) for name, whole in wholes.items()}
    errors = [(ours - wholes[name]).norm() / norms[name] for name, ours in joined(parts, wholes).items()]
    for name, part, local in parts:
        errors += [(mine - true).norm() / norms[name] for mine, true in part.pairs(local, wholes[name])]
    return float(torch.stack(errors).max())


def compare(case, ranks):
    model = small_spec(case.pop("spec"), layers=4, context=16, hidden=64).model_dump()
    base = {"model": model, "train": {"steps": 10, "batch_size": 12, "micro_batch_size": 2}, "optimizer": {"lr": 3e-3}}
    settings = RunSettings.parse(merge(merge(base, {"parallel": {"devices": ranks.world_size}}), nest(case)))
    with kernels.use(settings.kernels):
        steps, weights, records = train(settings, ranks)
    if not ranks.is_main:
        return None
    plain = settings.model_dump() | {"parallel": {}}
    plain["train"] |= {"micro_batch_size": 12, "recompute": "none"}
    plain["train"]["cuda_graph"] = False
    true_steps, true_weights, true_records = train(RunSettings.parse(plain), None)
    pairs = list(zip(records, true_records, strict=True))
    by_paper = {}
    if settings.optimizer.kind in PAPERS and not (settings.adapter or settings.model.experts.bias_step):
        oracle = PAPERS[settings.optimizer.kind](settings.model, settings.optimizer)
        for grads, rate, _, labels in steps:
            oracle.step({name: grad / labels for name, grad in joined(grads, oracle.weights).items()}, rate)
        by_paper["paper"] = error(weights, [(name, None, weight.float()) for name, weight in oracle.weights.items()])
    return by_paper | {
        "gradients": error(steps[0][0], true_steps[0][0]),
        "weights": error(weights, true_weights),
        "losses": max(abs(ours.loss / true.loss - 1) for ours, true in pairs),
        "norms": max(abs(ours.grad_norm / true.grad_norm - 1) for ours, true in pairs),
    }


def compare_all(ranks, cases):
    torch.set_num_threads(1)
    register("feed_forward", "sometimes")(Sometimes)
    with ranks.connected(CPU, 300):
        return {name: compare(case, ranks) for name, case in cases.items()}
