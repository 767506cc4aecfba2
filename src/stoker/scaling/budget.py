"""Spending a budget, and what a run costs with its saves and failures.

The size, the tokens and the devices depend on each other, so they are found by iteration.
"""

import math
from dataclasses import dataclass

from stoker.cost_model import shapes, step_time
from stoker.cost_model.workload import Workload
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.messages import count
from stoker.model import flops_per_token, parameter_count
from stoker.parallel.settings import MAX_DEVICES
from stoker.report.words import duration
from stoker.scaling.design import Design, Designer
from stoker.scaling.laws import AdjustedLaw
from stoker.training.callbacks.checkpoint import daly_interval

FAILURE_TIME = 16384 * 54 * 86400 / 419  # of one GPU: Llama 3's training had 419 in 54 days (Grattafiori et al. 2024)
_RESTART = 300.0  # seconds
_HOLDING, _WRITING = 10e9, 1e9  # bytes each second: from a card to its host, and from a node to the disk
_DRAW, _SERVER, _BUILDING = 0.85, 1.4, 1.2  # a card's share of its rated power; the rest of its server; cooling


@dataclass(frozen=True)
class CostEstimate:
    """From the time of the steps to that of the whole run, and to dollars and kWh."""

    work: Workload
    card: Card
    failure_time: float  # of one device

    @property
    def between_failures(self) -> float:
        return self.failure_time / self.work.parallel.devices

    @property
    def _saved_bytes(self) -> float:
        """By each device."""
        return (4 + self.work.held.moment_bytes) * parameter_count(self.work.spec) / self.work.parallel.devices

    @property
    def _pause_seconds(self) -> float:
        return 0.1 + self._saved_bytes / _HOLDING

    @property
    def interval(self) -> float:
        """As the trainer chooses it. A save is written in the background, and has to end before the next."""
        writing = self._saved_bytes * min(self.card.node, self.work.parallel.devices) / _WRITING
        return max(daly_interval(self._pause_seconds, self.between_failures), 2 * writing, 30.0)

    @property
    def overhead_factor(self) -> float:
        """The run's time over that of its steps. A failure loses half an interval and a restart."""
        return 1 + self._pause_seconds / self.interval + (self.interval / 2 + _RESTART) / self.between_failures

    def dollars(self, hours: float) -> float:
        return hours * self.work.parallel.devices * self.card.price

    def kwh(self, hours: float) -> float:
        return hours * self.work.parallel.devices * self.card.watts * _DRAW * _SERVER * _BUILDING / 1000

    def assumptions(self) -> list[str]:
        card = self.card
        links = ""
        if self.work.parallel.devices > 1:
            within, beyond = card.link / 1e9, card.network / 1e9
            links = f" Links carry {within:g} GB/s in a node of {card.node}, and {beyond:g} beyond."
        return [
            f"A device costs ${card.price:g} an hour (--price), and draws {_DRAW:.0%} of {card.watts:g} W. Its server "
            f"adds {_SERVER - 1:.0%}, and the building {_BUILDING - 1:.0%}.{links}",
            f"A device fails once in {self.failure_time / 3600:,.0f} hours (checkpoint.failure_time), and a restart "
            f"takes {duration(_RESTART)}. Preparing data, start-up and validation are not counted.",
        ]


MAX_SECONDS = 30 * 86400  # seconds; unless the user says how many, devices are added until the run is no longer
_ITERATIONS = 3


@dataclass(frozen=True)
class Budget:
    """At most one is given."""

    tokens: float | None = None
    flops: float | None = None
    device_seconds: float | None = None


@dataclass(frozen=True)
class Allocation:
    design: Design
    tokens: int
    notes: list[str]


@dataclass(frozen=True)
class BudgetSolver:
    """Finds the model, the tokens and the layout that a budget pays for."""

    designer: Designer
    adjusted_law: AdjustedLaw
    budget: Budget
    devices: int | None
    failure_time: float

    def rate(self, design: Design) -> float:
        """Tokens each second, with the saves and the failures."""
        card = self.designer.card
        cost = CostEstimate(design.work, card, self.failure_time)
        return step_time.tokens_per_second(design.work, card) / cost.overhead_factor

    def _tokens(self, design: Design, rate: float) -> float:
        """`rate` is one device's."""
        budget = self.budget
        if budget.device_seconds:
            return budget.device_seconds * rate
        if budget.flops:
            return budget.flops / flops_per_token(design.work.spec)
        return budget.tokens or self.adjusted_law.tokens_for(design.active)

    def _peak_rate(self, draft: Design) -> float:
        """A rate that no layout reaches."""
        card = self.designer.card
        return card.flops * card.sustained * (2 if draft.work.fp8 else 1) / flops_per_token(draft.work.spec)

    def _allocate(self, design: Design, notes: list[str]) -> Allocation:
        tokens = self._tokens(design, self.rate(design) / design.work.parallel.devices)
        step = design.work.step_tokens
        if tokens < step and not self.budget.tokens:
            raise StokerError(
                f"The budget buys {count(tokens)} tokens for {count(design.parameters)} parameters, less than one step "
                f"of {count(step)}. Raise it, or choose a smaller model or train.batch_size."
            )
        return Allocation(design, max(step, round(tokens)), notes)

    def _lay_out(self, draft: Design) -> Design | None:
        if self.devices:
            return self.designer.with_layout(draft, self.devices)
        peak_rate = self._peak_rate(draft)
        seconds = self._tokens(draft, peak_rate) / peak_rate
        found = None
        least = min(MAX_DEVICES, max(1, seconds / MAX_SECONDS))
        for power in range(math.ceil(math.log2(least)), MAX_DEVICES.bit_length()):
            if design := self.designer.with_layout(draft, 2**power):
                found, rate = design, self.rate(design)
                if self._tokens(design, rate / 2**power) / rate <= MAX_SECONDS:
                    break
        return found

    def for_model(self, size: float | None) -> Allocation:
        """The model is the user's: `size` parameters, or else that of the preset and the settings."""
        draft = self.designer.draft(size, self.budget.tokens or 20 * (size or 1e8))
        draft = self.designer.draft(size, self._tokens(draft, 0.7 * self._peak_rate(draft)))
        design = self._lay_out(draft) or self.designer.with_layout(draft, self.devices or 1, self.designer.fused)
        if not design:
            raise self.designer.refusal(draft, self.devices or 1)
        return self._allocate(design, [])

    def optimal(self) -> Allocation:
        """The model that the law favours for the budget, or the largest that fits."""
        budget, card = self.budget, self.designer.card
        flops = budget.flops or (budget.device_seconds or 0) * card.flops * card.sustained / 2
        for _ in range(1 if budget.tokens else _ITERATIONS):
            size = self.adjusted_law.size_for(budget.tokens) if budget.tokens else self.adjusted_law.size_within(flops)
            size = min(max(size, shapes.SMALLEST), shapes.LARGEST)
            tokens, notes = budget.tokens or flops / (6 * size), []
            draft = self.designer.draft(size, tokens)
            design = self._lay_out(draft)
            if design is None:
                notes = [f"The best size, {count(size)}, does not fit, so this is the largest that does. Add --gpus."]
                design = self.designer.largest(size, tokens / size, self.devices or 1)
            if design is None:
                raise self.designer.refusal(draft, self.devices or 1)
            allocation = self._allocate(design, notes)
            flops = 6 * design.active * allocation.tokens
        return allocation
