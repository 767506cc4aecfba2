"""Whether the server's threads are getting anywhere, for /health."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from stoker.engine import Engine
from stoker.model import flops_per_token

Result = TypeVar("Result")

_FAILURES_UNTIL_UNHEALTHY = 3  # in a row: a lost GPU fails every step
_SLOWEST_GPU, _SLOWEST_CPU = 1e11, 1e9  # FLOP/s, far below those of any machine that serves
_TIMES_THE_LONGEST_STEP = 4


class Health:
    """Work is stuck when it has made no progress for `stall_time` seconds more than it could honestly need."""

    def __init__(self, engine: Engine, stall_time: float) -> None:
        self._engine, self._stall_time = engine, stall_time
        speed = _SLOWEST_GPU if engine.model.device.type == "cuda" else _SLOWEST_CPU
        self._seconds_per_token = flops_per_token(engine.model.transformer.spec) / 3 / speed  # no backward pass
        # Written by the engine's thread:
        self.failures = 0
        self._working_since: float | None = None  # its latest progress, or None while it has nothing to do
        self._longest_step = 0.0
        # Written by the event loop:
        self._readers = 0
        self._read_at = 0.0

    def engine_idles(self) -> None:
        self._working_since = None

    def engine_advances(self) -> None:
        now = time.monotonic()
        if self._working_since is not None:
            self._longest_step = max(self._longest_step, min(now - self._working_since, self._allowed_step()))
        self._working_since = now

    async def read(self, parse: Callable[[bytes], Result], body: bytes) -> Result:
        """`parse(body)` in the pool of threads, which is stuck if it has requests and finishes none."""
        if not self._readers:
            self._read_at = time.monotonic()
        self._readers += 1
        try:
            return await asyncio.to_thread(parse, body)
        finally:
            self._readers -= 1
            self._read_at = time.monotonic()

    def problem(self) -> str | None:
        now, since = time.monotonic(), self._working_since
        if self.failures >= _FAILURES_UNTIL_UNHEALTHY:
            return "The engine's steps are failing. The server's log has the cause."
        if since is not None and now - since > self._allowed_step():
            return f"The engine is stuck: it has computed nothing for {now - since:.0f} s."
        if self._readers and now - self._read_at > self._stall_time:
            return f"Reading requests is stuck: none has been tokenised for {now - self._read_at:.0f} s."
        return None

    def _allowed_step(self) -> float:
        slowest = self._engine.step_tokens_planned * self._seconds_per_token
        return self._stall_time + max(slowest, _TIMES_THE_LONGEST_STEP * self._longest_step)
