"""Runs the engine in a thread of its own, for the requests on the event loop.

The loop sends commands through a queue, and the thread answers with one callback for each step.
"""

import asyncio
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from stoker.engine import Delta, Engine, EngineStats
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import flops_per_token
from stoker.server.metrics import Metrics
from stoker.server.protocol import ApiError
from stoker.server.requests import GenerationRequest
from stoker.server.settings import ServerSettings

_WRITING_SHARE = 1 / 3
_MIN_PAUSE, _MAX_PAUSE = 0.001, 0.05  # seconds; the loop's timers are no finer than the first
_FAILURES_UNTIL_UNHEALTHY = 3  # in a row: a lost GPU fails every step
_SLOWEST_GPU, _SLOWEST_CPU = 1e11, 1e9  # FLOP/s, far below those of any machine that serves
_LONGEST_STEP_FACTOR = 4

Result = TypeVar("Result")


class RequestState:
    """A request in progress, with the deltas that wait to be written. It belongs to the event loop."""

    def __init__(self, request: GenerationRequest, arrived: float) -> None:
        self.request, self.arrived = request, arrived
        self.pending: deque[tuple[int, Delta]] = deque()  # each with the index of its choice
        self.unfinished = request.choices
        self.last_token_at = [0.0] * request.choices  # for each choice
        self.error: ApiError | None = None
        self.waiter: asyncio.Future[None] | None = None

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.wake()

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class StreamThrottle:
    """Keeps writing to streams within a share of the time. A stream that has to wait sends several tokens at once.

    A write costs ten times as much as a token's JSON, and holds the GIL that the engine needs.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: set[RequestState] = set()
        self._loop, self._ready = loop, True

    def wake(self) -> None:
        if self._ready and self.due:
            self._ready, start = False, time.thread_time()
            for state in self.due:
                state.wake()
            self.due.clear()
            self._loop.call_soon(self._pause, start)  # runs after the streams that were just woken

    def _pause(self, start: float) -> None:
        pause = (time.thread_time() - start) * (1 / _WRITING_SHARE - 1)
        if pause < _MIN_PAUSE:
            self._resume()
        else:
            self._loop.call_later(min(pause, _MAX_PAUSE), self._resume)

    def _resume(self) -> None:
        self._ready = True
        self.wake()


class AsyncEngine:
    """Admits requests, steps the engine while there are any, and hands each its deltas."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, settings: ServerSettings) -> None:
        self.capacity = engine.settings.max_sequences + settings.max_queue
        self.metrics = Metrics(engine.stats())
        self.health = HealthMonitor(engine, settings.stall_time)
        self._engine, self._loop = engine, loop
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stoker-engine", daemon=True)
        # Only the event loop uses these.
        self._states: set[RequestState] = set()
        self._throttle = StreamThrottle(loop)
        self._reserved_choices, self._reserved_requests = 0, 0
        self._shutdown_error: Callable[[], ApiError] | None = None  # once it takes no more requests
        # Only the engine's thread uses these.
        self._request_ids: dict[RequestState, list[int]] = {}
        self._owners: dict[int, tuple[RequestState, int]] = {}  # with the index of the request's first choice
        self._flops = 0  # as of the latest step

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Return when the thread has left the engine idle."""
        self._commands.put(None)
        self._thread.join()

    # On the event loop

    def problem(self) -> str | None:
        """Why the server cannot answer requests, if it cannot."""
        return str(self._shutdown_error()) if self._shutdown_error else self.health.problem()

    def close(self) -> None:
        self._fail_all(_closing_error)

    def _fail_all(self, make_error: Callable[[], ApiError]) -> None:
        """End every request, and take no more."""
        self._shutdown_error = make_error
        for state in self._states:
            state.fail(make_error())

    @contextmanager
    def reserve(self, choices: int) -> Iterator[None]:
        """Reserve room for one request. A few requests with many choices cannot shut out those with one."""
        if self._shutdown_error:
            raise self._shutdown_error()
        reserved = self._reserved_requests if choices == 1 else self._reserved_choices
        if reserved + choices > self.capacity:
            message = "The server's queue is full. Try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._reserved_choices += choices
        self._reserved_requests += 1
        try:
            yield
        finally:
            self._reserved_choices -= choices
            self._reserved_requests -= 1

    @contextmanager
    def running(self, state: RequestState) -> Iterator[None]:
        """Run a request. However this ends, its cache blocks are freed. It stays counted until its response is sent."""
        with self.reserve(state.request.choices):
            self._states.add(state)
            self._commands.put(partial(self._add, state))
            try:
                yield
            finally:
                self._states.remove(state)
                self._commands.put(partial(self._abort, state))

    def _deliver(self, deltas: list[Delta], owners: list[tuple[RequestState, int]], stats: EngineStats) -> None:
        now, metrics, due = time.perf_counter(), self.metrics, self._throttle.due
        metrics.stats = stats
        for delta, (state, first_choice) in zip(deltas, owners, strict=True):
            choice = first_choice + delta.index
            state.pending.append((choice, delta))
            before = state.last_token_at[choice]
            if before:
                tokens = len(delta.tokens) or 1  # speculation gives several at once, and they share the wait
                for _ in range(tokens):
                    metrics.between_tokens.observe((now - before) / tokens)
                if state.request.stream:
                    due.add(state)
            else:
                metrics.first_token.observe(now - state.arrived)
                state.wake()
            state.last_token_at[choice] = now
            if delta.finish == "error":
                state.fail(ApiError(500, "The model's logits are not finite.", code="model_diverged"))
            elif delta.finish:
                state.unfinished -= 1
                state.wake()
        self._throttle.wake()

    # On the engine's thread

    def _run(self) -> None:
        try:
            self._run_steps()
        except BaseException:
            log.warning("The engine has stopped for good.\n%s", traceback.format_exc())
            self._loop.call_soon_threadsafe(self._fail_all, _dead_error)

    def _run_steps(self) -> None:
        while True:
            try:
                # Only the commands that are there already, so that a flood of them cannot hold up the step.
                # An idle engine waits for one.
                waiting = self._commands.qsize()
                for _ in range(waiting if self._engine.busy else max(waiting, 1)):
                    command = self._next_command()
                    if command is None:
                        return self._abort_all(_closing_error())
                    command()
                self._step()
            except Exception:
                log.warning("The engine failed, and its requests were dropped.\n%s", traceback.format_exc())
                self.health.failures += 1
                self._abort_all(
                    ApiError(500, "The engine failed. The server's log has the cause.", code="engine_error")
                )

    def _next_command(self) -> Callable[[], None] | None:
        if self._engine.busy:
            return self._commands.get()
        self.health.on_idle()
        command = self._commands.get()
        self.health.on_progress()
        return command

    def _step(self) -> None:
        deltas = self._engine.step() if self._engine.busy else []
        if deltas:
            self.health.failures = 0
        stats = self._engine.stats()
        if stats.flops != self._flops:
            self._flops = stats.flops
            self.health.on_progress()
        owners = [self._owners[delta.request] for delta in deltas]
        self._loop.call_soon_threadsafe(self._deliver, deltas, owners, stats)

    def _add(self, state: RequestState) -> None:
        request_ids = self._request_ids[state] = []
        try:
            for i, prompt in enumerate(state.request.prompts):
                request_ids.append(self._engine.add(prompt.ids, prompt.sampling, group=state))
                self._owners[request_ids[-1]] = state, i * state.request.n
        except StokerError as error:
            self._loop.call_soon_threadsafe(state.fail, ApiError(400, str(error), code="invalid_value"))

    def _abort(self, state: RequestState) -> None:
        for request_id in self._request_ids.pop(state, ()):
            del self._owners[request_id]
            self._engine.abort(request_id)

    def _abort_all(self, error: ApiError) -> None:
        for state in list(self._request_ids):
            self._loop.call_soon_threadsafe(state.fail, error)
            self._abort(state)


def _closing_error() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


def _dead_error() -> ApiError:
    return ApiError(503, "The engine has stopped for good. The server's log has the cause.", code="unhealthy")


class HealthMonitor:
    """Tells /health whether work is stuck: without progress for `stall_time` seconds more than it could need."""

    def __init__(self, engine: Engine, stall_time: float) -> None:
        self._engine, self._stall_time = engine, stall_time
        speed = _SLOWEST_GPU if engine.model.device.type == "cuda" else _SLOWEST_CPU
        self._seconds_per_token = flops_per_token(engine.model.transformer.spec) / 3 / speed  # no backward pass
        # Written by the engine's thread:
        self.failures = 0
        self._working_since: float | None = None  # its latest progress, or None while it has nothing to do
        self._longest_step = 0.0
        # Written by the event loop:
        self._parsing = 0
        self._parsed_at = 0.0

    def on_idle(self) -> None:
        self._working_since = None

    def on_progress(self) -> None:
        now = time.monotonic()
        if self._working_since is not None:
            self._longest_step = max(self._longest_step, min(now - self._working_since, self._allowed_step()))
        self._working_since = now

    async def parse(self, parse: Callable[[bytes], Result], body: bytes) -> Result:
        """Run `parse(body)` in the pool of threads, which is stuck if it has requests and finishes none."""
        if not self._parsing:
            self._parsed_at = time.monotonic()
        self._parsing += 1
        try:
            return await asyncio.to_thread(parse, body)
        finally:
            self._parsing -= 1
            self._parsed_at = time.monotonic()

    def problem(self) -> str | None:
        now, since = time.monotonic(), self._working_since
        if self.failures >= _FAILURES_UNTIL_UNHEALTHY:
            return "The engine's steps are failing. The server's log has the cause."
        if since is not None and now - since > self._allowed_step():
            return f"The engine is stuck: it has computed nothing for {now - since:.0f} s."
        if self._parsing and now - self._parsed_at > self._stall_time:
            return f"Reading requests is stuck: none has been tokenised for {now - self._parsed_at:.0f} s."
        return None

    def _allowed_step(self) -> float:
        slowest = self._engine.step_tokens_planned * self._seconds_per_token
        return self._stall_time + max(slowest, _LONGEST_STEP_FACTOR * self._longest_step)
