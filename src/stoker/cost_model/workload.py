"""A training step, as far as its memory and its time depend on it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from stoker.model import ModelSpec, layer_of, parameter_table
from stoker.model.parameters import trained_table
from stoker.model.recompute import Recompute
from stoker.optim import OptimizerSettings, moment_bytes
from stoker.parallel import ParallelSettings
from stoker.parallel.mesh import Place, model_parts


class Holding(NamedTuple):
    """The parameters that the fullest rank computes with, before ZeRO shards them."""

    trained: int
    frozen: int
    packed_bytes: int  # of quantised weights, which are in neither count
    matrices: int  # the trained ones in the blocks
    block: int
    moment_bytes: float  # for each trained parameter
    experts: int  # the trained ones that expert parallelism would divide


@lru_cache(maxsize=512)
def holding(spec: ModelSpec, optimizer: OptimizerSettings, tensor: int, pipeline: int) -> Holding:
    table, parallel = parameter_table(spec), ParallelSettings(tensor=tensor, pipeline=pipeline)
    ends = (model_parts(spec, parallel, Place(end, 0, 0, 0)) for end in sorted({0, pipeline - 1}))
    sizes = max(({n: math.prod(part.shape) for n, part in end.items()} for end in ends), key=lambda s: sum(s.values()))
    mine, trained = [(table[name], size) for name, size in sizes.items()], trained_table(spec)
    return Holding(
        sum(size for info, size in mine if not info.frozen),
        sum(size for info, size in mine if info.frozen and not info.packing),
        sum(size for info, size in mine if info.packing),
        sum(size for info, size in mine if info.role == "matrix" and not info.frozen),
        sum(size for name, size in sizes.items() if layer_of(name) is not None) * pipeline // spec.layers,
        moment_bytes(trained, optimizer) / sum(info.size for info in trained.values()),
        sum(size for info, size in mine if info.experts > 1 and not info.frozen),
    )


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec  # with the context that is trained on
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    batch_size: int
    micro_batch_size: int
    recompute: Recompute = "none"
    itemsize: int = 2  # of weights and activations
    fp8: bool = False
    fused: bool = True  # by the Triton kernels, and not their references

    @property
    def held(self) -> Holding:
        return holding(self.spec, self.optimizer, self.parallel.tensor, self.parallel.pipeline)

    @property
    def apart(self) -> int:
        """The trained parameters of which a rank only ever has its shard."""
        return self.held.experts * self.parallel.divides_experts

    @property
    def computed(self) -> float:
        """The trained parameters that a rank finds gradients for."""
        return self.held.trained - self.apart * (1 - 1 / self.parallel.expert)

    @property
    def gathered_block(self) -> float:
        return self.held.block - self.apart * self.parallel.pipeline / self.spec.layers

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.spec.context

    @property
    def micro_batches(self) -> int:
        """On each data rank."""
        return max(self.parallel.pipeline, math.ceil(self.batch_size / self.parallel.data / self.micro_batch_size))

    @property
    def head(self) -> float:
        """A tensor rank's parameters of it."""
        return self.spec.vocab_size * self.spec.width / self.parallel.tensor

    @property
    def chunks(self) -> int:
        return self.parallel.stages // self.parallel.pipeline
