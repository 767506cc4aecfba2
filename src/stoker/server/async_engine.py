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
from stoker.server.health import Health
from stoker.server.jobs import Pacer, RequestState
from stoker.server.metrics import Metrics
from stoker.server.settings import ServerSettings


class AsyncEngine:
    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, settings: ServerSettings) -> None:
        self.capacity = engine.settings.max_sequences + settings.max_queue
        self.metrics = Metrics(engine.stats())
        self.health = Health(engine, settings.stall_time)
        self._engine, self._loop = engine, loop
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        # The loop's:
        self._jobs: set[RequestState] = set()
        self._pacer = Pacer(loop)
        self._places_taken, self._requests_held = 0, 0
        self._refusal: Callable[[], ApiError] | None = None  # once it takes no more jobs
        # The thread's:
        self._requests: dict[RequestState, list[int]] = {}
        self._owners: dict[int, tuple[RequestState, int]] = {}  # with the index of the request's first choice
        self._flops = 0  # as of the latest step

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns when the thread has left the engine idle."""
        self._commands.put(None)
        self._thread.join()

    # On the event loop

    def problem(self) -> str | None:
        """Why the server cannot answer requests, if it cannot."""
        return str(self._refusal()) if self._refusal else self.health.problem()

    def close(self) -> None:
        self._refuse_all(_closing)

    def _refuse_all(self, refusal: Callable[[], ApiError]) -> None:
        """Ends every job, and takes no more."""
        self._refusal = refusal
        for job in self._jobs:
            job.fail(refusal())

    @contextmanager
    def places(self, number: int) -> Iterator[None]:
        """Places for one request. A few requests with many choices cannot shut out those with one."""
        if self._refusal:
            raise self._refusal()
        taken = self._requests_held if number == 1 else self._places_taken
        if taken + number > self.capacity:
            message = "The server's queue is full. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._places_taken += number
        self._requests_held += 1
        try:
            yield
        finally:
            self._places_taken -= number
            self._requests_held -= 1

    @contextmanager
    def running(self, job: RequestState) -> Iterator[None]:
        """However the block ends, the job's blocks are freed. It holds its places until its reply is sent."""
        with self.places(job.order.choices):
            self._jobs.add(job)
            self._commands.put(partial(self._add, job))
            try:
                yield
            finally:
                self._jobs.remove(job)
                self._commands.put(partial(self._drop, job))

    def _deliver(self, deltas: list[Delta], owners: list[tuple[RequestState, int]], stats: EngineStats) -> None:
        now, metrics, due = time.perf_counter(), self.metrics, self._pacer.due
        metrics.stats = stats
        for delta, (job, first) in zip(deltas, owners, strict=True):
            choice = first + delta.index
            job.unread.append((choice, delta))
            if before := job.heard[choice]:
                tokens = len(delta.tokens) or 1  # speculation gives several at once, and they share the wait
                for _ in range(tokens):
                    metrics.between_tokens.observe((now - before) / tokens)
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

    def _run(self) -> None:
        try:
            self._work()
        except BaseException:
            log.warning("The engine has stopped for good.\n%s", traceback.format_exc())
            self._loop.call_soon_threadsafe(self._refuse_all, _dead)

    def _work(self) -> None:
        while True:
            try:
                # Only the commands that are there already, so that a flood of them cannot hold up the step.
                for _ in range(self._commands.qsize() or not self._engine.busy):
                    command = self._next_command()
                    if command is None:
                        return self._drop_all(_closing())
                    command()
                self._step()
            except Exception:
                log.warning("The engine failed, and its requests were dropped.\n%s", traceback.format_exc())
                self.health.failures += 1
                self._drop_all(ApiError(500, "The engine failed. The server's log has the cause.", code="engine_error"))

    def _next_command(self) -> Callable[[], None] | None:
        if self._engine.busy:
            return self._commands.get()
        self.health.engine_idles()
        command = self._commands.get()
        self.health.engine_advances()
        return command

    def _step(self) -> None:
        deltas = self._engine.step() if self._engine.busy else []
        if deltas:
            self.health.failures = 0
        stats = self._engine.stats()
        if stats.flops != self._flops:
            self._flops = stats.flops
            self.health.engine_advances()
        owners = [self._owners[delta.request] for delta in deltas]
        self._loop.call_soon_threadsafe(self._deliver, deltas, owners, stats)

    def _add(self, job: RequestState) -> None:
        requests = self._requests[job] = []
        try:
            for i, prompt in enumerate(job.order.prompts):
                requests.append(self._engine.add(prompt.ids, prompt.sampling, group=job))
                self._owners[requests[-1]] = job, i * job.order.n
        except StokerError as error:
            self._loop.call_soon_threadsafe(job.fail, ApiError(400, str(error), code="invalid_value"))

    def _drop(self, job: RequestState) -> None:
        for request in self._requests.pop(job, ()):
            del self._owners[request]
            self._engine.abort(request)

    def _drop_all(self, error: ApiError) -> None:
        for job in list(self._requests):
            self._loop.call_soon_threadsafe(job.fail, error)
            self._drop(job)


def _closing() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


def _dead() -> ApiError:
    return ApiError(503, "The engine has stopped for good. The server's log has the cause.", code="unhealthy")
