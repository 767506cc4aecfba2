"""The residual stream's additions, each fused with its dropout and with the norm that follows it."""

from typing import Any

from torch import Tensor, nn

from stoker import kernels
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import parameter


class Add(nn.Module):
    """Adds the previous sublayer's output to the residual, through dropout. An `x` of None is already in it.

    `salt` tells its dropout masks from those of the model's other additions.
    """

    def __init__(self, spec: ModelSpec | LayerSpec, salt: int) -> None:
        super().__init__()
        self.width, self.dropout, self.salt = spec.width, spec.dropout, salt
        self.tp_rank, self.tp_size = 0, 1

    def set_tp_rank(self, rank: int, size: int) -> None:
        """Between sublayers, a tensor-parallel rank holds one run of the flattened batch's tokens."""
        self.tp_rank, self.tp_size = rank, size

    def _dropout_options(self, seeds: Tensor | None) -> dict[str, Any]:
        if not (self.training and self.dropout):
            return {}
        if seeds is not None and self.tp_size > 1:
            seeds = seeds.reshape(self.tp_size, len(seeds), -1)[self.tp_rank]
        return {"dropout": self.dropout, "keys": seeds, "salt": self.salt}

    def add(self, x: Tensor | None, residual: Tensor | None, dropout_seeds: Tensor | None) -> Tensor:
        if x is None:
            assert residual is not None
            return residual
        if options := self._dropout_options(dropout_seeds):
            return kernels.add_norm(x, residual, x.new_ones(self.width), **options)[1]
        return x if residual is None else x + residual


class AddNorm(Add):
    """Adds, and normalises the sum in the same pass. Returns the normalised sum and the sum."""

    def __init__(self, spec: ModelSpec | LayerSpec, salt: int) -> None:
        super().__init__(spec, salt)
        self.center, self.eps = spec.norm == "layernorm", spec.norm_eps
        self.weight = parameter("gain", spec.width)
        self.bias = parameter("bias", spec.width) if spec.bias and self.center else None

    def forward(self, x: Tensor | None, residual: Tensor | None, dropout_seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        if x is None:
            assert residual is not None
            return kernels.add_norm(residual, None, self.weight, self.bias, center=self.center, eps=self.eps)
        options = self._dropout_options(dropout_seeds)
        return kernels.add_norm(x, residual, self.weight, self.bias, center=self.center, eps=self.eps, **options)
