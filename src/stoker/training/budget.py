"""Turns a run's budget into steps, whether it is given in passes or in time, and extends a finished run."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import hardware
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table
from stoker.data import Dataset
from stoker.data.mixture import MixtureComponent, effective_tokens, report_epochs
from stoker.data.sampler import BatchSource, take_turns
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.model import flops_per_token
from stoker.optim import Schedule
from stoker.report.words import duration
from stoker.training.checkpointer import require_disk
from stoker.training.methods import method_class
from stoker.training.plan import Plan
from stoker.training.settings import BUDGETS, RunSettings, TrainSettings
from stoker.training.trainer import Trainer
from stoker.training.warmup import warm_up

MANY_EPOCHS = 30  # past this, a model that trains from scratch only memorises
MANY_TUNING_EPOCHS = 10  # and past this, one that is continued
TIME_TARGET = 0.99  # of a time budget, which is a ceiling
_FEW_STEPS = 20


@dataclass(frozen=True)
class Budget:
    steps: int
    samples: int | None = None  # where its last pass ends, which may be within the last batch; None: at its end


class Epochs:
    """Counts passes over a run's own data, in the sequences that the trainer draws.

    A pass draws every packed sequence of examples, every window of text or every prompt's group once. Padding and
    replayed sequences are no part of it. In a weighted mixture it draws as many sequences, and the weights divide them.
    """

    def __init__(self, data: Dataset, settings: RunSettings) -> None:
        self._settings = settings
        self._replay_share = settings.base.replay_share if settings.base.replay else 0.0
        method = method_class(settings, data)
        self._group_size = method.group_size(settings)  # the sequences that go together
        self._can_memorise = method.learns_text
        sources = data.mixture or [MixtureComponent("", len(data.train), 1.0)]
        sizes = method.pass_tokens(data, settings)
        # Each source has the size of its sequences here, and so includes its padding.
        kept = [replace(source, tokens=size) for source, size in zip(sources, sizes, strict=True) if size]
        whole = sum(source.share for source in kept)
        self._sources = [replace(source, share=source.share / whole) for source in kept]
        self._weighted = bool(data.mixture)
        self._sequences = sum(sizes) / settings.context  # in one pass

    @property
    def pass_tokens(self) -> float:
        """The tokens that the trainer counts in one pass, with the padding and the replayed sequences."""
        return self._sequences * self._settings.context / (1 - self._replay_share)

    def budget(self, epochs: float) -> Budget:
        """Return the fewest steps that make this many passes."""
        return self._budget_for(epochs * self._sequences)

    def limit(self) -> Budget | None:
        """Return the budget of `train.max_epochs`. Weights that favour a small source reach it sooner."""
        epochs = self._settings.train.max_epochs
        if not epochs:
            return None
        return self._budget_for(epochs * effective_tokens(self._sources) / self._settings.context)

    def _budget_for(self, own_sequences: float) -> Budget:
        groups = math.ceil(round(own_sequences / self._group_size, 6))  # in floating point, 1.1 * 50 is over 55
        wanted = self._group_size * max(1, groups)
        at_most = int(wanted / (1 - self._replay_share)) + 1
        samples = bisect_left(range(at_most + 1), wanted, key=self._own_samples)
        return Budget(self.last_step_of(samples), samples)

    def _own_samples(self, samples: int) -> int:
        """Return how many of the first `samples` are not replayed."""
        if not self._replay_share:
            return samples
        (source,), (turn,) = take_turns(np.array([samples], np.uint64), (self._replay_share, 1 - self._replay_share))
        return int(turn) if source else samples - int(turn)

    def last_step_of(self, samples: int) -> int:
        """Return the step whose batch completes this many samples."""
        return bisect_left(range(samples + 1), samples, key=self._settings.train.samples_by)

    def event_fields(self, budget: Budget) -> dict[str, Any]:
        """Return what the events `start` and `plan` say about a budget."""
        return {
            "steps": budget.steps,
            "passes": self.passes(budget),
            "pass_tokens": self.pass_tokens,
            "source_passes": self.source_passes(budget),
        }

    def passes(self, budget: Budget) -> float:
        return self._own_samples(budget.samples or self._settings.train.samples_by(budget.steps)) / self._sequences

    def source_passes(self, budget: Budget) -> dict[str, float]:
        """Return the passes over each source, if the sources have weights."""
        tokens = self._own_tokens(budget)
        return {source.name: source.epochs(tokens) for source in self._sources if self._weighted}

    def _own_tokens(self, budget: Budget) -> float:
        return self.passes(budget) * self._sequences * self._settings.context

    def report(self, budget: Budget) -> None:
        """Tell how often each source is repeated, and warn of many passes that nobody has asked for."""
        settings = self._settings
        passes = self.passes(budget)
        many = MANY_TUNING_EPOCHS if settings.base.model else MANY_EPOCHS
        if self._weighted:
            report_epochs(self._sources, self._own_tokens(budget), "in this run")
        elif passes > many and self._can_memorise and not budget.samples:
            log.warning(
                "This budget makes %s passes over the data, and past about %d a model mostly memorises it. "
                "Add data, or give the budget in passes with --epochs.",
                f"{passes:,.0f}",
                many,
            )


class RowsWithinBudget:
    """Rows whose labels end where the budget does, so that a last batch with room to spare repeats no example.

    The batch keeps its shape. Rows beyond it, which a run reaches if the guard has left some out, are whole again.
    """

    def __init__(self, rows: BatchSource, samples: int, batch_end: int) -> None:
        self._rows = rows
        self._unlabelled = (samples, batch_end)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        tokens, targets, *others = self._rows.rows(first, count)
        start, stop = self._unlabelled
        if first < stop and start < first + count:
            indices = np.arange(first, first + count)[:, None]
            targets = np.where((start <= indices) & (indices < stop), -1, targets)
        return tokens, targets, *others


# Budgets in time.


def plan_for_time(trainer: Trainer, epochs: Epochs) -> Plan:
    """Time the step, and return a first plan for `train.time`. All ranks call it, and it warms up the step.

    The timing is short, because the run revises its plan as it goes (`callbacks/pacing.py`).
    """
    settings = trainer.settings
    seconds = settings.train.time
    assert seconds is not None
    if trainer.device.type == "cpu":
        least = _least_step_seconds(trainer)
        most_steps = max(1, int(TIME_TARGET * seconds / least))
        if most_steps < _FEW_STEPS and least >= 1:  # said before the timing, which itself takes two steps
            log.warning(
                f"A step takes at least {duration(least)} on this CPU, so --time {duration(seconds)} holds no more "
                f"than {plural(most_steps, 'step')}. Use a GPU, or a smaller model or train.batch_size. Without "
                "--preset and --from, the model is sized for the time."
            )
            if most_steps == 1:
                return _first_plan(trainer, [least], epochs)
    if not trainer.step_seconds:
        log.info("Timing the step, to turn --time into steps.")
    warm_up(trainer, timed_seconds=min(max(0.005 * seconds, 0.05), 2.0))
    assert trainer.step_seconds
    return _first_plan(trainer, trainer.step_seconds, epochs)


def _first_plan(trainer: Trainer, step_seconds: list[float], epochs: Epochs) -> Plan:
    train, phase_starts = trainer.settings.train, trainer.phases.starts
    assert train.time is not None
    steps = Plan(1, step_seconds=step_seconds).steps_within(TIME_TARGET * train.time, 0, phase_starts, train)
    limit = epochs.limit()
    plan = Plan(min(steps, limit.steps) if limit else steps, step_seconds=step_seconds, seconds=train.time)
    if plan.steps < steps:
        plan.seconds = plan.seconds_between(0, plan.steps, phase_starts, train)
        log.warning(
            "The text is small for this budget. Training ends after %s over it, in about %.0f s, because "
            "more would only memorise it. Add text, or lift the limit with --set train.max_epochs=none.",
            "1 pass" if train.max_epochs == 1 else f"{train.max_epochs:g} passes",
            plan.seconds,
        )
    return plan


def _least_step_seconds(trainer: Trainer) -> float:
    """Return a step's time at the rate of a bare matmul, which no step reaches. It is the same on every rank."""
    rates = trainer.dist.gather([hardware.peak_flops(trainer.device, trainer.dtype)])
    settings = trainer.settings
    return settings.step_tokens * flops_per_token(settings.trained_spec) / sum(rate for (rate,) in rates)


# Extending a finished run.


def extend(run: RunFolder, settings: RunSettings, asked: TrainSettings, request: Table, epochs: Epochs) -> None:
    """Give a finished run a larger budget, from the checkpoint before its cool-down (Hägele et al. 2024).

    `settings` are the run's, and `asked` has the new budget, which is for the whole run.

    One write of the run's record decides it. Before that write the run is finished, and has only gained a copy of
    itself. After it the record has `back_to` until the cool-down is undone, which any later job completes.
    """
    record = run.read()
    done = record["steps"]
    latest = run.latest_intact()
    state = run.checkpoints()[latest] if latest else {"step": 0}
    if state["step"] != done:
        raise StokerError(
            f"The run in {run.path} is at step {state['step']:,} of {done:,}, and only a finished run takes another "
            f"budget. Nothing was changed. Finish it with {_as_flag(settings.train)}, or choose another --out."
        )
    longer = settings.changed({"train": {key: getattr(asked, key) for key in BUDGETS}})
    spent = record.get("teachers", {}).get("train_seconds", 0.0)
    budget = _extended_budget(longer, spent, settings.tokens_by(done) / state["train_seconds"], epochs)
    steps = budget.steps
    if steps <= done or (asked.time and settings.train.time and asked.time < settings.train.time):
        why = ""
        if asked.time and budget == epochs.limit():
            why = f" It ends at train.max_epochs={longer.train.max_epochs:g}, unlike --steps, --tokens and --epochs."
        elif asked.epochs:
            why = f" It takes {plural(steps, 'step')}."
        raise StokerError(
            f"The run in {run.path} has finished {done:,} steps with {_as_flag(settings.train)}, and {_as_flag(asked)} "
            f"is no larger.{why} Nothing was changed. Give a larger budget, or choose another --out."
        )
    before = Plan.from_record(record)
    back_to = _last_before_cooldown(run, before.plateau_end(settings.schedule))
    plan = _extended_plan(before, settings.schedule, back_to, steps)
    longer = longer.changed({"schedule": {"warmup": before.warmup_end(settings.schedule) / plan.first_steps}})
    if asked.time:
        mean_seconds = state["train_seconds"] * settings.step_tokens / settings.tokens_by(done)
        plan.step_seconds = before.step_seconds or [mean_seconds]
        plan.seconds = mean_seconds * steps
        plan.fewest_steps = done + 1
        limit = epochs.limit()
        budget = Budget(steps, limit.samples if limit else None)
    require_disk(longer, steps, run, written=0)
    run.keep_finished(done)
    changes = {"samples": budget.samples, "request": request, "settings": longer.model_dump(), "back_to": back_to}
    run.write(record | plan.as_record() | changes)
    log.info("Extending the run from %s to %s steps, from step %s.", f"{done:,}", f"{steps:,}", f"{back_to:,}")
    log.info("The finished model stays in %s.", run.finished(done))


def undo_cooldown(run: RunFolder) -> None:
    """Go back to before the cool-down, if an extension has left that to do. A kill may cut it short anywhere."""
    record = run.read()
    step = record.pop("back_to", None)
    if step is not None:
        run.discard_after(step)
        run.rewind_logs(step)
        if run.last_event("extend").get("steps") != record["steps"]:
            run.event("extend", step=step, steps=record["steps"])
        run.write(record)


def _as_flag(train: TrainSettings) -> str:
    if train.time:
        return f"--time {train.time:g}s"
    if train.epochs:
        return f"--epochs {train.epochs:g}"
    return f"--tokens {train.tokens}" if train.tokens else f"--steps {train.steps}"


def _extended_budget(settings: RunSettings, spent: float, tokens_per_second: float, epochs: Epochs) -> Budget:
    """Time becomes steps at the speed that the run has had. An ensemble's teachers have `spent` some of it."""
    train = settings.train
    if train.time:
        steps = settings.steps_for(int(TIME_TARGET * max(0.0, train.time - spent) * tokens_per_second))
        limit = epochs.limit()
        return limit if limit and limit.steps <= steps else Budget(steps)
    if train.epochs:
        return epochs.budget(train.epochs)
    return Budget(train.steps or settings.steps_for(train.tokens or 0))


def _extended_plan(before: Plan, schedule: Schedule, back_to: int, steps: int) -> Plan:
    """Return a plan in which step `back_to` is still before the cool-down, given as many steps of warm-up as before.

    A run that became slower has taken more than the usual share of its steps by then.
    """
    if back_to <= max(before.warmup_end(schedule), steps - round(schedule.cooldown * steps)):
        return Plan(steps)
    return Plan(math.ceil((back_to + 1) / (1 - schedule.cooldown)), revisions=[[back_to, steps]])


def _last_before_cooldown(run: RunFolder, plateau_end: int) -> int:
    if path := run.latest_intact(plateau_end):
        return int(run.checkpoints()[path]["step"])
    if plateau_end:
        raise StokerError(
            f"An extension starts from {run.checkpoint(plateau_end)}, the checkpoint before the cool-down, "
            "and that is gone. Nothing was changed. Put it back, or choose another --out."
        )
    return 0
