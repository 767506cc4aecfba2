"""Turns a time budget into steps."""

from stoker import hardware
from stoker.messages import log, plural
from stoker.model import flops_per_token
from stoker.report.words import duration
from stoker.training.epochs import Budget, Epochs
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

# A short timing runs a little faster than a long run does, and a budget is a ceiling.
TIME_MARGIN = 0.97
_FEW_STEPS = 20


def budget_in_time(trainer: Trainer, epochs: Epochs) -> Budget:
    """Every rank calls it. It leaves a GPU's step warmed up."""
    settings = trainer.settings
    budget = settings.train.time
    assert budget is not None
    if trainer.device.type == "cpu":
        least = _least_step_seconds(trainer)
        most = max(1, int(TIME_MARGIN * budget / least))
        if most < _FEW_STEPS and least >= 1:  # said before the timing, which itself takes three steps
            log.warning(
                "A step takes at least %s on this CPU, so --time %s holds no more than %s. Use a GPU, or a smaller "
                "model or train.batch_size. Without --preset and --from, the model is sized for the time.",
                *(duration(least), duration(budget), plural(most, "step")),
            )
            if most == 1:
                return _within_limit(settings, 1, least, epochs)
    log.info("Timing the step, to turn --time into steps.")
    step_seconds = trainer.warm_up(timed_seconds=min(max(0.04 * budget, 0.5), 10.0, budget))
    return _within_limit(settings, max(1, int(TIME_MARGIN * budget / step_seconds)), step_seconds, epochs)


def _within_limit(settings: RunSettings, full_steps: int, step_seconds: float, epochs: Epochs) -> Budget:
    """`full_steps` is how many steps of the full batch the time holds."""
    steps, limit = settings.steps_for(full_steps * settings.step_tokens), epochs.limit()
    if limit is None or limit.steps > steps:
        return Budget(steps)
    if limit.steps < steps:
        log.warning(
            "The text is small for this budget. Training ends after %s over it, in about %.0f s, because "
            "more would only memorise it. Add text, or lift the limit with --set train.max_epochs=none.",
            "1 pass" if settings.train.max_epochs == 1 else f"{settings.train.max_epochs:g} passes",
            settings.tokens_by(limit.steps) / settings.step_tokens * step_seconds,
        )
    return limit


def _least_step_seconds(trainer: Trainer) -> float:
    """At the rate of a bare matmul, which no step reaches. The same on every rank."""
    rates = trainer.ranks.gather([hardware.peak_flops(trainer.device, trainer.dtype)])
    settings = trainer.settings
    return settings.step_tokens * flops_per_token(settings.trained_spec) / sum(rate for (rate,) in rates)


def note_spare_time(trainer: Trainer, epochs: Epochs) -> None:
    budget, state, limit = trainer.settings.train.time or 0, trainer.state, epochs.limit()
    if state.train_seconds < 0.7 * budget and not (limit and state.step >= limit.steps):
        log.info(
            "Training took %.0f s of %.0f, since the steps were faster than when they were timed. "
            "A larger --time extends the run.",
            *(state.train_seconds, budget),
        )
