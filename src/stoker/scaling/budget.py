"""Spending a budget: the size, the tokens and the devices depend on each other, so they are found in turns."""

import math
from dataclasses import dataclass

from stoker.cost_model import shapes, step_time
from stoker.errors import StokerError
from stoker.messages import count
from stoker.model import flops_per_token
from stoker.parallel.settings import MOST_DEVICES
from stoker.scaling.cost import CostEstimate
from stoker.scaling.design import Design, Designer
from stoker.scaling.law import AdjustedLaw

LONGEST = 30 * 86400  # seconds; unless the user says how many, devices are added until the run is no longer
_TURNS = 3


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
    designer: Designer
    outlook: AdjustedLaw
    budget: Budget
    devices: int | None
    failure_time: float

    def rate(self, design: Design) -> float:
        """Tokens each second, with the saves and the failures."""
        card = self.designer.card
        return (
            step_time.tokens_per_second(design.work, card) / CostEstimate(design.work, card, self.failure_time).stretch
        )

    def _tokens(self, design: Design, rate: float) -> float:
        """`rate` is one device's."""
        budget = self.budget
        if budget.device_seconds:
            return budget.device_seconds * rate
        if budget.flops:
            return budget.flops / flops_per_token(design.work.spec)
        return budget.tokens or self.outlook.tokens_for(design.active)

    def _guess(self, draft: Design) -> float:
        """A rate that no layout reaches."""
        card = self.designer.card
        return card.flops * card.sustained * (1 + draft.work.fp8) / flops_per_token(draft.work.spec)

    def _purchase(self, design: Design, notes: list[str]) -> Allocation:
        tokens, step = self._tokens(design, self.rate(design) / design.work.parallel.devices), design.work.step_tokens
        if tokens < step and not self.budget.tokens:
            raise StokerError(
                f"The budget buys {count(tokens)} tokens for {count(design.parameters)} parameters, less than one step "
                f"of {count(step)}. Raise it, or choose a smaller model or train.batch_size."
            )
        return Allocation(design, max(step, round(tokens)), notes)

    def _lay_out(self, draft: Design) -> Design | None:
        if self.devices:
            return self.designer.lay_out(draft, self.devices)
        seconds, found = self._tokens(draft, guess := self._guess(draft)) / guess, None
        least = min(MOST_DEVICES, max(1, seconds / LONGEST))
        for power in range(math.ceil(math.log2(least)), MOST_DEVICES.bit_length()):
            if design := self.designer.lay_out(draft, 2**power):
                found, rate = design, self.rate(design)
                if self._tokens(design, rate / 2**power) / rate <= LONGEST:
                    break
        return found

    def given(self, size: float | None) -> Allocation:
        """The model is the user's: `size` parameters, or else that of the preset and the settings."""
        draft = self.designer.draft(size, self.budget.tokens or 20 * (size or 1e8))
        draft = self.designer.draft(size, self._tokens(draft, 0.7 * self._guess(draft)))
        design = self._lay_out(draft) or self.designer.lay_out(draft, self.devices or 1, self.designer.fused)
        if not design:
            raise self.designer.refusal(draft, self.devices or 1)
        return self._purchase(design, [])

    def chosen(self) -> Allocation:
        budget, card = self.budget, self.designer.card
        flops = budget.flops or (budget.device_seconds or 0) * card.flops * card.sustained / 2
        for _ in range(1 if budget.tokens else _TURNS):
            size = self.outlook.size_for(budget.tokens) if budget.tokens else self.outlook.size_within(flops)
            size = min(max(size, shapes.SMALLEST), shapes.LARGEST)
            tokens, notes = budget.tokens or flops / (6 * size), []
            if not (design := self._lay_out(draft := self.designer.draft(size, tokens))):
                notes = [f"The best size, {count(size)}, does not fit, so this is the largest that does. Add --gpus."]
                if not (design := self.designer.largest(size, tokens / size, self.devices or 1)):
                    raise self.designer.refusal(draft, self.devices or 1)
            purchase = self._purchase(design, notes)
            flops = 6 * design.active * purchase.tokens
        return purchase
