"""The life of one request for text: read it, queue it, and answer until it ends or its client leaves."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.server.async_engine import AsyncEngine
from stoker.server.body import read_body
from stoker.server.errors import ApiError
from stoker.server.jobs import RequestState
from stoker.server.requests import GenerationRequest
from stoker.server.responses import Reply
from stoker.server.settings import ServerSettings

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_MOST_AT_ONCE = 256  # events in one write, so that a long backlog does not hold up the loop


@dataclass(frozen=True)
class Generation:
    """An ASGI endpoint."""

    worker: AsyncEngine
    settings: ServerSettings
    take_order: Callable[[bytes], GenerationRequest]
    new_reply: Callable[[GenerationRequest], Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, metrics = 500, self.worker.metrics
        try:
            job = await self._read(Request(scope, receive))
            with self.worker.running(job):
                watcher = asyncio.create_task(_watch(job, receive))
                try:
                    if job.order.stream:
                        await _stream(job, self.new_reply(job.order), send)
                    else:
                        response = await _whole(job, self.new_reply(job.order))
                        await response(scope, receive, send)
                finally:
                    watcher.cancel()
            status = job.error.status if job.error else 200
            if status == 200:
                metrics.duration.observe(time.perf_counter() - job.arrived)
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            metrics.requests[status] += 1

    async def _read(self, request: Request) -> RequestState:
        body = await read_body(request, self.settings)
        arrived = time.perf_counter()
        with self.worker.places(1):  # so a full server spends nothing on tokenising
            return RequestState(await self.worker.health.read(self.take_order, body), arrived)


async def _watch(job: RequestState, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ApiError(499, "The client left."))


async def _whole(job: RequestState, reply: Reply) -> Response:
    while job.unfinished and not job.error:
        job.waiter = asyncio.get_running_loop().create_future()
        await job.waiter
    if job.error:
        return job.error.response()
    text = await asyncio.to_thread(reply.whole, job.unread) if job.order.logprobs else reply.whole(job.unread)
    return Response(text, media_type="application/json")


async def _stream(job: RequestState, reply: Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    loop, unread = asyncio.get_running_loop(), job.unread
    while (job.unfinished or unread) and not job.error:
        if not unread:
            job.waiter = loop.create_future()
            await job.waiter
            continue
        if unread[0][1].prompt_logprobs:  # thousands of entries
            text = await asyncio.to_thread(reply.event, *unread.popleft())
        else:
            text = reply.event(*unread.popleft())
            for _ in range(min(len(unread), _MOST_AT_ONCE)):
                if unread[0][1].prompt_logprobs:
                    break
                text += reply.event(*unread.popleft())
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
    last = f"data: {job.error.as_json()}\n\n" if job.error else reply.last_events()
    await send({"type": "http.response.body", "body": last.encode()})
