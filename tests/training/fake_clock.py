"""A clock for the trainer that moves only when a step is taken."""

from stoker.training.trainer import Trainer


class FakeClock:
    """`step_seconds(trainer)` says how long a step takes. A step that only times the run has no `trainer.guard`."""

    def __init__(self, monkeypatch, step_seconds):
        self.now, next_step = 0.0, Trainer.next_step

        def timed(trainer, *arguments):
            self.now += step_seconds(trainer)
            return next_step(trainer, *arguments)

        monkeypatch.setattr(Trainer, "next_step", timed)
        monkeypatch.setattr("stoker.training.trainer.time", self)
        monkeypatch.setattr("stoker.training.warmup.time", self)

    def perf_counter(self):
        return self.now
