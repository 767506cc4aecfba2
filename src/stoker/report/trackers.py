"""Sends a run's figures to TensorBoard and to Weights & Biases as they arrive."""

import html
import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from stoker.checkpoint.atomic import replace_text
from stoker.errors import StokerError
from stoker.messages import log


class _Sink(Protocol):
    name: str

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...
    def text(self, step: int, name: str, text: str) -> None: ...
    def rewind(self, step: int) -> None: ...
    def close(self, failed: bool) -> None: ...


class Tracker:
    """Passes each call on. The run's own logs are the record, so a sink that fails is dropped and training goes on."""

    def __init__(self, sinks: list[_Sink]) -> None:
        self._sinks = sinks
        self._working = sinks

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        self._each(lambda sink: sink.scalars(step, known))

    def text(self, step: int, name: str, text: str) -> None:
        encodable = text.encode(errors="backslashreplace").decode()
        self._each(lambda sink: sink.text(step, name, encodable))

    def rewind(self, step: int) -> None:
        """The steps after `step` will be taken again."""
        self._each(lambda sink: sink.rewind(step))

    def close(self, failed: bool) -> None:
        self._working = self._sinks
        self._each(lambda sink: sink.close(failed))

    def _each(self, call: Callable[[_Sink], None]) -> None:
        for sink in self._working:
            try:
                call(sink)
            except Exception as error:
                log.warning("Logging to %s has stopped: %s", sink.name, error)
                self._working = [other for other in self._working if other is not sink]


class EventFile:
    """Writes TensorBoard's event files. Its modules are imported on first use, which takes a tenth of a second.

    `SummaryWriter` queues events for a thread, so a kill could leave a gap before the last checkpoint, and it cannot
    rewind within one file. So this gives the events straight to the record writer beneath it.
    """

    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})

    def text(self, step: int, name: str, text: str) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        code = "\n".join(f"    {line}" for line in text.splitlines())  # indented, or it would be read as Markdown
        self._write(step, summary=text_pb(name, code))

    def rewind(self, step: int) -> None:
        """At the start of a session, TensorBoard forgets what it has read from that session's first step on."""
        self._write(step + 1, session_log={"status": "START"})

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not self._writer:
            self._folder.mkdir(exist_ok=True)
            # A new file for each job, since a kill may have torn the last one. They are read in order of name.
            path = self._folder / f"events.out.tfevents.{time.time():.6f}.stoker"
            self._writer = RecordWriter(path.open("xb", buffering=0))
            self._write(0, file_version="brain.Event:2")
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


class WandbRun:
    """Logs to one Weights & Biases run for each run folder, however many jobs it takes.

    W&B drops a row whose own step goes backwards, as ours does after a rollback. So ours is a column of the row.
    """

    name = "Weights & Biases"

    def __init__(self, run: Path, project: str, settings: Mapping[str, Any]) -> None:
        import wandb

        id_file = run / "wandb" / "id.txt"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            replace_text(id_file, secrets.token_hex(8))
        try:
            self._run = wandb.init(
                project=project,
                name=run.resolve().name,
                id=id_file.read_text(encoding="utf-8").strip(),
                resume="allow",
                dir=run,
                settings=wandb.Settings(console="off"),  # it would take over stderr, and break the progress bar
            )
        except wandb.Error as error:
            raise StokerError(
                f"Weights & Biases could not start: {str(error).rstrip('.')}. "
                "Check the project's name and `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.config.update(dict(settings), allow_val_change=True)  # a continued run may have a larger budget
        self._run.define_metric("*", step_metric="step")
        self._html = wandb.Html

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def text(self, step: int, name: str, text: str) -> None:
        self._run.log({name: self._html(f"<pre>{html.escape(text)}</pre>", inject=False), "step": step})

    def rewind(self, step: int) -> None:
        """W&B keeps the rows of undone steps, so this marks the place where its curves double back."""
        self._run.log({"resumed_from": step, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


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
        sinks.append(EventFile(run / "tensorboard"))
    tracker = Tracker(sinks)
    failed = False
    try:
        tracker.rewind(first_step - 1)
        tracker.text(max(0, first_step - 1), "settings", json.dumps(dict(settings), indent=2, default=str))
        yield tracker
    except Exception:
        failed = True
        raise
    finally:
        tracker.close(failed)
