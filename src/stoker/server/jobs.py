"""Where the engine's deltas wait for their reply, and when that is woken to write them."""

import asyncio
import time
from collections import deque

from stoker.engine import Delta
from stoker.server.errors import ApiError
from stoker.server.requests import GenerationRequest

_WRITING_SHARE = 1 / 3
_SHORTEST_REST, _LONGEST_REST = 0.001, 0.05  # seconds; the loop's timers are no finer than the first


class RequestState:
    """An order in progress. It belongs to the event loop."""

    def __init__(self, order: GenerationRequest, arrived: float) -> None:
        self.order, self.arrived = order, arrived
        self.unread: deque[tuple[int, Delta]] = deque()  # each with the index of its choice
        self.unfinished = order.choices
        self.heard = [0.0] * order.choices  # when each choice last got a token
        self.error: ApiError | None = None
        self.waiter: asyncio.Future[None] | None = None

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.wake()

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class Pacer:
    """Keeps writing to streams within a share of the time. A stream that has to wait sends several tokens at once.

    A write costs ten times as much as a token's JSON, and holds the GIL that the engine needs.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.due: set[RequestState] = set()
        self._loop, self._ready = loop, True

    def wake(self) -> None:
        if self._ready and self.due:
            self._ready, start = False, time.thread_time()
            for job in self.due:
                job.wake()
            self.due.clear()
            self._loop.call_soon(self._rest, start)  # runs after the streams that were just woken

    def _rest(self, start: float) -> None:
        rest = (time.thread_time() - start) * (1 / _WRITING_SHARE - 1)
        if rest < _SHORTEST_REST:
            self._resume()
        else:
            self._loop.call_later(min(rest, _LONGEST_REST), self._resume)

    def _resume(self) -> None:
        self._ready = True
        self.wake()
