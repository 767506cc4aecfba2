"""A training step, as far as its memory and its time depend on it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from stoker.model import LayerSpec, ModelSpec, ParameterInfo, layer_of, parameter_table, trained_table
from stoker.model.recompute import Recompute
from stoker.model.sublayer import Costs, Precision, Sublayer, declared_parameters
from stoker.optim import OptimizerSettings, optimizer_state_bytes
from stoker.parallel import ParallelSettings
from stoker.parallel.dims import Coords, local_parts


class LocalParameters(NamedTuple):
    """The parameters that the fullest rank computes with, before ZeRO shards them."""

    trained: int
    frozen: int
    packed_bytes: int  # of quantised weights, which are in neither count
    matrices: int  # the trained ones in the blocks
    block: int  # in an average block
    multiplied: int  # in all of its blocks, without their value embeddings
    tables: int  # the trained value embeddings and n-gram tables
    moment_bytes: float  # for each trained parameter
    experts: int  # the trained ones that expert parallelism would divide


def _is_trained_table(name: str, info: ParameterInfo) -> bool:
    return name.endswith(("value_table", "ngrams.weight")) and not info.frozen


@lru_cache(maxsize=512)
def _local_parameters(spec: ModelSpec, optimizer: OptimizerSettings, tensor: int, pipeline: int) -> LocalParameters:
    table, trained = parameter_table(spec), trained_table(spec)
    parallel = ParallelSettings(tensor=tensor, pipeline=pipeline)

    def sizes_on(stage: int) -> dict[str, int]:
        parts = local_parts(spec, parallel, Coords(pp=stage))
        return {name: math.prod(part.shape) for name, part in parts.items()}

    sizes = max(map(sizes_on, sorted({0, pipeline - 1})), key=lambda sizes: sum(sizes.values()))
    local = [(table[name], size) for name, size in sizes.items()]
    in_blocks = {name: size for name, size in sizes.items() if layer_of(name) is not None}
    return LocalParameters(
        trained=sum(size for info, size in local if not info.frozen),
        frozen=sum(size for info, size in local if info.frozen and not info.packing),
        packed_bytes=sum(size for info, size in local if info.packing),
        matrices=sum(size for info, size in local if info.role == "matrix" and not info.frozen),
        block=sum(in_blocks.values()) * pipeline // spec.layers,
        multiplied=sum(size for name, size in in_blocks.items() if table[name].role != "embedding"),
        tables=sum(size for name, size in sizes.items() if _is_trained_table(name, table[name])),
        moment_bytes=optimizer_state_bytes(trained, optimizer) / sum(info.size for info in trained.values()),
        experts=sum(size for info, size in local if info.experts > 1 and not info.frozen),
    )


class SublayerCosts(NamedTuple):
    """What a mixer or a feed-forward declares of itself."""

    costs: Costs
    matrices: list[ParameterInfo]
    calibrated: bool


class LayerCosts(NamedTuple):
    spec: LayerSpec
    share: float  # of the model's layers that are like it
    mixer: SublayerCosts
    feed_forward: SublayerCosts | None

    @property
    def sublayers(self) -> list[SublayerCosts]:
        return [self.mixer, self.feed_forward] if self.feed_forward else [self.mixer]


@lru_cache(maxsize=512)
def _layer_costs(spec: ModelSpec, precision: Precision) -> list[LayerCosts]:
    def costs_of(sublayer: Sublayer) -> SublayerCosts:
        matrices = [info for info in declared_parameters(sublayer).values() if info.role == "matrix"]
        return SublayerCosts(sublayer.training_costs(precision), matrices, sublayer.calibrated)

    layers = []
    for layer, count in spec.layer_counts:
        mixer, *feed_forward = map(costs_of, layer.sublayers)
        layers.append(LayerCosts(layer, count / spec.layers, mixer, feed_forward[0] if feed_forward else None))
    return layers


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
    logits_share: float = 1.0  # of the vocabulary, in an average step, if its softmax is sampled
    hopper_bf16: bool = False  # if that is not known, the memory is estimated on the safe side

    @property
    def held(self) -> LocalParameters:
        return _local_parameters(self.spec, self.optimizer, self.parallel.tensor, self.parallel.pipeline)

    @property
    def layers(self) -> list[LayerCosts]:
        return _layer_costs(self.spec, Precision(self.itemsize, self.fp8, self.fused, self.hopper_bf16))

    @property
    def calibrated(self) -> bool:
        """Whether it is a dense transformer, to which the constants were fitted."""
        return not self.spec.lacks("calibrated")

    @property
    def expert_parameters(self) -> int:
        """The trained parameters of which a rank only ever has its shard, because expert parallelism divides them."""
        return self.held.experts if self.parallel.divides_experts else 0

    @property
    def differentiated(self) -> float:
        """The trained parameters that a rank finds gradients for."""
        return self.held.trained - self.expert_parameters * (1 - 1 / self.parallel.expert)

    @property
    def gathered_block(self) -> float:
        """The parameters of a block that ZeRO 3 gathers."""
        return self.held.block - self.expert_parameters * self.parallel.pipeline / self.spec.layers

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.spec.context

    @property
    def micro_batches(self) -> int:
        """On each data rank."""
        return max(self.parallel.pipeline, math.ceil(self.batch_size / self.parallel.data / self.micro_batch_size))

    @property
    def head(self) -> float:
        """A tensor rank's parameters of the head."""
        return self.spec.vocab_size * self.spec.width / self.parallel.tensor

    @property
    def chunks(self) -> int:
        """The pipeline stages on each rank."""
        return len(self.parallel.layers(self.spec, 0))
