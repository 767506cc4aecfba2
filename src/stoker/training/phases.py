"""The phases of a run, between which the objective or the attention window changes."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from stoker.model import ForwardContext
from stoker.optim import Schedule
from stoker.training.objective import Objective


class Form(NamedTuple):
    """All that differs about the step from one phase to the next."""

    max_window: int = 0  # 0: the model's own
    objective_phase: int = 0


class Phases:
    """Iterating gives their numbers. `Plan.phase_of` says which one a step is in."""

    def __init__(self, schedule: Schedule, objective: Objective) -> None:
        self._schedule = schedule
        self._objective = objective
        self.form = Form()  # of the next step

    @property
    def starts(self) -> list[float]:
        """The shares of the run at which the phases after the first begin."""
        starts = set(self._objective.phase_starts)
        if self._schedule.first_window:
            starts.add(self._schedule.window_share)
        return sorted(starts)

    def __len__(self) -> int:
        return len(self.starts) + 1

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def enter(self, phase: int) -> None:
        self.take_form(self._form_of(phase))

    def take_form(self, form: Form) -> None:
        self.form = form
        self._objective.set_phase(form.objective_phase)

    def _form_of(self, phase: int) -> Form:
        start = self.starts[phase - 1] if phase else -math.inf
        max_window = self._schedule.first_window if start < self._schedule.window_share else None
        return Form(max_window or 0, bisect_right(self._objective.phase_starts, start))

    def all_forms(self) -> list[Form]:
        """Return each window with each of the objective's phases, since an odd batch may take another phase's loss."""
        windows = dict.fromkeys(self._form_of(phase).max_window for phase in self)
        return [Form(*pair) for pair in product(windows, range(len(self._objective.phase_starts) + 1))]

    @property
    def graph_form(self) -> Hashable:
        """What chooses the next step's CUDA graph, beside the shapes of its inputs."""
        return self.form.max_window if self._objective.phases_differ_in_shape else self.form

    def with_window(self, context: ForwardContext) -> ForwardContext:
        return replace(context, max_window=self.form.max_window) if self.form.max_window else context
