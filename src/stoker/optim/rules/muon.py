"""Muon (Jordan et al. 2024): each matrix moves along its orthogonalised momentum. AdamW updates all else."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from stoker.kernels import matmul, muon_momentum, normalize_matrices, normuon_scale
from stoker.model import ParameterInfo
from stoker.optim.flat_buffers import GroupSpec
from stoker.optim.rule import MatrixRule, StepInputs
from stoker.optim.rules.adamw import AdamW
from stoker.optim.settings import OptimizerSettings
from stoker.registry import register

_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# Each is the best quintic for the range that the one before leaves (Amsel et al. 2025). They allow for rounding.
_POLAR_EXPRESS = [
    (8.15655, -22.48329, 15.87877),
    (4.04293, -2.80892, 0.50002),
    (3.89167, -2.77248, 0.50606),
    (3.28575, -2.36813, 0.46449),
    (2.34654, -1.70978, 0.42324),
]
_FIRST_MOMENTUM = 0.85


@register("optimizer", "muon")
class Muon(MatrixRule):
    default_lr = 0.02
    finetune_lr_factor = 5
    tuned_settings: ClassVar[Mapping[str, Any]] = {
        "lr": 0.03,
        "adamw_lr": 4e-3,
        "gain_lr": 0.016,
        "betas": [0.8, 0.99],
        "momentum_warmup": 300,
        "polar_express": True,
        "split_heads": True,
        "even_neurons": True,
    }
    rate_settings = ("lr", "adamw_lr", "gain_lr")
    weight_shaped_state = ("mean",)
    supports_cuda_graph = True
    supports_mup = True

    @classmethod
    def group_specs(cls, info: ParameterInfo, settings: OptimizerSettings) -> list[GroupSpec]:
        if info.role != "matrix":
            decay = settings.weight_decay if settings.adamw_decay is None else settings.adamw_decay
            return [AdamW.spec_for(info, settings.adamw_lr, decay, settings.gain_lr)]
        lr, segments, columns = settings.lr, info.segments, info.shape[1]
        if settings.split_heads and info.head_size:
            segments = (info.head_size,) * (info.shape[0] // info.head_size)
            lr /= math.sqrt(info.mup_width_mult)  # a head keeps its number of rows as its inputs grow
        decay = settings.lr * settings.weight_decay
        return [GroupSpec(cls, lr * math.sqrt(max(1, rows / columns)), decay, (rows, columns)) for rows in segments]

    @classmethod
    def state_sizes(cls, rows: int, columns: int, settings: OptimizerSettings) -> dict[str, int]:
        sizes = {"mean": rows * columns}
        if settings.even_neurons:
            sizes["neurons"] = max(rows, columns)
        return sizes

    def volatile_state(self) -> list[Tensor]:
        """A skipped step has a direction of zero, and NorMuon's running means still follow it."""
        return [tensor for name, tensor in self.state_dict().items() if name.endswith(".neurons")]

    def direction(self, grad: Tensor, state: Mapping[str, Tensor], inputs: StepInputs) -> Tensor:
        settings, placement = self.settings, self.placement
        warmup_left = (1 - inputs.step / max(1, settings.momentum_warmup)).clamp(min=0)
        beta = settings.momentum - max(0, settings.momentum - _FIRST_MOMENTUM) * warmup_left
        direction = torch.empty_like(grad, dtype=placement.dtype)
        muon_momentum(direction.view(-1), grad.view(-1), state["mean"], inputs.grad_scale, beta)
        # The iteration runs on the model's device even when the state is offloaded.
        direction = orthogonalize(direction.to(placement.device), settings.polar_express).to(placement.state_device)
        return normuon_scale(direction, state["neurons"]) if settings.even_neurons else direction


def orthogonalize(x: Tensor, polar_express: bool = False) -> Tensor:
    """Bring the singular values of each matrix in x: (count, rows, columns) near 1.

    This is the quintic Newton-Schulz iteration X ← (a + b G + c G²) X, where G is
    the Gram matrix of the shorter side. It is stable in bf16.
    """
    tall = x.shape[1] > x.shape[2]
    x = normalize_matrices(x, margin=1.02 if polar_express else 1.0)
    for a, b, c in _POLAR_EXPRESS if polar_express else _NEWTON_SCHULZ:
        gram = matmul(x.mT, x) if tall else matmul(x, x.mT)
        factor = matmul(gram, gram, gram, alpha=c, beta=b)
        x = matmul(x, factor, x, beta=a) if tall else matmul(factor, x, x, beta=a)
    return x
