"""The state of Muon or Shampoo for some whole matrices, and the directions that it gives."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from stoker import kernels
from stoker.model import ParameterInfo
from stoker.optim import shampoo
from stoker.optim.layout import Group, Layout, by_matrix, matrix_rules
from stoker.optim.muon import normuon_scale, orthogonalize
from stoker.optim.settings import OptimizerSettings

_FIRST_MOMENTUM = 0.85


def state_sizes(matrix: tuple[int, int] | None, settings: OptimizerSettings) -> dict[str, int]:
    assert matrix
    if settings.kind == "shampoo":
        return shampoo.state_sizes(*matrix, settings)
    return {"mean": math.prod(matrix)} | ({"neurons": max(matrix)} if settings.even_neurons else {})


class Matrices:
    """Serves the matrices in `layout`. The state is on `home`, and Muon iterates on `device` in `dtype`."""

    def __init__(
        self,
        table: Mapping[str, ParameterInfo],
        layout: Layout,
        settings: OptimizerSettings,
        home: torch.device,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._settings, self._home, self._device, self._dtype = settings, home, device, dtype
        self.groups = [group for group in layout.groups if group.rule.matrix]
        sizes: dict[str, Counter[str]] = defaultdict(Counter)  # by kind of state, then by name in the layout's order
        for name in (name for name in layout.spans if by_matrix(table[name], settings)):
            for rule in matrix_rules(table[name], settings):
                for kind, size in state_sizes(rule.matrix, settings).items():
                    sizes[kind][name] += size

        self.moments: dict[str, Tensor] = {}
        self._states: list[dict[str, Tensor]] = [{} for _ in self.groups]
        for kind, by_name in sizes.items():
            flat = torch.zeros(by_name.total(), device=home)
            for name, moment in zip(by_name, flat.split(list(by_name.values())), strict=True):
                self.moments[f"{name}.{kind}"] = moment.view(table[name].shape if kind in ("mean", "square") else -1)
            by_group = [_count(group) * state_sizes(group.rule.matrix, settings)[kind] for group in self.groups]
            for state, moment in zip(self._states, flat.split(by_group), strict=True):
                state[kind] = moment

    def direction(self, index: int, grad: Tensor, scale: Tensor, step: Tensor) -> Tensor:
        """For `groups[index]`, from its flat gradient times `scale`.

        A `scale` of NaN leaves the state alone, but for the sizes of the neurons, which follow the momentum.
        """
        settings, state, shape = self._settings, self._states[index], self.groups[index].rule.matrix or ()
        grad = grad.to(self._home)
        if settings.kind == "shampoo":  # finding roots waits for the device anyway
            if scale.isnan():
                return torch.zeros_like(grad)
            return shampoo.direction((grad * scale).view(-1, *shape), state, int(step), settings).flatten()
        last, warmup = settings.momentum, settings.momentum_warmup
        beta = last - max(0, last - _FIRST_MOMENTUM) * (1 - step / max(1, warmup)).clamp(min=0)
        direction = torch.empty_like(grad, dtype=self._dtype)
        kernels.muon_momentum(direction, grad, state["mean"], scale, beta)
        direction = orthogonalize(direction.to(self._device).view(-1, *shape), settings.polar_express).to(self._home)
        return (normuon_scale(direction, state["neurons"]) if settings.even_neurons else direction).flatten()


def _count(group: Group) -> int:
    return (group.span.stop - group.span.start) // math.prod(group.rule.matrix or ())
