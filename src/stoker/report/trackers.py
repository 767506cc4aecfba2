"""Sends a run's figures to TensorBoard and to Weights & Biases as they arrive."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from stoker.errors import StokerError
from stoker.messages import log
from stoker.report.wandb_run import WandbRun


class _Sink(Protocol):
    name: str

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...
    def text(self, step: int, name: str, text: str) -> None: ...
    def rewind(self, step: int) -> None: ...
    def close(self, failed: bool) -> None: ...


class Tracker:
    """Passes each call on. The run's own logs are the record, so a sink that fails is dropped and training goes on."""

    def __init__(self, sinks: list[_Sink]) -> None:
        self._sinks, self._working = sinks, sinks

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self._each(lambda sink: sink.scalars(step, known))

    def text(self, step: int, name: str, text: str) -> None:
        encodable = text.encode(errors="backslashreplace").decode()
        self._each(lambda sink: sink.text(step, name, encodable))

    def rewind(self, step: int) -> None:
        """The steps after `step` will be taken again."""
        self._each(lambda sink: sink.rewind(step))

    def _close(self, failed: bool) -> None:
        self._working = self._sinks
        self._each(lambda sink: sink.close(failed))

    def _each(self, call: Callable[[_Sink], None]) -> None:
        for sink in self._working:
            try:
                call(sink)
            except Exception as error:
                log.warning("Logging to %s has stopped: %s", sink.name, error)
                self._working = [other for other in self._working if other is not sink]


def check(tensorboard: bool, wandb: str | None) -> None:
    """Refuse a tracker that cannot work, before any time is spent."""
    if wandb and not find_spec("wandb"):
        raise StokerError("Logging to Weights & Biases needs its client: pip install wandb.")


@contextmanager
def open_trackers(
    run: Path, settings: Mapping[str, Any], first_step: int, tensorboard: bool, wandb: str | None
) -> Iterator[Tracker]:
    """`first_step` is the first step that this job will take: 1 in a new run. `wandb` names a project."""
    check(tensorboard, wandb)
    sinks: list[_Sink] = [WandbRun(run, wandb, settings)] if wandb else []
    if tensorboard:
        from stoker.report.event_file import EventFile  # importing TensorBoard takes a tenth of a second

        sinks.append(EventFile(run / "tensorboard"))
    tracker, failed = Tracker(sinks), False
    try:
        tracker.rewind(first_step - 1)
        tracker.text(max(0, first_step - 1), "settings", json.dumps(dict(settings), indent=2, default=str))
        yield tracker
    except Exception:
        failed = True
        raise
    finally:
        tracker._close(failed)
