"""A callback as a plug-in. It logs the training loss, and stops the run when validation stops improving.

    stoker train notes/ --out run --plugin examples/callback.py

Registering the class is all it takes: it then watches every run of that command. From Python, pass an object instead,
as in `stoker.train("notes/", "run", callbacks=[MyCallback()])`. A callback needs no base class, and only the hooks that
it uses.
"""

import math
import sys

import stoker
from stoker.plugin import StepRecord, Trainer

PRINT_EVERY = 10  # steps
PATIENCE = 3  # validations in a row that are no better than the best


@stoker.register("callback", "print_loss")
class PrintLoss:
    def on_step_end(self, record: StepRecord) -> None:
        """Called on the main rank for each step, in order. After a rollback, `record.step` goes back."""
        if record.step % PRINT_EVERY == 0:
            print(f"print_loss: step {record.step}, loss {record.loss:.3f}, rate {record.lr:.2g}", file=sys.stderr)


@stoker.register("callback", "early_stopping")
class EarlyStopping:
    def __init__(self) -> None:
        self.best_loss = math.inf
        self.strikes = 0

    def state_dict(self) -> dict[str, float]:
        """Each checkpoint keeps this JSON value, and a run that continues or rolls back loads it again."""
        return {"best_loss": self.best_loss, "strikes": self.strikes}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.best_loss, self.strikes = state["best_loss"], int(state["strikes"])

    def on_sync(self, trainer: Trainer) -> None:
        """Called on every rank whenever the device has caught up. `trainer.model` then has that step's weights."""
        validation = trainer.state.val
        if validation is None:  # this sync was for something else
            return
        self.strikes = 0 if validation.loss < self.best_loss else self.strikes + 1
        self.best_loss = min(self.best_loss, validation.loss)
        if self.strikes >= PATIENCE:
            trainer.request_stop()  # the run saves this step and ends normally
