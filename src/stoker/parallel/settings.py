"""How a run is spread over devices, and whether that divides the model and the batch."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, isqrt, prod
from typing import Literal, Self

from pydantic import Field, model_validator

from stoker.config import Seconds, Section
from stoker.model import ModelSpec, ParameterInfo

MOST_DEVICES = 2**16


class ParallelSettings(Section):
    """The mesh is (pipeline, replicas, shards, tensor). Each replica and shard reads its own part of a batch."""

    devices: int = Field(1, ge=1, le=MOST_DEVICES)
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
    def _offloads_shards(self) -> Self:
        if self.expert > 1 and (self.zero == 0 or self.replicas > 1):
            raise ValueError(
                f"The parallel.expert={self.expert} ranks that divide the experts are also ZeRO's shards, and further "
                f"ranks are their replicas. Leave out parallel.{'zero=0' if self.zero == 0 else 'replicas'}."
            )
        if self._offloads_replicas:
            raise ValueError(
                "parallel.offload needs the optimizer's state sharded over all the ranks that share the batch. "
                + (
                    f"Set parallel.expert to {self.data}."
                    if self.expert > 1
                    else "Set parallel.zero to 1, 2 or 3, and parallel.replicas to 1."
                )
            )
        return self

    @property
    def _offloads_replicas(self) -> bool:
        return self.offload and self.data > self.shards

    @property
    def data(self) -> int:
        return max(1, self.devices // (self.tensor * self.pipeline))

    @property
    def stage(self) -> int:
        """ZeRO's."""
        return (self.data > 1) * (1 + self.offload) if self.zero is None else self.zero

    @property
    def shards(self) -> int:
        if self.expert > 1:
            return self.expert
        return max(1, self.data // self.replicas) if self.stage else 1

    @property
    def stages(self) -> int:
        """The pipeline's."""
        return self.pipeline * (self.chunks if self.schedule == "interleaved" and self.pipeline > 1 else 1)

    @property
    def distributed(self) -> bool:
        """Asking for ZeRO on one device runs the sharded path with one rank."""
        return self.devices > 1 or self.stage > 0

    def describe(self) -> str:
        replicas = f" in {self.data // self.shards} groups" if self.data > self.shards and self.stage > 0 else ""
        replicas += f", experts over {self.expert}" if self.expert > 1 else ""
        ways = [f"data {self.data} (ZeRO {self.stage}{replicas})"] if self.data > 1 or self.stage > 0 else []
        ways += [f"tensor {self.tensor}"] if self.tensor > 1 else []
        ways += [f"pipeline {self.pipeline} ({self.schedule})"] if self.pipeline > 1 else []
        return ", ".join(filter(None, [" × ".join(ways), ("the optimizer on the CPU" if self.offload else "")]))

    def layers(self, spec: ModelSpec, rank: int) -> list[range]:
        """The layers of each stage on this rank of the pipeline."""
        size = spec.layers // self.stages
        return [range(stage * size, (stage + 1) * size) for stage in range(rank, self.stages, self.pipeline)]

    def check(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int = 1) -> None:
        """Raises ValueError with the nearest layout that divides. Split widths must stay multiples of `multiple`."""
        if obstacle := next(self.obstacles(spec, batch_sizes, multiple), None):
            near = self._nearest(spec, batch_sizes, multiple)
            changes = {key: value for key, value in near if key != "devices" and value != getattr(self, key)}
            flags = "".join(f" --set parallel.{key}={value}" for key, value in changes.items())
            raise ValueError(f"{obstacle}. The nearest layout that does is --devices {near.devices}{flags}.")

    @property
    def splits_model(self) -> bool:
        """Whether no rank holds all the weights."""
        return self.tensor > 1 or self.pipeline > 1 or self.expert > 1 or self.stage == 3

    @property
    def divides_experts(self) -> bool:
        return self.expert > 1

    @property
    def uses_fsdp(self) -> bool:
        return self.data > 1 or self.stage > 0

    def is_expert_param(self, info: ParameterInfo) -> bool:
        """Whether a rank computes with its shard of this parameter alone."""
        return self.divides_experts and info.experts > 1

    keeps_apart = is_expert_param

    def obstacles(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int) -> Iterator[str]:
        degrees = {"tensor": self.tensor, "pipeline": self.pipeline, "replicas": self.replicas, "expert": self.expert}
        if self.devices % prod(degrees.values()):
            asked = " × ".join(f"parallel.{key}={degree}" for key, degree in degrees.items() if degree > 1)
            yield f"{asked} does not divide --devices {self.devices}"
        if (spec.experts.count or 1) % self.expert:
            whole = f"model.experts.count={spec.experts.count}" if spec.experts.count else "a model without experts"
            yield f"parallel.expert={self.expert} does not divide {whole}"
        if self.tensor > 1 and spec.novelty:
            yield f"parallel.tensor={self.tensor} does not divide a model with {spec.novelty}"
        for key in ("heads", "kv_heads", "hidden", "context"):
            if getattr(spec, key) % self.tensor:
                yield f"parallel.tensor={self.tensor} does not divide model.{key}={getattr(spec, key)}"
        widths = (spec.hidden, spec.qkv_widths[0], 2 * spec.qkv_widths[1])
        if self.tensor > 1 and any(width % (self.tensor * multiple) for width in widths):
            yield f"parallel.tensor={self.tensor} does not divide the layers into multiples of {multiple}, as FP8 needs"
        if self.tensor > 1 and spec.adapter.packing:
            yield f"parallel.tensor={self.tensor} does not divide the packed rows of adapter.kind={spec.adapter.kind}"
        if 0 < spec.vocab_size < self.tensor:
            yield f"parallel.tensor={self.tensor} does not divide a vocabulary of {spec.vocab_size}"
        if spec.layers % self.stages:
            chunks = f" × parallel.chunks={self.chunks}" if self.stages > self.pipeline else ""
            yield f"parallel.pipeline={self.pipeline}{chunks} does not divide model.layers={spec.layers}"
        for key, size in zip(("batch_size", "first_batch_size"), batch_sizes, strict=False):
            if size % self.data or size // self.data < self.pipeline:
                stages = f", and then among {self.pipeline} stages" if self.pipeline > 1 else ""
                yield f"train.{key}={size} does not divide among {self.data} data-parallel ranks{stages}"

    def _nearest(self, spec: ModelSpec, batch_sizes: Sequence[int], multiple: int) -> Self:
        """It keeps the devices if it can, then the degrees, then the schedule. One device always works."""

        def layouts() -> Iterator[Self]:
            for tensor, pipeline, data in product(*map(_divisors, (spec.kv_heads, spec.layers, batch_sizes[0]))):
                replicas = 1 if self.offload else min(_divisors(data), key=lambda count: abs(count - self.replicas))
                expert = min(_divisors(gcd(data, spec.experts.count or 1)), key=lambda count: abs(count - self.expert))
                degrees = {"tensor": tensor, "pipeline": pipeline, "replicas": replicas, "expert": expert}
                layout = self.model_copy(update=degrees | {"devices": tensor * pipeline * data})
                if spec.layers % layout.stages:  # it is the chunks that do not divide
                    layout = layout.model_copy(update={"schedule": "1f1b"})
                if layout.devices <= MOST_DEVICES and not layout._offloads_replicas:
                    yield layout

        # Degrees without --devices ask for as many as they need.
        devices = self.devices if self.devices > 1 else self.tensor * self.pipeline * self.replicas * self.expert

        def distance(other: Self) -> tuple[object, ...]:
            changes = abs(other.tensor - self.tensor) + abs(other.pipeline - self.pipeline)
            added = (other.tensor > 1 == self.tensor) + (other.pipeline > 1 == self.pipeline)
            ties = (other.schedule != self.schedule, -other.tensor * other.pipeline)
            return other.devices > devices, added, abs(other.devices - devices), changes, ties

        def divides(other: Self) -> bool:
            return not any(other.obstacles(spec, batch_sizes, multiple))

        return min(filter(divides, layouts()), key=distance)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, min(isqrt(number), MOST_DEVICES) + 1) if number % each == 0]
    return sorted({each for low in small for each in (low, number // low) if each <= MOST_DEVICES})
