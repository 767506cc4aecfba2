"""Keeps a run to its time budget, by revising the number of its remaining steps from the time that it really spends."""

import math

from stoker.registry import register
from stoker.training.budget import TIME_TARGET, Budget
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.trainer import Trainer

_TOLERANCE = 0.005  # of the budget: a plan that ends this near the target stays
_FEWEST_REVIEWS = 16  # in a run; they come closer together at its start and its end
_MOST_REVIEWS = 200
_PATIENCE = 1.5  # a review also comes when the steps before it have taken this many times as long as they should
_MOST_SLOWDOWN = 4.0  # that one review believes, so that a single stall does not end the run
_LEAST_PAUSE = 0.05  # of the budget


@register("callback", "pacing")
class Pacing(Callback):
    """All ranks decide from the main rank's clock, and a revision is in run.json before any step follows it."""

    order = 15  # before the callbacks that go by the plan

    @staticmethod
    def applies(run: RunContext) -> bool:
        return bool(run.plan.step_seconds)

    def __init__(self, run: RunContext) -> None:
        assert run.settings.train.time
        self._run = run
        self._plan = run.plan
        self._budget = run.settings.train.time
        self._limit = run.epochs.limit()
        self._last_review = (0, 0.0)  # its step and the training time by then
        self._next_review = (0, math.inf)  # it comes with whichever of the two is reached first

    def on_train_start(self, trainer: Trainer) -> None:
        (spent,), *_ = trainer.dist.gather([trainer.state.train_seconds])
        self._schedule_review(trainer.state.step, spent)

    def on_step_end(self, record: StepRecord) -> None:
        self._plan.reached = max(self._plan.reached, record.step)

    def _is_due(self, step: int, seconds: float) -> bool:
        next_step, deadline = self._next_review
        return self._plan.reached <= step < self._plan.steps and (step >= next_step or seconds >= deadline)

    def should_sync(self, step: int) -> bool:
        return self._run.dist.is_main and self._is_due(step, self._run.trainer.seconds_so_far())

    def on_sync(self, trainer: Trainer) -> None:
        step = trainer.state.step
        (spent,), *_ = trainer.dist.gather([trainer.state.train_seconds])
        if self._is_due(step, spent):
            pause = self._pause(step, spent)
            if pause:
                spent -= pause
                trainer.state.train_seconds = spent
            self._measure_speed(step, spent)
            self._review(step, spent)
            self._schedule_review(step, spent)

    def _seconds_between(self, first: int, last: int) -> float:
        return self._plan.seconds_between(first, last, self._run.trainer.phases.starts, self._run.settings.train)

    def _pause(self, step: int, spent: float) -> float:
        """Return the length of a stall, as by Ctrl-Z or a laptop's sleep, that would leave no time for the cool-down.

        It is not training time. A shorter stall is, and the run makes up for it.
        """
        last_step, last_spent = self._last_review
        if step <= last_step:
            return 0.0
        stall = spent - last_spent - _MOST_SLOWDOWN * self._seconds_between(last_step, step)
        return stall if stall > max((self._budget - last_spent) / 2, _LEAST_PAUSE * self._budget) else 0.0

    def _measure_speed(self, step: int, spent: float) -> None:
        last_step, last_spent = self._last_review
        if step > last_step and spent > last_spent:  # a rollback also takes the clock back
            slowdown = min((spent - last_spent) / self._seconds_between(last_step, step), _MOST_SLOWDOWN)
            self._plan.step_seconds = [slowdown * seconds for seconds in self._plan.step_seconds]

    def _review(self, step: int, spent: float) -> None:
        run, plan = self._run, self._plan
        left = TIME_TARGET * self._budget - spent
        if abs(self._seconds_between(step, plan.steps) - left) <= _TOLERANCE * self._budget:
            return
        steps = plan.steps_within(left, step, run.trainer.phases.starts, run.settings.train)
        if self._limit:
            steps = min(steps, self._limit.steps)
        steps = max(steps, plan.fewest_steps)
        if steps == plan.steps:
            return
        plan.revise(step, steps)
        if run.dist.is_main:
            run.folder.write(run.folder.read() | plan.as_record())
        budget = self._limit if self._limit and steps == self._limit.steps else Budget(steps)
        run.logger.event("plan", step=step, **run.epochs.event_fields(budget))

    def _schedule_review(self, step: int, spent: float) -> None:
        steps = self._plan.steps
        apart = max(1, steps // _MOST_REVIEWS, min(step, (steps - step) // 2, steps // _FEWEST_REVIEWS))
        self._last_review = (step, spent)
        self._next_review = (step + apart, spent + _PATIENCE * self._seconds_between(step, step + apart))
