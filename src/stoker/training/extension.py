"""Gives a finished run a larger budget, from the checkpoint before its cool-down (Hägele et al. 2024).

One write of the run's record decides it. Before that write the run is finished, and has only gained a copy of
itself. After it the record has `back_to` until the cool-down is undone, which any later job completes.
"""

from dataclasses import asdict

from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.training.callbacks.checkpoint import require_disk
from stoker.training.epochs import Budget, Epochs
from stoker.training.settings import BUDGETS, RunSettings, TrainSettings
from stoker.training.timing import TIME_MARGIN


def extend(run: RunFolder, settings: RunSettings, asked: TrainSettings, request: Table, epochs: Epochs) -> None:
    """`settings` are the run's, and `asked` has the new budget, which is for the whole run."""
    record, latest = run.read(), run.sound()
    done, state = record["steps"], run.checkpoints()[latest] if latest else {"step": 0}
    if state["step"] != done:
        raise StokerError(
            f"The run in {run.path} is at step {state['step']:,} of {done:,}, and only a finished run takes another "
            f"budget. Nothing was changed. Finish it with {_flag(settings.train)}, or choose another --out."
        )
    longer = settings.changed({"train": {key: getattr(asked, key) for key in BUDGETS}})
    budget = _budget(longer, settings.tokens_by(done) / state["train_seconds"], epochs)
    steps = budget.steps
    if steps <= done or (asked.time and settings.train.time and asked.time < settings.train.time):
        why = ""
        if asked.time and budget == epochs.limit():
            why = f" It ends at train.max_epochs={longer.train.max_epochs:g}, unlike --steps, --tokens and --epochs."
        elif asked.epochs:
            why = f" It takes {plural(steps, 'step')}."
        raise StokerError(
            f"The run in {run.path} has finished {done:,} steps with {_flag(settings.train)}, and {_flag(asked)} "
            f"is no larger.{why} Nothing was changed. Give a larger budget, or choose another --out."
        )
    # With as many steps of warm-up, the plateau ends no sooner than it did, so all rates up to there stay.
    longer = longer.changed({"schedule": {"warmup": settings.schedule.warmup_steps(done) / steps}})
    back_to = _last_before_cooldown(run, settings.schedule.plateau_end(done))
    require_disk(longer, steps, run, written=0)
    run.keep_finished(done)
    run.write(record | asdict(budget) | {"request": request, "settings": longer.model_dump(), "back_to": back_to})
    log.info("Extending the run from %s to %s steps, from step %s.", f"{done:,}", f"{steps:,}", f"{back_to:,}")
    log.info("The finished model stays in %s.", run.finished(done))


def undo_cooldown(run: RunFolder) -> None:
    """If an extension has left that to do. A kill may cut it short anywhere."""
    record = run.read()
    if (step := record.pop("back_to", None)) is not None:
        run.discard_after(step)
        run.rewind_logs(step)
        if run.last_event("extend").get("steps") != record["steps"]:
            run.event("extend", step=step, steps=record["steps"])
        run.write(record)


def _flag(train: TrainSettings) -> str:
    if train.time:
        return f"--time {train.time:g}s"
    if train.epochs:
        return f"--epochs {train.epochs:g}"
    return f"--tokens {train.tokens}" if train.tokens else f"--steps {train.steps}"


def _budget(settings: RunSettings, tokens_per_second: float, epochs: Epochs) -> Budget:
    """Time becomes steps at the speed that the run has had."""
    train = settings.train
    if train.time:
        steps, limit = settings.steps_for(int(TIME_MARGIN * train.time * tokens_per_second)), epochs.limit()
        return limit if limit and limit.steps <= steps else Budget(steps)
    if train.epochs:
        return epochs.budget(train.epochs)
    return Budget(train.steps or settings.steps_for(train.tokens or 0))


def _last_before_cooldown(run: RunFolder, plateau_end: int) -> int:
    if path := run.sound(plateau_end):
        return int(run.checkpoints()[path]["step"])
    if plateau_end:
        raise StokerError(
            f"An extension starts from {run.checkpoint(plateau_end)}, the checkpoint before the cool-down, "
            "and that is gone. Nothing was changed. Put it back, or choose another --out."
        )
    return 0
