"""What an update rule declares and does, and the base classes of elementwise rules and of matrix rules.

Stoker's own rules are in `rules/`. `torch_optim.py` makes a rule of any `torch.optim.Optimizer` class.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stoker.checkpoint.storage import StoredTensors, TensorChunk
from stoker.kernels.overlap import on_side_stream
from stoker.model import ParameterInfo
from stoker.model.parameters import GPT2_STD
from stoker.optim.flat_buffers import FlatBuffers, FlatLayout, GroupSpec, ParamGroup

if TYPE_CHECKING:
    from stoker.optim.settings import OptimizerSettings


class UpdateCost(NamedTuple):
    """What a rule's update of the matrices costs beyond one pass of AdamW over them. The cost model reads it."""

    flops: float = 0  # for each weight, times the length of its matrix's shorter side
    bytes_moved: float = 0  # for each weight
    workspace_bytes: float = 0  # for each weight, at the update's peak
    launches: int = 0  # kernels in a step


class Placement(NamedTuple):
    device: torch.device  # where the model computes
    state_device: torch.device  # where the master weights and the state are, which with offload is the CPU
    dtype: torch.dtype  # for a rule's own matmuls


class StepInputs(NamedTuple):
    """The tensors have one element and are on the state's device, so that reading them need not wait for a GPU.

    In a step that is skipped, `lr_scale` is 0 and `grad_scale` is NaN.
    """

    lr_scale: Tensor  # the schedule's share of the peak rate
    step: Tensor  # counted from 1
    grad_scale: Tensor  # turns the gradient's sum into its clipped mean
    sum_over_shards: Callable[[Tensor], Tensor]  # adds up a row for each of the layout's parameters over all ranks


class Rule(ABC):
    """The class declares a rule's needs. An instance holds its state for the parameters that a layout gives it."""

    default_lr: ClassVar[float] = 0.0  # 0: the user has to set optimizer.lr
    finetune_lr_factor: ClassVar[float | None] = None  # its best rate for a trained model over AdamW's, if known
    tuned_settings: ClassVar[Mapping[str, Any]] = {}  # if the default recipe was tuned with this rule
    rate_settings: ClassVar[tuple[str, ...]] = ("lr",)  # the settings that hold its learning rates
    needs_whole_tensors: ClassVar[bool] = False
    supports_cuda_graph: ClassVar[bool] = False
    supports_offload: ClassVar[bool] = True
    supports_mup: ClassVar[bool] = False
    cost: ClassVar[UpdateCost] = UpdateCost()

    @classmethod
    def defaults(cls, settings: "OptimizerSettings") -> dict[str, Any]:
        """The values of the settings that the user leaves out."""
        return {"lr": cls.default_lr}

    @classmethod  # noqa: B027 (most rules have nothing to check)
    def check(cls, settings: "OptimizerSettings", sharded: bool) -> None:
        """Raise a StokerError if the rule cannot work so. With `sharded`, no rank updates all the parameters."""

    @classmethod
    def describe(cls, settings: "OptimizerSettings") -> str:
        """For the run's log, whatever the settings do not make plain."""
        return ""

    @classmethod
    @abstractmethod
    def group_specs(cls, info: ParameterInfo, settings: "OptimizerSettings") -> list[GroupSpec]:
        """One spec for a parameter, or one for each segment of a fused matrix. They may name another rule."""

    @classmethod
    @abstractmethod
    def state_bytes(cls, info: ParameterInfo, settings: "OptimizerSettings") -> int:
        """The size of the state for a parameter that this rule updates."""

    def __init__(self, settings: "OptimizerSettings", layout: FlatLayout, placement: Placement) -> None:
        self.settings = settings
        self.layout = layout
        self.placement = placement
        self.names = layout.names_of(type(self))
        self.groups = [group for group in layout.groups if group.spec.rule is type(self)]

    @abstractmethod
    def update(self, buffers: FlatBuffers, inputs: StepInputs) -> None:
        """Update the state, the master weights and the model's copy of them."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """The state under the names that it is stored by. Each name starts with that of its parameter."""

    @abstractmethod
    def state_chunks(self, with_replicated: bool = False) -> list[TensorChunk]:
        """The state as it is saved. That of a replicated shard is saved by another rank, but read by all."""

    def volatile_state(self) -> list[Tensor]:
        """The state that changes even in a step that is skipped."""
        return []

    def reset(self) -> None:
        for tensor in self.state_dict().values():
            tensor.zero_()

    def restore(self, stored: StoredTensors) -> None:
        for chunk in self.state_chunks(with_replicated=True):
            stored.load_into(chunk)


class ElementwiseRule(Rule):
    """A rule whose state has a value for each weight, so that each rank updates its own shards."""

    state_names: ClassVar[tuple[str, ...]]
    scales_embedding_lr: ClassVar[bool] = True  # if its steps have a fixed size, larger weights need a larger rate

    @classmethod
    def group_specs(cls, info: ParameterInfo, settings: "OptimizerSettings") -> list[GroupSpec]:
        return [cls.spec_for(info, settings.lr, settings.weight_decay)]

    @classmethod
    def spec_for(cls, info: ParameterInfo, lr: float, weight_decay: float, vector_lr: float | None = None) -> GroupSpec:
        """Norm weights and biases do not decay, and may have a rate of their own."""
        if info.sign_step:
            return GroupSpec(cls, info.sign_step, 0.0, by_sign=True)
        if not decays(info):
            return GroupSpec(cls, (vector_lr or lr) / info.mup_width_mult, 0.0)
        if info.role == "embedding" and cls.scales_embedding_lr:
            return GroupSpec(cls, lr * info.std / GPT2_STD, lr * weight_decay)
        return GroupSpec(cls, lr / info.mup_width_mult, lr * weight_decay)

    @classmethod
    def state_bytes(cls, info: ParameterInfo, settings: "OptimizerSettings") -> int:
        return 4 * len(cls.state_names) * info.size

    def __init__(self, settings: "OptimizerSettings", layout: FlatLayout, placement: Placement) -> None:
        super().__init__(settings, layout, placement)
        size, device = layout.elementwise_end, placement.state_device
        self.flat_state = {kind: torch.zeros(size, device=device) for kind in self.state_names}
        self.state = {kind: layout.views(flat) for kind, flat in self.flat_state.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {f"{name}.{kind}": views[name] for kind, views in self.state.items() for name in self.names}

    def state_chunks(self, with_replicated: bool = False) -> list[TensorChunk]:
        chunks: list[TensorChunk] = []
        for name in self.names:
            shard = self.layout.shards[name]
            if with_replicated or not shard.replicated:
                for kind, views in self.state.items():
                    chunks += shard.chunks(f"{name}.{kind}", views[name])
        return chunks

    def reset(self) -> None:
        for flat in self.flat_state.values():
            flat.zero_()


class MatrixRule(Rule):
    """A rule that turns a batch of whole gradient matrices into the directions in which their weights move."""

    needs_whole_tensors = True
    weight_shaped_state: ClassVar[tuple[str, ...]]  # stored in the parameter's shape; other state is stored flat
    # Five Newton-Schulz rounds of three matmuls, which hold a few copies of a group.
    cost = UpdateCost(flops=25, bytes_moved=80, workspace_bytes=5, launches=120)

    @classmethod
    @abstractmethod
    def state_sizes(cls, rows: int, columns: int, settings: "OptimizerSettings") -> dict[str, int]:
        """The floats in each kind of state, for one matrix."""

    @abstractmethod
    def direction(self, grad: Tensor, state: Mapping[str, Tensor], inputs: StepInputs) -> Tensor:
        """grad: (matrices, rows, columns), before `inputs.grad_scale`. `state` has flat buffers, and is advanced."""

    @classmethod
    def _sizes_of(cls, info: ParameterInfo, settings: "OptimizerSettings") -> Counter[str]:
        sizes: Counter[str] = Counter()
        for spec in cls.group_specs(info, settings):
            assert spec.matrix
            sizes.update(cls.state_sizes(*spec.matrix, settings))
        return sizes

    @classmethod
    def state_bytes(cls, info: ParameterInfo, settings: "OptimizerSettings") -> int:
        return 4 * cls._sizes_of(info, settings).total()

    def __init__(self, settings: "OptimizerSettings", layout: FlatLayout, placement: Placement) -> None:
        """Each kind of state is one flat buffer, which is seen both by parameter and by group."""
        super().__init__(settings, layout, placement)
        self.expert_rank = 0  # if these are one rank's experts, their state is stored after that of the earlier ranks
        sizes: dict[str, dict[str, int]] = defaultdict(dict)  # by kind, then by name in the order of the buffers
        for name in sorted(self.names, key=lambda name: layout.spans[name].start):
            for kind, size in self._sizes_of(layout.table[name], settings).items():
                sizes[kind][name] = size

        self._state_by_name: dict[str, Tensor] = {}
        self._state_by_group: list[dict[str, Tensor]] = [{} for _ in self.groups]
        for kind, by_name in sizes.items():
            flat = torch.zeros(sum(by_name.values()), device=placement.state_device)
            for name, values in zip(by_name, flat.split(list(by_name.values())), strict=True):
                shape = layout.table[name].shape if kind in self.weight_shaped_state else (-1,)
                self._state_by_name[f"{name}.{kind}"] = values.view(shape)
            by_group = [self._group_size(group, kind) for group in self.groups]
            for state, values in zip(self._state_by_group, flat.split(by_group), strict=True):
                state[kind] = values

    def _group_size(self, group: ParamGroup, kind: str) -> int:
        assert group.spec.matrix
        matrices = (group.span.stop - group.span.start) // math.prod(group.spec.matrix)
        return matrices * self.state_sizes(*group.spec.matrix, self.settings)[kind]

    def state_dict(self) -> dict[str, Tensor]:
        return self._state_by_name

    def state_chunks(self, with_replicated: bool = False) -> list[TensorChunk]:
        chunks = []
        for name, tensor in self._state_by_name.items():
            offsets = (self.expert_rank * len(tensor),) + (0,) * (tensor.ndim - 1)
            chunks.append(TensorChunk(name, offsets, tensor))
        return chunks

    def group_direction(self, index: int, grad: Tensor, inputs: StepInputs) -> Tensor:
        """The flat direction of `groups[index]`, from its flat gradient."""
        shape = self.groups[index].spec.matrix
        assert shape
        matrices = grad.to(self.placement.state_device).view(-1, *shape)
        return self.direction(matrices, self._state_by_group[index], inputs).flatten()

    def update(self, buffers: FlatBuffers, inputs: StepInputs) -> None:
        def update_group(index: int, group: ParamGroup, inputs: StepInputs) -> None:
            direction = self.group_direction(index, buffers.grad[group.span], inputs)
            buffers.descend(group.span, direction, inputs.lr_scale, group.spec.lr, group.spec.weight_decay)

        for index, group in enumerate(self.groups):
            on_side_stream(
                update_group, index, group, inputs
            )  # as arguments, the inputs live until the side stream is done


def decays(info: ParameterInfo) -> bool:
    return info.role not in ("gain", "bias")
