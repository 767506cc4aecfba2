"""Turns Ctrl-C, SIGTERM or Slurm's warning into a save and a stop. A second Ctrl-C interrupts at once."""

import signal
import threading

from stoker.registry import register
from stoker.training.callback import Callback, RunContext


@register("callback", "signals")
class Signals(Callback):
    order = 20

    @staticmethod
    def applies(run: RunContext) -> bool:
        return threading.current_thread() is threading.main_thread()  # no other thread may set a handler

    def __init__(self, run: RunContext) -> None:
        self._trainer = run.trainer
        for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
            number = getattr(signal, name, None)  # Windows has no SIGUSR1
            # A handler that the calling program has set stays.
            if number and signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                previous = signal.signal(number, self._on_signal)
                run.exit_stack.callback(signal.signal, number, previous)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._trainer.request_stop(reason=signal.Signals(number).name)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
