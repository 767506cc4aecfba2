"""Callbacks: what happens around the steps, such as logging, validation and saving.

Each of Stoker's own is one file in `callbacks/`, which registers it. A user's is registered in the same way, or given
to `stoker.train` as an object. It needs no base class, and may have any of the hooks of `Callback`. If it
also has `state_dict()` and `load_state_dict(state)`, each checkpoint keeps its state.
"""

import inspect
import json
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.run_folder import RunFolder
from stoker.errors import StokerError
from stoker.messages import log
from stoker.registry import CALLBACKS
from stoker.report.trackers import Tracker
from stoker.scoring import Score

if TYPE_CHECKING:
    from stoker.parallel.context import DistContext
    from stoker.training.budget import Epochs
    from stoker.training.methods.base import TrainingMethod
    from stoker.training.plan import Plan
    from stoker.training.settings import RunSettings
    from stoker.training.trainer import Trainer

_NO_STATE = "null"
_OVERHEAD = 0.05  # of the training time, for each kind of extra work, such as saves or samples
_SAVED_BYTES_PER_SECOND = 1e9

# Each hook, and the one argument that it takes.
HOOKS = {
    "on_train_start": "trainer",
    "on_step_end": "record",
    "should_sync": "step",
    "on_sync": "trainer",
    "on_train_end": "trainer",
}


@dataclass(frozen=True)
class StepRecord:
    """The result of one optimizer step. It is the same on all ranks."""

    step: int  # from 1
    loss: float
    lr: float
    grad_norm: float | None  # before clipping; None: it overflowed in fp16, and the update was skipped
    tokens: int  # since the start of the run
    skipped: bool = False  # the gradient was not finite, so nothing changed

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + (self.grad_norm or 0))


@dataclass(frozen=True)
class Rewarded(Score):
    """A validation score that also has a reward, by which checkpoints are then ranked."""

    reward: float  # the mean on the held-out prompts


class NotFiniteError(StokerError):
    """A loss, a gradient or a weight is NaN or infinite. All ranks raise it together."""


class Callback:
    """Watches the training loop, and may ask it to sync.

    The host queues steps ahead of the device. At a *sync* it waits for them all, so the weights belong to
    `trainer.state.step` and can be scored or saved. Time in a sync is not training time.
    """

    order: float = 50  # lower goes first; this is after validation (40) and before the checkpoint (70)

    @staticmethod
    def applies(run: "RunContext") -> bool:
        """Return whether a registered class is made for this run and rank."""
        return True

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called before the job's first step, with the weights restored and the model in evaluation mode."""

    def on_step_end(self, record: StepRecord) -> None:
        """Called for each step in order. On a GPU it lags a few steps, so that nothing has to wait.

        After a rollback, `record.step` goes back, and the steps that are taken again are reported again.
        """

    def should_sync(self, step: int) -> bool:
        """Return whether to sync after this step. It is enough that one rank asks."""
        return False

    def on_sync(self, trainer: "Trainer") -> None:
        """Called at every sync, whoever asked for it, and after the last step. The model is in evaluation mode."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called when the run has finished or stopped cleanly, and its last checkpoint is written."""


class EventLogger:
    """Writes events to the run folder and figures to the trackers. On other ranks than the main one it does nothing."""

    def __init__(self, run: RunFolder | None) -> None:
        self.run = run
        self.tracker = Tracker([])

    def event(self, name: str, /, **fields: Any) -> None:
        if self.run:
            self.run.event(name, **fields)


@dataclass(frozen=True)
class RunContext:
    """What a callback is made from. A registered class gets it if its constructor has a parameter named `run`."""

    trainer: "Trainer"
    method: "TrainingMethod"
    plan: "Plan"
    epochs: "Epochs"
    folder: RunFolder
    logger: EventLogger
    exit_stack: ExitStack = field(default_factory=ExitStack)  # closed after the last sync, or after a failure

    @property
    def steps(self) -> int:
        """Of the whole run. Under a time budget it changes on the way, so ask each time."""
        return self.plan.steps

    @property
    def settings(self) -> "RunSettings":
        return self.trainer.settings

    @property
    def dist(self) -> "DistContext":
        return self.trainer.dist


def affordable_times(run: RunContext, seconds_each: float, most: int) -> int:
    """Return how often, up to `most`, a run can afford something that takes about this long. Once it always can.

    Only a time budget says how long a run is. No clock decides it, so all ranks and all jobs agree.
    """
    if run.plan.seconds is None:
        return most
    return min(most, math.ceil(_OVERHEAD * run.plan.seconds / seconds_each))


def evaluation_schedule(run: RunContext, every: int | None, tokens: int) -> Callable[[int], bool]:
    """Return a function that says whether an evaluation of `tokens` tokens is due after a step. The last always is."""
    from stoker.training.checkpointer import checkpoint_bytes  # it imports this module

    if every:
        return lambda step: step % every == 0 or step == run.steps
    # Scoring a token costs a third of training on it, so this keeps the evaluation near 5% of the work.
    affordable = int(0.15 * run.settings.tokens_by(run.plan.first_steps) / tokens)
    # A save follows each validation. Beyond a second, a run that can afford it writes it in the background.
    save_seconds = min(1.0, 0.05 + checkpoint_bytes(run.settings) / _SAVED_BYTES_PER_SECOND)
    times = max(1, min(affordable, affordable_times(run, save_seconds, most=10)))
    return lambda step: step in run.plan.spread(times)


def check_callbacks(callbacks: Any) -> None:
    """Refuse what is no list of callbacks, or a registered class that has no hook, before a run writes anything."""
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        raise StokerError("`callbacks` must be a list of objects, such as callbacks=[MyCallback()].")
    for callback in callbacks:
        if isinstance(callback, type):
            raise StokerError(f"`callbacks` takes objects and not classes. Give {callback.__name__}().")
        _check_hooks(callback, type(callback).__name__)
    for name, kind in CALLBACKS.plugins().items():
        if not isinstance(kind, type):
            raise StokerError(f"The callback '{name}' must be a class with a method such as on_step_end(record).")
        _check_hooks(kind, f"'{name}'")
        try:
            inspect.signature(kind).bind(**_constructor_arguments(kind, None))
        except TypeError:
            raise StokerError(f"The constructor of the callback '{name}' may need no argument but `run`.") from None
        except ValueError:  # a subclass of list or dict has no signature
            pass


def _check_hooks(callback: Any, name: str) -> None:
    hooks = own_hooks(callback)
    if not hooks:
        choices = ", ".join(f"{hook}({argument})" for hook, argument in HOOKS.items())
        raise StokerError(f"The callback {name} would never be called. Give it one of these methods: {choices}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise StokerError(f"The callback {name} needs both state_dict() and load_state_dict(state), or neither.")
    for hook in hooks:
        function = getattr(callback, hook)
        is_static = isinstance(inspect.getattr_static(callback, hook, None), staticmethod | classmethod)
        needs_self = isinstance(callback, type) and not is_static
        arguments = ["self", HOOKS[hook]] if needs_self else [HOOKS[hook]]
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise StokerError(f"In the callback {name}, {hook} must take one argument: {HOOKS[hook]}.") from None
        except ValueError:  # some built-in functions have no signature
            pass


def own_hooks(callback: Any) -> list[str]:
    """Return the names of the hooks that an object or a class has, without those that it inherits from `Callback`."""
    found = {hook: getattr(callback, hook, None) for hook in HOOKS}
    return [hook for hook, own in found.items() if own and getattr(own, "__func__", own) is not getattr(Callback, hook)]


def _constructor_arguments(kind: Any, run: RunContext | None) -> dict[str, Any]:
    return {"run": run} if "run" in inspect.signature(kind.__init__).parameters else {}


def create_callbacks(run: RunContext, given: Iterable[Any]) -> list[Callback]:
    """Return this rank's callbacks in order: the method's, the registered ones that apply, and the user's objects.

    A user's callback runs on the main rank alone, so that it sees each step once. If it has `on_sync`, it runs on every
    rank, because all ranks must call a sharded model together.
    """

    def runs_here(callback: Any) -> bool:
        return run.dist.is_main or "on_sync" in own_hooks(callback)

    callbacks: list[Callback] = []
    for name, kind in sorted(CALLBACKS.items(), key=lambda item: getattr(item[1], "order", Callback.order)):
        is_built_in = _is_built_in(kind)
        applies = getattr(kind, "applies", Callback.applies)
        if applies(run) and (is_built_in or runs_here(kind)):
            callback = kind(**_constructor_arguments(kind, run))
            callbacks.append(callback if is_built_in else UserCallback(callback, run, name))
    callbacks += [UserCallback(callback, run) for callback in given if runs_here(callback)]
    of_method = [each if _is_built_in(type(each)) else UserCallback(each, run) for each in run.method.callbacks(run)]
    return sorted(of_method + callbacks, key=lambda callback: callback.order)


def _is_built_in(kind: type) -> bool:
    """A class in Stoker's own folder is still a user's if it lacks the base class, or has state to keep."""
    return issubclass(kind, Callback) and kind.__module__.startswith("stoker.") and not hasattr(kind, "state_dict")


class UserCallback(Callback):
    """Calls the hooks that a user's object has. An exception waits until the run has saved, so no step is lost."""

    def __init__(self, callback: Any, run: RunContext, name: str | None = None) -> None:
        self.name = name or type(callback).__name__
        self.order = getattr(callback, "order", Callback.order)
        self._callback = callback
        self._hooks = own_hooks(callback)
        self._trainer = run.trainer
        self._error: Exception | None = None

    def on_train_start(self, trainer: "Trainer") -> None:
        self._call("on_train_start", trainer)
        self.raise_error()

    def on_step_end(self, record: StepRecord) -> None:
        self._call("on_step_end", record)

    def should_sync(self, step: int) -> bool:
        return bool(self._call("should_sync", step))

    def on_sync(self, trainer: "Trainer") -> None:
        self._call("on_sync", trainer)

    def on_train_end(self, trainer: "Trainer") -> None:
        self._call("on_train_end", trainer)
        self.raise_error()

    def state_as_json(self) -> str:
        """Return its `state_dict()` as a JSON text, which is `null` if it has none."""

        def encode() -> str:
            state = self._callback.state_dict()
            try:
                return json.dumps(state)
            except TypeError as error:
                raise StokerError(f"The state_dict() of the callback {self.name} must be JSON: {error}.") from None

        return (self._holding_errors(encode) if hasattr(self._callback, "state_dict") else None) or _NO_STATE

    def load_state(self, text: str) -> None:
        if text != _NO_STATE and hasattr(self._callback, "load_state_dict"):
            self._holding_errors(self._callback.load_state_dict, json.loads(text))

    def _call(self, hook: str, argument: Any) -> Any:
        if self._error or hook not in self._hooks:
            return None
        return self._holding_errors(getattr(self._callback, hook), argument)

    def _holding_errors(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except NotFiniteError:
            raise
        except Exception as error:
            self._error = self._error or error
            self._trainer.request_stop(reason="error")
            return None

    def raise_error(self) -> None:
        """Raise the exception that was held back, if there is one."""
        if self._error is None:
            return
        trace = "".join(traceback.format_exception(self._error)).rstrip()
        message = f"The callback {type(self._callback).__name__} failed.\n{trace}"
        if self._trainer.dist.world_size > 1:
            # Only a message leaves a rank's process, and any other exception would make the launcher restart the ranks.
            raise StokerError(message) from None
        if isinstance(self._error, OSError):  # for which the command line shows no traceback
            log.warning("%s", message)
        raise self._error


class CallbackStates:
    """The states of users' callbacks by name, as a checkpoint keeps them. All ranks load those of the main rank."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._by_name: dict[str, UserCallback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if isinstance(callback, UserCallback):
                seen[callback.name] += 1
                number = seen[callback.name]
                self._by_name[callback.name if number == 1 else f"{callback.name} {number}"] = callback
        self._first = self.collect()  # for a rollback to a step at which a callback had saved nothing

    @property
    def names(self) -> set[str]:
        return set(self._by_name)

    def collect(self) -> dict[str, str]:
        return {name: callback.state_as_json() for name, callback in self._by_name.items()}

    def load(self, stored: Mapping[str, str]) -> None:
        for name, callback in self._by_name.items():
            callback.load_state(stored.get(name, self._first[name]))
