"""Scores the whole validation text, so that the best checkpoint is chosen by the measure that is reported."""

from dataclasses import asdict

from stoker.messages import count, log
from stoker.registry import register
from stoker.training.callback import Callback, RunContext, evaluation_schedule
from stoker.training.trainer import Trainer

_SILENT_SECONDS = 5  # a longer wait is announced


@register("callback", "validation")
class Validation(Callback):
    """It sets `trainer.state.val`, by which the later callbacks know that the step was validated.

    If the moving average of the weights scores better than the last weights, it leaves the model with the average.
    """

    order = 40

    @staticmethod
    def applies(run: RunContext) -> bool:
        return bool(run.method.validation)

    def __init__(self, run: RunContext) -> None:
        assert run.method.validation
        self._windows = run.method.validation
        self._logger = run.logger
        tokens = self._windows.tokens + run.method.extra_validation_tokens
        self._is_due = evaluation_schedule(run, run.settings.eval.every_steps, tokens)

    def should_sync(self, step: int) -> bool:
        return self._is_due(step)

    def on_sync(self, trainer: Trainer) -> None:
        state = trainer.state
        ends_early = trainer.stopping and not trainer.is_interrupted()  # its last model should have a score too
        if not (self._is_due(state.step) or ends_early):
            return
        seconds_per_token = state.train_seconds / trainer.settings.tokens_by(state.step) / 3  # with no backward pass
        if self._windows.tokens * seconds_per_token > _SILENT_SECONDS:
            log.info("step %d: validating on %s tokens", state.step, count(self._windows.tokens))
        val = trainer.score(self._windows)
        trainer.require_finite(val.loss, state.step)
        losses = {}
        if state.averaged_at is not None:
            trainer.use_average(True)
            of_average = trainer.score(self._windows)
            losses = {"last_loss": val.loss, "average_loss": of_average.loss}
            trainer.use_average(of_average.loss < val.loss)
            if state.is_average:
                val = of_average
        state.val = val
        self._logger.event("validation", step=state.step, train_seconds=state.train_seconds, **asdict(val), **losses)
        scalars = {"validation/loss": val.loss, "validation/bits_per_byte": val.bits_per_byte}
        self._logger.tracker.scalars(state.step, scalars)
        which = " (the average of the weights)" if state.is_average else ""
        log.info("step %d: validation loss %.4f, %.4f bits per byte%s", state.step, val.loss, val.bits_per_byte, which)
