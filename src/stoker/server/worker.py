"""The engine's thread.

The loop sends commands through a queue. The thread answers with one callback for each step.
"""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from stoker.engine import Delta, Engine, EngineStats
from stoker.errors import StokerError
from stoker.messages import log
from stoker.server.errors import ApiError
from stoker.server.jobs import Job, Pacer
from stoker.server.metrics import Metrics
from stoker.server.settings import ServerSettings

_FAILURES_UNTIL_UNHEALTHY = 3  # in a row: a lost GPU fails every step


class Worker:
    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, settings: ServerSettings) -> None:
        self.capacity = engine.settings.max_sequences + settings.max_queue
        self.metrics = Metrics(engine.stats())
        self._engine, self._loop = engine, loop
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="stoker-engine", daemon=True)
        # The loop's:
        self._jobs: set[Job] = set()
        self._pacer = Pacer(loop)
        self._places_taken = 0
        self._closed = False
        # The thread's:
        self._requests: dict[Job, list[int]] = {}
        self._owners: dict[int, tuple[Job, int]] = {}  # with the index of the request's first choice
        self._failures = 0

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns when the thread has left the engine idle."""
        self._commands.put(None)
        self._thread.join()

    # On the event loop

    @property
    def healthy(self) -> bool:
        return not self._closed and self._failures < _FAILURES_UNTIL_UNHEALTHY

    def close(self) -> None:
        """Ends every job, and takes no more."""
        self._closed = True
        for job in self._jobs:
            job.fail(_closing())

    @contextmanager
    def places(self, number: int) -> Iterator[None]:
        if self._closed:
            raise _closing()
        if self._places_taken + number > self.capacity:
            message = "The server's queue is full. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._places_taken += number
        try:
            yield
        finally:
            self._places_taken -= number

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """However the block ends, the job's blocks are freed. It holds its places until its reply is sent."""
        with self.places(job.order.choices):
            self._jobs.add(job)
            self._commands.put(partial(self._add, job))
            try:
                yield
            finally:
                self._jobs.remove(job)
                self._commands.put(partial(self._drop, job))

    def _deliver(self, deltas: list[Delta], owners: list[tuple[Job, int]], stats: EngineStats) -> None:
        now, metrics, due = time.perf_counter(), self.metrics, self._pacer.due
        metrics.stats = stats
        for delta, (job, first) in zip(deltas, owners, strict=True):
            choice = first + delta.index
            job.unread.append((choice, delta))
            if before := job.heard[choice]:
                metrics.between_tokens.observe(now - before, len(delta.tokens) or 1)
                if job.order.stream:
                    due.add(job)
            else:
                metrics.first_token.observe(now - job.arrived)
                job.wake()
            job.heard[choice] = now
            if delta.finish == "error":
                job.fail(ApiError(500, "The model's logits are not finite.", code="model_diverged"))
            elif delta.finish:
                job.unfinished -= 1
                job.wake()
        self._pacer.wake()

    # On the engine's thread

    def _work(self) -> None:
        while True:
            try:
                # Only the commands that are there already, so that a flood of them cannot hold up the step.
                for _ in range(self._commands.qsize() or not self._engine.busy):
                    command = self._commands.get()
                    if command is None:
                        return self._drop_all(_closing())
                    command()
                self._step()
            except Exception:
                log.warning("The engine failed, and its requests were dropped.\n%s", traceback.format_exc())
                self._failures += 1
                self._drop_all(ApiError(500, "The engine failed. The server's log has the cause.", code="engine_error"))

    def _step(self) -> None:
        deltas = self._engine.step() if self._engine.busy else []
        if deltas:
            self._failures = 0
        owners = [self._owners[delta.request] for delta in deltas]
        self._loop.call_soon_threadsafe(self._deliver, deltas, owners, self._engine.stats())

    def _add(self, job: Job) -> None:
        requests = self._requests[job] = []
        try:
            for i, prompt in enumerate(job.order.prompts):
                requests.append(self._engine.add(prompt.ids, prompt.sampling))
                self._owners[requests[-1]] = job, i * job.order.n
        except StokerError as error:
            self._loop.call_soon_threadsafe(job.fail, ApiError(400, str(error), code="invalid_value"))

    def _drop(self, job: Job) -> None:
        for request in self._requests.pop(job, ()):
            del self._owners[request]
            self._engine.abort(request)

    def _drop_all(self, error: ApiError) -> None:
        for job in list(self._requests):
            self._loop.call_soon_threadsafe(job.fail, error)
            self._drop(job)


def _closing() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
