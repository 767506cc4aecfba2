"""Accuracy on the tasks of `--task` during a run."""

from stoker.messages import log
from stoker.registry import register
from stoker.training.callback import Callback, RunContext, evaluation_schedule
from stoker.training.trainer import Trainer

_TRACKED = ("accuracy", "accuracy_norm", "word_perplexity", "stopped")


@register("callback", "tasks")
class Tasks(Callback):
    order = 60

    @staticmethod
    def applies(run: RunContext) -> bool:
        return bool(run.settings.tasks.files)

    def __init__(self, run: RunContext) -> None:
        from stoker.training.task_scoring import EncodedTask, task_datasets_of  # it brings in the engine

        settings = run.settings
        self._logger = run.logger
        self._tasks = [EncodedTask(dataset, run.method.tokenizer, settings) for dataset in task_datasets_of(settings)]
        tokens = 1 + sum(task.cost_in_tokens for task in self._tasks)
        self._is_due = evaluation_schedule(run, settings.tasks.every_steps, tokens)

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.settings.base.model and trainer.state.step == 0:  # what the run starts from
            self._score(trainer)

    def should_sync(self, step: int) -> bool:
        return self._is_due(step)

    def on_sync(self, trainer: Trainer) -> None:
        if self._is_due(trainer.state.step):
            self._score(trainer)

    def _score(self, trainer: Trainer) -> None:
        step = trainer.state.step
        for task in self._tasks:
            name = task.dataset.name
            score = task.score(trainer)
            fields = score.as_json()
            fields.pop("kind")  # in an event, that is the kind of an anomaly
            self._logger.event("task", step=step, **fields)
            self._logger.tracker.scalars(
                step, {f"tasks/{name}/{key}": fields[key] for key in _TRACKED if key in fields}
            )
            error = 100 * (score.accuracy_stderr or 0)
            log.info("step %d: %s, accuracy %.1f%% ± %.1f", step, name, 100 * score.accuracy, error)
