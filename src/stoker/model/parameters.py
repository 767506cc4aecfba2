"""The table of a model's parameters, by name.

Initialisation, the optimizer, export and sizing read this table instead of inspecting modules, so it
is available without building a model, and it survives whatever wraps or shards the tensors.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.model.adapter import TARGETS
from stoker.model.mup import widened
from stoker.model.spec import ModelSpec
from stoker.quant import Packing

Role = Literal["embedding", "head", "matrix", "gain", "bias"]
# Under tensor parallelism: each rank has a part of each segment's rows, or of the columns; or the first rank has it
# all, because it is added to a sum over the ranks; or every rank has it all.
Split = Literal["rows", "columns", "first", "every"]

GPT2_STD = 0.02


@dataclass(frozen=True)
class ParameterInfo:
    role: Role
    shape: tuple[int, ...]  # a matrix is (outputs, inputs)
    segments: tuple[int, ...]  # the rows of each part of a fused tensor, such as Q, K and V
    std: float = 0.0  # of the initial values, around 1 for a gain and 0 for the rest
    head_size: int = 0  # the rows of each head, if the rows are attention's heads
    split: Split = "every"
    widening: float = 1.0  # under muP, Adam's steps and a gain's first value are this many times smaller
    frozen: bool = False
    packing: Packing | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.packing.shape(*self.shape) if self.packing else self.shape

    def stored(self, weight: Tensor, device: torch.device) -> Tensor:
        """Packed on `device`, if it should be and is not yet."""
        return self.packing.pack(weight, device) if self.packing and weight.is_floating_point() else weight


def parameter_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    """`gpt2` initialisation follows Radford et al. 2019. `fan_in` keeps activations at unit size, and
    starts each sublayer's output at zero, so that a new block changes nothing."""
    table: dict[str, ParameterInfo] = {}
    classic = spec.init == "gpt2"

    def add(name: str, role: Role, rows: tuple[int, ...], *columns: int, **more: Any) -> None:
        table[name] = ParameterInfo(role, (sum(rows), *columns), rows, **more)

    def linear(name: str, rows: tuple[int, ...], inputs: int, into_stream: bool = False, bias: bool = False) -> None:
        if classic:
            std = GPT2_STD / math.sqrt(2 * spec.layers) if into_stream else GPT2_STD
        else:
            std = 0.0 if into_stream else inputs**-0.5
        add(f"{name}.weight", "matrix", rows, inputs, std=std, split="columns" if into_stream else "rows")
        if spec.bias or bias:
            add(f"{name}.bias", "bias", rows, split="first" if into_stream else "rows")

    def norm(name: str) -> None:
        add(f"{name}.weight", "gain", (spec.width,))
        if spec.bias and spec.norm == "layernorm":
            add(f"{name}.bias", "bias", (spec.width,))

    # An embedding that is also the head has to start small, or the first logits are huge.
    embedding_std = GPT2_STD if classic or spec.tied_head else 1.0
    add("embedding.weight", "embedding", (spec.vocab_size,), spec.width, std=embedding_std, split="rows")
    if spec.positions == "learned":
        add("positions.weight", "embedding", (spec.context,), spec.width, std=embedding_std, split="first")
    for layer in range(spec.layers):
        block = f"blocks.{layer}"
        norm(f"{block}.mixer_norm")
        if spec.qk_norm:
            add(f"{block}.mixer.qk_norm", "gain", (1, 1), spec.head_size)
        linear(f"{block}.mixer.qkv", spec.qkv_widths, spec.width, bias=spec.qkv_bias)
        table[f"{block}.mixer.qkv.weight"] = replace(table[f"{block}.mixer.qkv.weight"], head_size=spec.head_size)
        linear(f"{block}.mixer.out", (spec.width,), spec.qkv_widths[0], into_stream=True)
        norm(f"{block}.feed_forward_norm")
        linear(f"{block}.feed_forward.up", spec.up_widths, spec.width)
        linear(f"{block}.feed_forward.down", (spec.width,), spec.hidden, into_stream=True)
    norm("norm")
    if not spec.tied_head:
        add("head.weight", "head", (spec.vocab_size,), spec.width, std=GPT2_STD if classic else 0.001, split="rows")
    table = widened(table, spec)
    if spec.adapter or spec.quantization:
        return _frozen(table, spec) | _adapter_table(table, spec)
    return table


def _frozen(table: dict[str, ParameterInfo], spec: ModelSpec) -> dict[str, ParameterInfo]:
    packing = {"matrix": spec.quantization.packing or spec.adapter.packing}
    return {name: replace(info, frozen=True, packing=packing.get(info.role)) for name, info in table.items()}


def _adapter_table(base: dict[str, ParameterInfo], spec: ModelSpec) -> dict[str, ParameterInfo]:
    """A LoRA and a bottleneck end in a matrix of zeros, so that a new one changes nothing."""
    adapter, rank, width, block = spec.adapter, spec.adapter.rank, spec.width, dict[str, ParameterInfo]()

    def add(name: str, role: Role, rows: tuple[int, ...], *columns: int, **more: Any) -> None:
        block[name] = ParameterInfo(role, (sum(rows), *columns), rows, **more)

    for matrix in TARGETS:
        info = base[f"blocks.0.{matrix}.weight"]
        if rows := tuple(stop - start for start, stop in adapter.spans(matrix, info.segments)):
            inputs, (of_a, of_b) = info.shape[1], ("every", "rows") if info.split == "rows" else ("columns", "every")
            add(f"{matrix}.lora_a", "matrix", (rank,) * len(rows), inputs, std=(3 * inputs) ** -0.5, split=of_a)
            add(f"{matrix}.lora_b", "matrix", rows, rank, split=of_b)
    for sublayer in ("mixer", "feed_forward") if adapter.kind == "bottleneck" else ():
        for name, outputs, inputs, std in (("narrow", rank, width, (3 * width) ** -0.5), ("widen", width, rank, 0.0)):
            add(f"{sublayer}_adapter.{name}.weight", "matrix", (outputs,), inputs, std=std)
            add(f"{sublayer}_adapter.{name}.bias", "bias", (outputs,))
    if adapter.length:
        add("mixer.prefix", "bias", spec.qkv_widths[1:], adapter.length, std=GPT2_STD, split="rows")
    return {f"blocks.{layer}.{name}": info for layer in range(spec.layers) for name, info in block.items()}


def trained_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    return {name: info for name, info in parameter_table(spec).items() if not info.frozen}


def frozen_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    return {name: info for name, info in parameter_table(spec).items() if info.frozen}


def layer_of(name: str) -> int | None:
    """The block that a parameter belongs to, if any."""
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def parameter_count(spec: ModelSpec) -> int:
    return sum(info.size for info in parameter_table(spec).values())


def trained_count(spec: ModelSpec) -> int:
    return sum(info.size for info in trained_table(spec).values())


def flops_per_token(spec: ModelSpec) -> int:
    """Matmul FLOPs to train on one token: 6 for a weight or 4 if it is frozen, and attention over a full context."""
    table = parameter_table(spec)
    multiplied = [table.get("head.weight") or table["embedding.weight"]]
    multiplied += [info for info in table.values() if info.role == "matrix"]
    attention = spec.layers * spec.qkv_widths[0] * spec.context
    return sum((4 if info.frozen else 6) * info.size for info in multiplied) + 6 * attention
