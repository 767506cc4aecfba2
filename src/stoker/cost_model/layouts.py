"""The fastest way to spread a step over some cards, among those that the trainer accepts and that fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

from stoker.config import Table
from stoker.cost_model import memory, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import Card
from stoker.kernels.fp8 import MULTIPLE
from stoker.model.recompute import Recompute
from stoker.parallel import ParallelSettings

MOST_TOKENS = 2**16  # in a micro-batch on a GPU: more is no faster
MOST_TOKENS_ELSEWHERE = 2**13
_HOST_MEMORY = 60 * 2**30  # that offload may count on in any machine. A larger one has 1.6 times its cards' memory
_SIMPLER = 1.02  # a later layout, which has more to go wrong, must be this much faster


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


def layouts(work: Workload, card: Card, devices: int, fixed: Table) -> Iterator[ParallelSettings]:
    """The simplest first. `fixed` has the `parallel` settings that the user chose."""
    spec, seen = work.spec, set()
    tensors = [fixed["tensor"]] if "tensor" in fixed else _divisors(spec.kv_heads, min(8, card.node))
    pipelines = [fixed["pipeline"]] if "pipeline" in fixed else _divisors(spec.layers, devices)
    for pipeline, tensor in product(pipelines, tensors):
        data, rest = divmod(devices, tensor * pipeline)
        if rest or work.batch_size % data or work.batch_size // data < pipeline:
            continue
        in_node = max(1, card.node // tensor)
        sharding: list[Table] = [{}, {"zero": 2}, {"zero": 3}] if data > 1 else [{}]
        if 1 < in_node < data:
            sharding += [{"zero": zero, "replicas": data // in_node} for zero in (2, 3)]
        experts = _divisors(math.gcd(data, spec.experts.count), data)[1:] if spec.experts.count else []
        sharding += [{"expert": expert, "zero": zero} for expert in experts for zero in (1, 3)]
        schedules: list[Table] = [{}]
        if pipeline > 1:
            schedules += [{"schedule": "interleaved", "chunks": chunks} for chunks in (2, 4)]
        for shards, schedule in product(sharding, schedules):
            degrees = {"devices": devices, "tensor": tensor, "pipeline": pipeline}
            try:
                layout = ParallelSettings(**degrees | shards | schedule | fixed)
            except ValueError:  # offload with replicas
                continue
            obstacles = layout.obstacles(spec, [work.batch_size], MULTIPLE if work.fp8 else 1)
            if layout not in seen and not any(obstacles):
                seen.add(layout)
                yield layout


def fits(work: Workload, card: Card) -> bool:
    host = max(_HOST_MEMORY / min(work.parallel.devices, card.node), 1.6 * card.memory)
    return sum(memory.peak(work)) <= memory.usable(card.memory) and memory.state(work)[1] <= host


def fastest(work: Workload, card: Card, devices: int, fixed: Table, train: Table) -> Workload | None:
    """`work` with its layout, micro-batch and recomputation chosen, but for those in `fixed` and `train`."""
    best, least = None, float("inf")
    for layout in layouts(work, card, devices, fixed):
        laid_out = replace(work, parallel=layout)
        if sum(memory.state(replace(laid_out, micro_batch_size=work.batch_size))[0]) > card.memory:
            continue
        rows = work.batch_size // layout.data // layout.pipeline
        most = max(1, (MOST_TOKENS if work.fused else MOST_TOKENS_ELSEWHERE) // work.spec.context)
        sizes = [min(rows, train["micro_batch_size"])] if "micro_batch_size" in train else _divisors(rows, most)
        for recompute in [train["recompute"]] if "recompute" in train else get_args(Recompute):
            options = [replace(laid_out, micro_batch_size=size, recompute=recompute) for size in sizes]
            fitting = [option for option in options if fits(option, card)]
            for option in reversed(fitting):
                seconds = sum(step_time.step_time(option, card))
                if seconds * _SIMPLER < least:
                    best, least = option, seconds
            if len(fitting) == len(options):  # recomputing could only cost time
                break
    return best
