"""Turns a time budget into steps."""

from stoker import hardware
from stoker.messages import log, plural
from stoker.model import flops_per_token
from stoker.report.words import duration
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

# A short timing runs a little faster than a long run does, and a budget is a ceiling.
TIME_MARGIN = 0.97
_FEW_STEPS = 20


def steps_in_time(trainer: Trainer, text_tokens: int) -> int:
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
                return settings.steps_for(settings.step_tokens)
    log.info("Timing the step, to turn --time into steps.")
    step_seconds = trainer.warm_up(timed_seconds=min(max(0.04 * budget, 0.5), 10.0, budget))
    steps = max(1, int(TIME_MARGIN * budget / step_seconds))  # of the full batch
    if (enough := most_full_steps(settings, text_tokens)) and enough < steps:
        log.warning(
            "The text is small for this budget. Training ends after %g passes over it, in about %.0f s, because "
            "more would only memorise it. Add text, or lift the limit with --set train.max_epochs=none.",
            settings.train.max_epochs,
            enough * step_seconds,
        )
        steps = enough
    return settings.steps_for(steps * settings.step_tokens)


def _least_step_seconds(trainer: Trainer) -> float:
    """At the rate of a bare matmul, which no step reaches. The same on every rank."""
    rates = trainer.ranks.gather([hardware.peak_flops(trainer.device, trainer.dtype)])
    settings = trainer.settings
    return settings.step_tokens * flops_per_token(settings.trained_spec) / sum(rate for (rate,) in rates)


def most_full_steps(settings: RunSettings, text_tokens: int) -> int | None:
    """Within `train.max_epochs`."""
    epochs = settings.train.max_epochs
    return max(1, round(epochs * text_tokens / settings.step_tokens)) if epochs else None


def note_spare_time(trainer: Trainer, text_tokens: int) -> None:
    settings, state = trainer.settings, trainer.state
    budget, most = settings.train.time or 0, most_full_steps(settings, text_tokens)
    if state.train_seconds < 0.7 * budget and not (most and state.step >= most):
        log.info(
            "Training took %.0f s of %.0f, since the steps were faster than when they were timed. "
            "A larger --time extends the run.",
            *(state.train_seconds, budget),
        )
