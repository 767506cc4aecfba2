"""Each parameter's update rule, and an order in a flat buffer that makes neighbours of those that share one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from stoker.model.parameters import GPT2_STD, ParameterInfo
from stoker.optim.parts import Part
from stoker.optim.settings import OptimizerSettings

_ALIGNMENT = 64  # elements; every tensor starts where wide loads and tensor cores want it


@dataclass(frozen=True)
class Rule:
    lr: float
    shrink: float  # the share of a weight that decays in one step at the peak rate
    matrix: tuple[int, int] | None = None  # the shape that Muon or Shampoo works on
    by_sign: bool = False  # for the experts' balance (Wang et al. 2024), whose gradient is their excess load


@dataclass(frozen=True)
class Group:
    rule: Rule
    span: slice


def by_matrix(info: ParameterInfo, settings: OptimizerSettings) -> bool:
    """Whether the update needs the whole matrix at once."""
    return info.role == "matrix" and settings.kind in ("muon", "shampoo")


def elementwise_rule(info: ParameterInfo, settings: OptimizerSettings) -> Rule:
    if info.sign_step:
        return Rule(info.sign_step, 0.0, by_sign=True)
    lr, decay = settings.lr, settings.weight_decay
    if settings.kind == "muon":
        lr, decay = settings.adamw_lr, decay if settings.adamw_decay is None else settings.adamw_decay
    if info.role in ("gain", "bias"):
        return Rule(((settings.kind == "muon" and settings.gain_lr) or lr) / info.mup_width_mult, 0.0)
    # Adam's steps have a fixed size, so an embedding that starts larger needs larger ones. LAMB sees to that itself.
    larger = info.role == "embedding" and settings.kind != "lamb"
    return Rule(lr * info.std / GPT2_STD if larger else lr / info.mup_width_mult, lr * decay)


def matrix_rules(info: ParameterInfo, settings: OptimizerSettings) -> list[Rule]:
    """One for each segment of a fused matrix."""
    segments, columns, muon = info.segments, info.shape[1], settings.kind == "muon"
    lr, shrink = settings.lr, settings.lr * settings.weight_decay
    if muon and settings.split_heads and info.head_size:
        segments = (info.head_size,) * (info.shape[0] // info.head_size)
        lr /= math.sqrt(info.mup_width_mult)  # a head's rows stay as many as its inputs grow
    return [Rule(lr * math.sqrt(max(1, rows / columns)) ** muon, shrink, (rows, columns)) for rows in segments]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Layout:
    """Twins lie first, then what is updated by element, then matrices. Whole matrices of one shape form batches."""

    def __init__(
        self, table: Mapping[str, ParameterInfo], parts: Mapping[str, Part], settings: OptimizerSettings
    ) -> None:
        def runs(name: str) -> list[tuple[Rule, int]]:
            if not by_matrix(table[name], settings):
                return [(elementwise_rule(table[name], settings), math.prod(parts[name].shape))]
            rules = matrix_rules(table[name], settings)
            if parts[name] == Part.whole(table[name]):
                return [(rule, math.prod(rule.matrix or ())) for rule in rules]
            return [(rules[0], math.prod(parts[name].shape))]  # only its place matters: see `ShardedOptimizer`

        def order(name: str) -> tuple[object, ...]:
            rules = [rule for rule, _ in runs(name)]
            return not parts[name].twin, rules[0].matrix or (), rules[0].lr, rules[0].shrink, len(set(rules))

        self._shapes = {name: part.shape for name, part in parts.items()}
        self.spans: dict[str, slice] = {}
        self.groups: list[Group] = []
        self.size = self.twins_end = self.elementwise_end = 0
        for name in sorted(parts, key=order):
            at = _aligned(self.size)
            self.spans[name] = slice(at, at + math.prod(self._shapes[name]))
            for rule, size in runs(name):
                self._add(Group(rule, slice(at, at + size)))
                self.size = at = at + size
            if parts[name].twin:
                self.twins_end = _aligned(at)
            if not by_matrix(table[name], settings):
                self.elementwise_end = at
        self.size = _aligned(self.size)
        self.gaps = [slice(span.stop, _aligned(span.stop)) for span in self.spans.values() if span.stop % _ALIGNMENT]

    def _add(self, group: Group) -> None:
        last = self.groups[-1] if self.groups else None
        # Padding stays zero under AdamW, but a batch of matrices cannot have gaps.
        if last and last.rule == group.rule and (group.rule.matrix is None or group.span.start == last.span.stop):
            self.groups[-1] = replace(last, span=slice(last.span.start, group.span.stop))
        else:
            self.groups.append(group)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """The parameters that `flat` is long enough for."""
        spans = ((name, self.spans[name], shape) for name, shape in self._shapes.items())
        return {name: flat[span].view(shape) for name, span, shape in spans if span.stop <= len(flat)}
