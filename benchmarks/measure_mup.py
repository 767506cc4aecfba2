"""AdamW's best rate across 16 times the width, with muP and without.

    python benchmarks/measure_mup.py DATA [KEY=VALUE...]

Each rate is a power of two, and is scored by the mean validation loss of some seeds (one without muP). The search
widens until the best has two worse ones on each side. The result is the bottom of a parabola through the best three.
"""

import argparse
import gc
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from stoker.config import parse_assignment
from stoker.data import Sampler
from stoker.training.callback import NotFiniteError
from trials import Trials

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("assignments", nargs="*", metavar="KEY=VALUE")
parser.add_argument("--widths", type=int, nargs="+", default=[128, 512, 2048])
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--seeds", type=int, default=2)
parser.add_argument("--processes", type=int, default=5)
asked = parser.parse_args()

MODEL = {"model.layers": 2, "model.head_size": 64, "model.context": 128}
TRAINING = {"train.batch_size": 32, "optimizer.kind": "adamw", "schedule.warmup": 0.1, "schedule.cooldown": 0.7}
FIRST_POWER, POWERS, SCORED_BATCHES = -7, range(-16, 1), 16


def validation_loss(trials, changes):
    gc.collect()
    trainer = trials.trainer(changes)
    try:
        trainer.train(asked.steps, [])
    except NotFiniteError:
        return math.inf
    trainer.sampler, size = Sampler(trials.data.val, trainer.settings.context, 0), trainer.settings.train.batch_size
    return np.mean([trainer.probe(batch * size, size)[0] for batch in range(SCORED_BATCHES)])


def bottom(losses):
    best = min(losses, key=losses.get)
    below, at, above = (losses.get(best + step, math.inf) for step in (-1, 0, 1))
    return 2 ** (best + (below - above) / (2 * (below - 2 * at + above)) if math.isfinite(below + above) else best)


def search(width, mup):
    name, base = f"{'muP' if mup else 'plain'}, width {width}", asked.widths[0]
    shape = {"model.width": width, "model.hidden": 3 * width, "model.base_width": base * mup}
    trials = Trials(asked.data, MODEL | TRAINING | shape | dict(map(parse_assignment, asked.assignments)))
    seeds = range(asked.seeds if mup else 1)
    best, tried = FIRST_POWER - (0 if mup else round(math.log2(width / base))), {}
    while untried := [best + step for step in (0, -1, 1, -2, 2) if best + step in set(POWERS) - set(tried)]:
        changes = ({"optimizer.lr": 2.0 ** untried[0], "train.seed": seed} for seed in seeds)
        tried[untried[0]] = losses = [validation_loss(trials, each) for each in changes]
        print(f"{name}, rate 2^{untried[0]}:", *(f"{loss:.4f}" for loss in losses), flush=True)
        best = min(tried, key=lambda power: np.mean(tried[power]))
    each = (f"{bottom({power: tried[power][seed] for power in tried}):.2g}" for seed in seeds)
    mean = bottom({power: np.mean(losses) for power, losses in tried.items()})
    print(f"{name}: best rate {mean:.3g} (by seed: {', '.join(each)}), loss {np.mean(tried[best]):.4f}", flush=True)


if __name__ == "__main__":
    cases = [(width, True) for width in asked.widths] + [(width, False) for width in asked.widths[1:]]
    with ProcessPoolExecutor(asked.processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(search, *zip(*cases, strict=True)))
