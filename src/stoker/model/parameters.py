"""The table of a model's parameters, by name.

Initialisation, the optimizer, export and sizing read this table instead of inspecting modules, so it
is available without building a model, and it survives whatever wraps or shards the tensors.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.model.adapters.settings import TARGETS
from stoker.model.init import Start
from stoker.model.mup import widened
from stoker.model.recurrent import state_shapes
from stoker.model.spec import ModelSpec
from stoker.quant import Packing

Role = Literal["embedding", "head", "matrix", "gain", "bias", "balance"]
# Under tensor parallelism: each rank has a part of each segment's rows, or of the columns; or the first rank has it
# all, because it is added to a sum over the ranks; or every rank has it all.
Split = Literal["rows", "columns", "first", "every"]

GPT2_STD = 0.02
# For a table, the adapter's updates to the rows of `adapter.tokens`. A tied head shares the embedding's.
TOKEN_ROWS = {"embedding.weight": "embedding_rows.weight", "head.weight": "head_rows.weight"}
TIED = ("embedding.weight", "embedding_rows.weight")  # what a tied head reads


@dataclass(frozen=True)
class ParameterInfo:
    role: Role
    shape: tuple[int, ...]  # a matrix is (outputs, inputs)
    segments: tuple[int, ...]  # the rows of each part of a fused tensor, such as Q, K and V
    std: float = 0.0  # of the initial values, around 1 for a gain and 0 for the rest
    head_size: int = 0  # the rows of each head, if the rows are attention's heads
    split: Split = "every"
    mup_width_mult: float = 1.0  # under muP, Adam's steps and a gain's first value are this many times smaller
    start: Start | None = None  # its first values, if they are not random
    experts: int = 1  # whose matrices lie one above another in it
    active: int = 1  # how many of them a token uses
    sign_step: float = 0.0  # of a `balance`, which moves this far against its gradient's sign
    frozen: bool = False
    packing: Packing | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def active_size(self) -> int:
        return self.size // self.experts * self.active

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.packing.shape(*self.shape) if self.packing else self.shape

    def stored(self, weight: Tensor, device: torch.device) -> Tensor:
        """Packed on `device`, if it should be and is not yet."""
        return self.packing.pack(weight, device) if self.packing and weight.is_floating_point() else weight


class _Table(dict[str, ParameterInfo]):
    """`gpt2` initialisation follows Radford et al. 2019. `fan_in` keeps activations at unit size, and
    starts each sublayer's output at zero, so that a new block changes nothing."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.prefix = spec, ""

    def add(self, name: str, role: Role, rows: tuple[int, ...], *columns: int, **more: Any) -> None:
        self[self.prefix + name] = ParameterInfo(role, (sum(rows), *columns), rows, **more)

    def linear(self, name: str, rows: tuple[int, ...], inputs: int, bias: bool = False, **more: Any) -> None:
        into_stream = name in ("out", "down", "shared.down")
        if self.spec.init == "gpt2":
            std = GPT2_STD / math.sqrt(2 * self.spec.layers) if into_stream else GPT2_STD
        else:
            std = 0.0 if into_stream else inputs**-0.5
        self.add(f"{name}.weight", "matrix", rows, inputs, std=std, split="columns" if into_stream else "rows", **more)
        if bias:
            self.add(f"{name}.bias", "bias", rows, split="first" if into_stream else "rows")

    def norm(self, name: str) -> None:
        self.add(f"{name}.weight", "gain", (self.spec.width,))
        if self.spec.bias and self.spec.norm == "layernorm":
            self.add(f"{name}.bias", "bias", (self.spec.width,))

    def mixer(self, kind: str) -> None:
        """What sets a time scale has the role of a bias, which keeps it from weight decay."""
        spec, ssm, width = self.spec, self.spec.ssm, self.spec.width
        channels = {"s4": width, "rwkv": width, "mamba": ssm.expand * width, "mamba2": ssm.expand * width}
        inner = channels.get(kind, spec.heads * spec.head_size)
        if kind not in ("attention", "rwkv"):
            self.linear("input", spec.input_widths(kind), width)
        if kind in ("mamba", "mamba2"):
            convolved = (inner,) if kind == "mamba" else spec.input_widths(kind)[1:-1]
            self.add("conv", "bias", convolved, ssm.taps, std=(3 * ssm.taps) ** -0.5)
            self.add("conv_bias", "bias", convolved)

        if kind == "attention":
            if spec.qk_norm:
                self.add("qk_norm", "gain", (1, 1), spec.head_size)
            self.linear("qkv", spec.qkv_widths, width, spec.bias or spec.qkv_bias, head_size=spec.head_size)
        elif kind == "latent":
            if rank := spec.latent.q_rank:
                self.add("q_norm", "gain", (rank,))
                self.linear("q", (spec.heads * (spec.head_size + spec.latent.rope_size),), rank)
            self.add("kv_norm", "gain", (spec.latent.kv_rank,))
            self.linear("kv", (inner, inner), spec.latent.kv_rank)
        elif kind == "linear":
            self.add("norm", "gain", (spec.head_size,))
        elif kind == "s4":
            self.add("step", "bias", (width,))
            self.add("skip", "gain", (width,))
            self.add("poles", "bias", (width,), 2 * ssm.modes_of(kind))
            self.add("readout", "bias", (width,), 2 * ssm.modes_of(kind), std=0.5**0.5)
        elif kind == "mamba":
            self.linear("select", (spec.step_rank, *[ssm.modes_of(kind)] * 2), inner)
            self.linear("step", (inner,), spec.step_rank)
            self.add("step.bias", "bias", (inner,), start="steps")
            self.add("log_rate", "bias", (inner,), ssm.modes_of(kind), start="mode_rates")
            self.add("skip", "gain", (inner,))
        elif kind == "mamba2":
            heads = spec.input_widths(kind)[-1:]
            self.add("step_bias", "bias", heads, start="steps")
            self.add("log_rate", "bias", heads, start="head_rates")
            self.add("skip", "gain", heads)
            self.add("norm", "gain", (inner,))
        else:
            self.add("mixes", "bias", (1, 1, 1), width, start="mixes")
            self.add("log_decay", "bias", (width,), start="decays")
            self.add("bonus", "bias", (width,), start="bonuses")
            for name in ("key", "value", "gate"):
                self.linear(name, (width,), width)
        self.linear("out", (width,), inner, spec.bias and kind == "attention")

    def feed_forward(self, kind: str) -> None:
        spec, bias = self.spec, self.spec.bias and kind == "dense"
        if kind == "experts":
            return self.mixture()
        if kind == "rwkv":
            self.add("mixes", "bias", (1, 1), spec.width, start="mixes")
            self.linear("gate", (spec.width,), spec.width)
        self.linear("up", spec.up_widths, spec.width, bias)
        self.linear("down", (spec.width,), spec.hidden, bias)

    def mixture(self) -> None:
        """Each expert's matrices are segments, so Muon and Shampoo take them one by one."""
        spec, experts, width = self.spec, self.spec.experts, self.spec.width
        if experts.bias_step:
            self.add("balance", "balance", (experts.count,), sign_step=experts.bias_step)
        self.linear("router", (experts.count,), width)
        for name, rows, inputs in (("up", spec.expert(1).up_widths, width), ("down", (width,), experts.hidden)):
            self.linear(name, rows * experts.count, inputs, experts=experts.count, active=experts.active)
        if experts.shared:
            self.linear("shared.up", spec.expert(experts.shared).up_widths, width)
            self.linear("shared.down", (width,), experts.shared * experts.hidden)


def parameter_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    own, classic = _Table(spec), spec.init == "gpt2"
    # An embedding that is also the head has to start small, or the first logits are huge.
    embedding_std = GPT2_STD if classic or spec.tied_head else 1.0
    own.add("embedding.weight", "embedding", (spec.vocab_size,), spec.width, std=embedding_std, split="rows")
    if spec.positions == "learned":
        own.add("positions.weight", "embedding", (spec.context,), spec.width, std=embedding_std, split="first")
    if spec.embedding_norm:
        own.norm("embedding_norm")
    for layer in range(spec.layers):
        for name, describe, kind in (
            ("mixer", own.mixer, spec.mixer_of(layer)),
            ("feed_forward", own.feed_forward, spec.feed_forward_of(layer)),
        ):
            if kind != "none":
                own.prefix = f"blocks.{layer}."
                own.norm(f"{name}_norm")
                own.prefix += f"{name}."
                describe(kind)
    own.prefix = ""
    own.norm("norm")
    if not spec.tied_head:
        own.add("head.weight", "head", (spec.vocab_size,), spec.width, std=GPT2_STD if classic else 0.001, split="rows")
    table = widened(dict(own), spec)
    if spec.adapter or spec.quantization:
        return _frozen(table, spec) | _adapter_table(table, spec) | _token_rows_table(spec)
    return table


def _frozen(table: dict[str, ParameterInfo], spec: ModelSpec) -> dict[str, ParameterInfo]:
    packing = {"matrix": spec.quantization.packing or spec.adapter.packing}
    return {name: replace(info, frozen=True, packing=packing.get(info.role)) for name, info in table.items()}


def _adapter_table(base: dict[str, ParameterInfo], spec: ModelSpec) -> dict[str, ParameterInfo]:
    """A LoRA and a bottleneck end in a matrix of zeros, so that a new one changes nothing."""
    adapter, rank, width, block = spec.adapter, spec.adapter.rank, spec.width, dict[str, ParameterInfo]()

    def add(name: str, role: Role, rows: tuple[int, ...], *columns: int, **more: Any) -> None:
        block[name] = ParameterInfo(role, (sum(rows), *columns), rows, **more)

    for matrix in TARGETS if adapter.low_rank else ():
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
    return {
        f"blocks.{layer}.{name}": info
        for layer in range(spec.layers)
        for name, info in block.items()
        if name.startswith("mixer") or spec.feed_forward_of(layer) != "none"
    }


def _token_rows_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    """They start at zero. A prefix's usual rate is 40 times a LoRA's, which would throw a row of the head about."""
    if not spec.adapter.tokens:
        return {}
    count, slower = len(spec.adapter.tokens), 40.0 if spec.adapter.kind == "prefix" else 1.0
    info = ParameterInfo("bias", (count, spec.width), (count,), mup_width_mult=slower)
    return {rows: info for table, rows in TOKEN_ROWS.items() if table != "head.weight" or not spec.tied_head}


def trained_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    return {name: info for name, info in parameter_table(spec).items() if not info.frozen}


def frozen_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    return {name: info for name, info in parameter_table(spec).items() if info.frozen}


def layer_of(name: str) -> int | None:
    """The block that a parameter belongs to, if any."""
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def parameter_count(spec: ModelSpec) -> int:
    return sum(info.size for info in parameter_table(spec).values())


def active_count(spec: ModelSpec) -> int:
    """Without the experts that a token does not use."""
    return sum(info.active_size for info in parameter_table(spec).values())


def trained_count(spec: ModelSpec) -> int:
    return sum(info.size for info in trained_table(spec).values())


def mixing_flops(spec: ModelSpec) -> tuple[int, int]:
    """In a token's forward pass through all layers: for each key that it sees, and for writing and reading states."""
    sizes = {"attention": 2 * spec.head_size, "latent": 2 * spec.head_size + spec.latent.rope_size}
    layers = range(spec.layers)
    states = sum(math.prod(state_shapes(spec, layer).get("scan", (0,))) for layer in layers)
    return 2 * spec.heads * sum(sizes.get(spec.mixer_of(layer), 0) for layer in layers), 4 * states


def flops_per_token(spec: ModelSpec) -> int:
    """Matmul FLOPs to train on a token: 6 for a weight that it uses or 4 if frozen, and a full context's attention."""
    table = parameter_table(spec)
    multiplied = [table.get("head.weight") or table["embedding.weight"]]
    multiplied += [info for info in table.values() if info.role == "matrix"]
    for_key, for_scans = mixing_flops(spec)
    return sum((4 if info.frozen else 6) * info.active_size for info in multiplied) + 3 * (
        for_key * spec.context // 2 + for_scans
    )
