"""A run that averages its weights and holds nothing out ends with the average."""

from stoker.registry import register
from stoker.training.callback import Callback, RunContext
from stoker.training.trainer import Trainer


@register("callback", "average")
class FinalAverage(Callback):
    order = 40  # in the place of validation, which chooses between the average and the last weights

    @staticmethod
    def applies(run: RunContext) -> bool:
        return bool(run.settings.optimizer.average) and not run.method.validation

    def __init__(self, run: RunContext) -> None:
        self._run = run

    def on_sync(self, trainer: Trainer) -> None:
        if trainer.state.step == self._run.steps:
            trainer.use_average(True)
