"""What a kind of mixer or feed-forward declares: its parameters, its cache, its costs and what it supports.

A kind is a module in `layers/` or in a plug-in. It states each parameter once, where it creates it, and the parameter
table is read off modules that are built on the meta device.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from stoker.quant import Packing

if TYPE_CHECKING:
    from stoker.model.spec import LayerSpec, ModelSpec

# A matrix has weight decay and goes to Muon. A gain starts at 1. A balance moves by the sign of its gradient. Anything
# else that is kept from weight decay, such as a recurrence's time scales, has the role of a bias.
Role = Literal["embedding", "head", "matrix", "gain", "bias", "balance"]
# Under tensor parallelism: each rank has a part of each segment's rows, or of the columns; or the first rank has it
# all, because it is added to a sum over the ranks; or every rank has it all.
Split = Literal["rows", "columns", "first", "every"]
# From the length of a parameter's last dimension and its layer's depth, from 0 to 1, to the values along it.
SpecialInit = Callable[[int, float], Tensor]
Capability = Literal[
    "supports_lora", "supports_prefix", "supports_fp8", "supports_tp", "supports_quantization", "calibrated"
]

GPT2_STD = 0.02


@dataclass(frozen=True)
class ParameterInfo:
    """One row of the parameter table."""

    role: Role
    shape: tuple[int, ...]  # a matrix is (outputs, inputs)
    segments: tuple[int, ...]  # the rows of each part of a fused tensor, such as Q, K and V
    std: float = 0.0  # of the initial values. A block's matrix that is declared without one follows `model.init`
    head_size: int = 0  # the rows of each head, if the rows are attention's heads
    split: Split = "every"
    mup_width_mult: float = 1.0  # under muP, Adam's steps and a gain's first value are this many times smaller
    special_init: SpecialInit | None = None  # for initial values that are neither constant nor normal
    module_init: bool = False  # whether its initial values are those that its module's own __init__ gives it
    experts: int = 1  # whose matrices lie one above another in it
    active: int = 1  # how many of them a token uses
    sign_step: float = 0.0  # of a `balance`, which moves this far against its gradient's sign
    lora_targets: tuple[str, ...] = ()  # the name of each segment in `adapter.targets`
    adapter: bool = False  # whether it belongs to the adapter, and not to its base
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
        """The weight as the model holds it: packed on `device`, if it should be and is not yet."""
        if self.packing and weight.is_floating_point():
            return self.packing.pack(weight, device)
        return weight


class Declaration(NamedTuple):
    """It lasts on a parameter only until the model is given its weights, so all later readers use the table."""

    order: int  # the table lists parameters as they were declared
    info: ParameterInfo


_declarations = count()


def declare(weight: nn.Parameter, info: ParameterInfo, order: int | None = None) -> nn.Parameter:
    vars(weight)["declaration"] = Declaration(next(_declarations) if order is None else order, info)
    return weight


def declaration(weight: Tensor) -> Declaration:
    return vars(weight)["declaration"]


def parameter(role: Role, rows: int | tuple[int, ...], *columns: int, **info: Any) -> nn.Parameter:
    """An empty parameter with its row of the table. Several `rows` are segments, and `info` is of `ParameterInfo`."""
    segments = (rows,) if isinstance(rows, int) else rows
    shape = (sum(segments), *columns)
    return declare(nn.Parameter(torch.empty(shape)), ParameterInfo(role, shape, segments, **info))


def declared_parameters(module: nn.Module) -> dict[str, ParameterInfo]:
    """The table of a module that has just been built."""
    declarations = {name: declaration(weight) for name, weight in module.named_parameters()}
    return {name: declarations[name].info for name in sorted(declarations, key=lambda name: declarations[name].order)}


class Precision(NamedTuple):
    """How a training step computes, as far as the costs of a layer depend on it."""

    itemsize: int  # of weights and activations
    fp8: bool
    fused: bool  # by the Triton kernels, and not their references
    hopper_bf16: bool = False  # which is where the feed-forward's activation is fused, and SwiGLU keeps less


class Costs(NamedTuple):
    """What training a sublayer takes for each token, beside its matmuls, which the parameter table gives."""

    saved_bytes: float  # for the backward pass
    attention: tuple[int, int] | None = None  # the heads of its softmax attention, and their size
    scan_bytes: float = 0  # that a copy moves in the time of its scans, from `stoker bench scan` on an H100
    routed_elements: int = 0  # that go to other ranks under expert parallelism
    # These three are known only for a kind that is `calibrated`. For others, the cost model goes by `saved_bytes`.
    moved_bytes: float = 0  # by its kernels other than matmuls and attention
    gradient_bytes: float = 0  # that its backward pass holds at once
    more_kernels: int = 0  # that it launches, forward and backward, beyond a plain transformer's


class KernelLimit(NamedTuple):
    setting: str
    size: int
    most: int  # that the Triton kernels take


class ScaleFold(NamedTuple):
    """Where a scale on the inputs of a linear layer can be undone, for AWQ and SmoothQuant."""

    sources: tuple[str, ...] = ()  # the parameters whose last rows make those inputs; none: the norm before it
    shared_heads: tuple[int, int] | None = None  # the heads and their size, if several inputs come from each row
    power: float = 1.0  # a row is divided by the scale to this power
    tables: tuple[str, ...] = ()  # the parameters whose rows are added to what the sources make
    readers: tuple[str, ...] = ()  # the other matrices that have the same inputs


class Sublayer(nn.Module):
    """A mixer or a feed-forward. It is built from a `LayerSpec`, and called as `forward(x, context)`.

    x and the result are (batch, length, width), and the context is a `LayerContext`. The module owns weights and
    nothing else. It reaches other positions only through its context, because in generation one row of x holds the
    new tokens of many sequences.
    """

    # These hold for the `Linear` layers that it is built from, which are then swapped for others.
    supports_lora: ClassVar[bool] = False
    supports_fp8: ClassVar[bool] = False
    supports_quantization: ClassVar[bool] = False
    supports_tp: ClassVar[bool] = False  # built with a share of the heads or hidden units, it gives that share's sum
    supports_prefix: ClassVar[bool] = False
    calibrated: ClassVar[bool] = False  # whether the cost model was fitted to it, kernel by kernel
    # Whether the tests hold it to the contract on a GPU too: it reaches other positions through Stoker's kernels alone,
    # never waits for the device, and uses each weight once. Any other kind is treated as a plug-in (plugins.py).
    verified: ClassVar[bool] = False
    option_names: ClassVar[tuple[str, ...]] = ()  # the keys of `model.options` that it takes

    cache_shape: tuple[int, int] | None = None  # the vectors that the engine keeps for each token, and their size
    state_shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({})  # what it keeps for each sequence, in fp32
    rope_size: int = 0  # how much of a head turns, if it wants `context.rope`
    key_flops: int = 0  # in a token's forward pass, for each key that it sees
    state_flops: int = 0  # and for writing and reading its states

    @classmethod
    def derive_settings(cls, spec: "ModelSpec") -> dict[str, Any]:
        """Values for those of its settings that were left at 0, by their field of the spec."""
        return {}

    @classmethod
    def check_spec(cls, spec: "LayerSpec") -> None:
        """Raise ValueError if it cannot be built with these settings."""

    def kernel_limits(self) -> list[KernelLimit]:
        """Its sizes that the Triton kernels limit. This is called only where they run, so it may import them."""
        return []

    def training_costs(self, precision: Precision) -> Costs:
        """By default, a guess: the inputs and outputs of its matrices twice, and a few copies of its states."""
        matrices = [info for info in declared_parameters(self).values() if info.role == "matrix"]
        activations = 2 * sum(sum(info.shape) for info in matrices)
        states = 2 * sum(map(math.prod, self.state_shapes.values()))
        return Costs(precision.itemsize * activations + 4 * states)

    def scale_folds(self) -> dict[str, ScaleFold]:
        """By the names of its linear layers, from the first to the last."""
        return {}

    def place_buffers(self, device: torch.device) -> None:
        """Make its constant tensors, which a module that was built on the meta device lacks."""
