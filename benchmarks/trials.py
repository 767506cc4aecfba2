"""Many short runs in one process, with the real trainer and no run folder."""

import math
from pathlib import Path

from stoker import hardware
from stoker.config import nest
from stoker.data import Dataset, Sampler
from stoker.training.callback import Callback, NotFiniteError
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from stoker.training.warmup import warm_up


class Losses(Callback):
    """Of the training batches, each of which is new to the model. `enough` may end the run."""

    def __init__(self, enough=lambda losses: False):
        self.values, self._enough = [], enough

    def on_step_end(self, record):
        self.values.append(record.loss)

    def should_sync(self, step):
        return self._enough(self.values)

    def on_sync(self, trainer):
        trainer.stopping = self._enough(self.values)


class Trials:
    def __init__(self, folder, settings):
        self.data, self.device = Dataset(Path(folder)), hardware.pick_device()
        self._settings = settings | {"model.vocab_size": self.data.tokenizer.vocab_size}
        hardware.keep_freed_memory()

    def trainer(self, changes):
        settings = RunSettings.parse(nest(self._settings | changes))
        sampler = Sampler(self.data.train, settings.context, settings.train.seed)
        trainer = Trainer(settings, sampler, self.device, CausalLMLoss())
        if self.device.type == "cuda":
            warm_up(trainer)  # compiles on every core
        return trainer

    def losses(self, changes, steps, *hooks, **options):
        losses = Losses(**options)
        try:
            self.trainer(changes).train(steps, [losses, *hooks])
        except NotFiniteError:
            return [math.inf] * steps
        return losses.values
