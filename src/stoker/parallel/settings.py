"""How a run is spread over devices, and whether that layout divides the model and the batch."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, isqrt, prod
from typing import Literal, Self

from pydantic import Field, model_validator

from stoker.config import Seconds, Section
from stoker.model import ModelSpec, ParameterInfo

MAX_DEVICES = 2**16


class ParallelSettings(Section):
    """The mesh is (pipeline, replicas, shards, tensor). Each replica and shard reads its own part of a batch."""

    devices: int = Field(1, ge=1, le=MAX_DEVICES)
    zero: int | None = Field(None, ge=0, le=3)  # None: 1 if several ranks share the batch, and 2 with offload
    replicas: int = Field(1, ge=1)  # hybrid sharding: ZeRO shards inside each of this many groups
    tensor: int = Field(1, ge=1)
    expert: int = Field(1, ge=1)  # the data ranks that divide the experts, which are also ZeRO's shards
    pipeline: int = Field(1, ge=1)
    schedule: Literal["gpipe", "1f1b", "interleaved"] = "1f1b"
    chunks: int = Field(2, ge=1)  # the stages on each device when they are interleaved
    offload: bool = False
    restarts: int = Field(3, ge=0)  # after crashes with no new checkpoint between them, under --devices
    timeout: Seconds = 1800.0  # for which a rank waits for another
    patience: Seconds = 60.0  # without a heartbeat, after which a rank counts as dead

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.expert > 1 and (self.zero == 0 or self.replicas > 1):
            setting = "zero=0" if self.zero == 0 else "replicas"
            raise ValueError(
                f"The parallel.expert={self.expert} ranks that divide the experts are also ZeRO's shards, and further "
                f"ranks are their replicas. Leave out parallel.{setting}."
            )
        if self._offloads_replicas:
            remedy = "Set parallel.zero to 1, 2 or 3, and parallel.replicas to 1."
            if self.expert > 1:
                remedy = f"Set parallel.expert to {self.data}."
            raise ValueError(
                "parallel.offload needs the optimizer's state sharded over all the ranks that share the batch. "
                + remedy
            )
        return self

    @property
    def _offloads_replicas(self) -> bool:
        return self.offload and self.data > self.shards

    @property
    def data(self) -> int:
        """The data-parallel degree."""
        return max(1, self.devices // (self.tensor * self.pipeline))

    @property
    def stage(self) -> int:
        """The ZeRO stage that is in effect."""
        if self.zero is not None:
            return self.zero
        if self.data == 1:
            return 0
        return 2 if self.offload else 1

    @property
    def shards(self) -> int:
        """The number of ranks among which ZeRO shards."""
        if self.expert > 1:
            return self.expert
        return max(1, self.data // self.replicas) if self.stage > 0 else 1

    @property
    def num_stages(self) -> int:
        """The pipeline's stages on all ranks together."""
        is_interleaved = self.schedule == "interleaved" and self.pipeline > 1
        return self.pipeline * self.chunks if is_interleaved else self.pipeline

    @property
    def distributed(self) -> bool:
        """Whether there is a process group. Asking for ZeRO on one device runs the sharded path with one rank."""
        return self.devices > 1 or self.stage > 0

    @property
    def uses_fsdp(self) -> bool:
        return self.data > 1 or self.stage > 0

    @property
    def splits_model(self) -> bool:
        """Whether no rank holds all the weights."""
        return self.tensor > 1 or self.pipeline > 1 or self.expert > 1 or self.stage == 3

    @property
    def divides_experts(self) -> bool:
        return self.expert > 1

    def is_expert_param(self, info: ParameterInfo) -> bool:
        """Whether expert parallelism divides this parameter, so that a rank computes with its shard alone."""
        return self.divides_experts and info.experts > 1

    def layers(self, spec: ModelSpec, rank: int) -> list[range]:
        """The layers of each stage on this rank of the pipeline."""
        size = spec.layers // self.num_stages
        return [range(stage * size, (stage + 1) * size) for stage in range(rank, self.num_stages, self.pipeline)]

    def describe(self) -> str:
        """The layout in words, or nothing for one plain device."""
        dims = []
        if self.uses_fsdp:
            zero = f"ZeRO {self.stage}"
            if self.stage > 0 and self.data > self.shards:
                zero += f" in {self.data // self.shards} groups"
            if self.expert > 1:
                zero += f", experts over {self.expert}"
            dims.append(f"data {self.data} ({zero})")
        if self.tensor > 1:
            dims.append(f"tensor {self.tensor}")
        if self.pipeline > 1:
            dims.append(f"pipeline {self.pipeline} ({self.schedule})")
        phrases = [" × ".join(dims)] if dims else []
        if self.offload:
            phrases.append("the optimizer on the CPU")
        return ", ".join(phrases)

    def check(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int = 1) -> None:
        """Raise ValueError, with the nearest layout that divides, if this one does not.

        Widths that tensor parallelism splits must stay multiples of `multiple`.
        """
        obstacle = next(self.obstacles(spec, batch_sizes, multiple), None)
        if obstacle is None:
            return
        nearest = self._nearest(spec, batch_sizes, multiple)
        changes = {key: value for key, value in nearest if key != "devices" and value != getattr(self, key)}
        flags = "".join(f" --set parallel.{key}={value}" for key, value in changes.items())
        raise ValueError(f"{obstacle}. The nearest layout that does is --devices {nearest.devices}{flags}.")

    def obstacles(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int) -> Iterator[str]:
        """A sentence for each thing that the layout does not divide."""
        degrees = {"tensor": self.tensor, "pipeline": self.pipeline, "replicas": self.replicas, "expert": self.expert}
        if self.devices % prod(degrees.values()):
            asked = " × ".join(f"parallel.{key}={degree}" for key, degree in degrees.items() if degree > 1)
            yield f"{asked} does not divide --devices {self.devices}"
        if (spec.experts.count or 1) % self.expert:
            whole = f"model.experts.count={spec.experts.count}" if spec.experts.count else "a model without experts"
            yield f"parallel.expert={self.expert} does not divide {whole}"
        if self.tensor > 1:
            for indivisible in self._tensor_obstacles(spec, multiple):
                yield f"parallel.tensor={self.tensor} does not divide {indivisible}"
        if self.pipeline > 1 and spec.embedding_skips:
            yield f"parallel.pipeline={self.pipeline} does not divide a model with model.embedding_skips"
        if spec.layers % self.num_stages:
            chunks = f" × parallel.chunks={self.chunks}" if self.num_stages > self.pipeline else ""
            yield f"parallel.pipeline={self.pipeline}{chunks} does not divide model.layers={spec.layers}"
        for key, size in zip(("batch_size", "first_batch_size"), batch_sizes, strict=False):
            if size % self.data or size // self.data < self.pipeline:
                stages = f", and then among {self.pipeline} stages" if self.pipeline > 1 else ""
                yield f"train.{key}={size} does not divide among {self.data} data-parallel ranks{stages}"

    def _tensor_obstacles(self, spec: ModelSpec, multiple: int) -> Iterator[str]:
        unsupported = spec.lacks("supports_tp")
        if unsupported:
            yield f"a model with {unsupported}"
        for layer in spec.distinct_layers:
            for key in ("heads", "kv_heads", "hidden"):
                if getattr(layer, key) % self.tensor:
                    yield f"model.{key}={getattr(layer, key)}"
        if spec.context % self.tensor:
            yield f"model.context={spec.context}"
        for layer in spec.distinct_layers:
            widths = (layer.hidden, layer.qkv_widths[0], 2 * layer.qkv_widths[1])
            if any(width % (self.tensor * multiple) for width in widths):
                yield f"the layers into multiples of {multiple}, as FP8 needs"
        if spec.adapter.packing:
            yield f"the packed rows of adapter.kind={spec.adapter.kind}"
        if 0 < spec.vocab_size < self.tensor:
            yield f"a vocabulary of {spec.vocab_size}"

    def _nearest(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int) -> Self:
        """It keeps the devices if it can, then the degrees, then the schedule. One device always works."""
        # Degrees without --devices ask for as many as they need.
        devices = self.devices if self.devices > 1 else self.tensor * self.pipeline * self.replicas * self.expert

        def distance(other: Self) -> tuple[int, ...]:
            adds_tensor = self.tensor == 1 and other.tensor > 1
            adds_pipeline = self.pipeline == 1 and other.pipeline > 1
            return (
                other.devices > devices,
                adds_tensor + adds_pipeline,
                abs(other.devices - devices),
                abs(other.tensor - self.tensor) + abs(other.pipeline - self.pipeline),
                other.schedule != self.schedule,
                -other.tensor * other.pipeline,
            )

        candidates = self._candidates(spec, batch_sizes[0])
        return min((each for each in candidates if not any(each.obstacles(spec, batch_sizes, multiple))), key=distance)

    def _candidates(self, spec: ModelSpec, batch_size: int) -> Iterator[Self]:
        """Each product of degrees that might divide, with the other settings as near to these as it allows."""
        for tensor, pipeline, data in product(_divisors(spec.kv_heads), _divisors(spec.layers), _divisors(batch_size)):
            degrees = {
                "devices": tensor * pipeline * data,
                "tensor": tensor,
                "pipeline": pipeline,
                "replicas": 1 if self.offload else _nearest_divisor(data, self.replicas),
                "expert": _nearest_divisor(gcd(data, spec.experts.count or 1), self.expert),
            }
            layout = self.model_copy(update=degrees)
            if spec.layers % layout.num_stages:  # it is the chunks that do not divide
                layout = layout.model_copy(update={"schedule": "1f1b"})
            if layout.devices <= MAX_DEVICES and not layout._offloads_replicas:
                yield layout


def _divisors(number: int) -> list[int]:
    """Those that a layout could use, in order."""
    small = [divisor for divisor in range(1, min(isqrt(number), MAX_DEVICES) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small if number // divisor <= MAX_DEVICES]
    return sorted({*small, *large})


def _nearest_divisor(number: int, wanted: int) -> int:
    return min(_divisors(number), key=lambda divisor: abs(divisor - wanted))
