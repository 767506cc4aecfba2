"""Writes TensorBoard's event files.

`SummaryWriter` queues events for a thread, so a kill could leave a gap before the last checkpoint, and it cannot
rewind within one file. So this gives the events straight to the record writer beneath it.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: RecordWriter | None = None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})

    def text(self, step: int, name: str, text: str) -> None:
        code = "\n".join(f"    {line}" for line in text.splitlines())  # indented, or it would be read as Markdown
        self._write(step, summary=text_pb(name, code))

    def rewind(self, step: int) -> None:
        """At the start of a session, TensorBoard forgets what it has read from that session's first step on."""
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        if not self._writer:
            self._folder.mkdir(exist_ok=True)
            # A new file for each job, since a kill may have torn the last one. They are read in order of name.
            path = self._folder / f"events.out.tfevents.{time.time():.6f}.stoker"
            self._writer = RecordWriter(path.open("xb", buffering=0))
            self._write(0, file_version="brain.Event:2")
        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
