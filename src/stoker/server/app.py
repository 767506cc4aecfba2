"""The routes, and the life of a request: it is read, queued, and answered until it ends or its client leaves."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from stoker.engine import Engine
from stoker.server.async_engine import AsyncEngine, RequestState
from stoker.server.protocol import ApiError
from stoker.server.requests import GenerationRequest, RequestParser, read_body, unknown_model
from stoker.server.responses import ChatWriter, CompletionWriter, LogprobWriter, ResponseWriter
from stoker.server.settings import ServerSettings

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_MAX_EVENTS_PER_WRITE = 256  # so that a long backlog does not hold up the loop


def build_app(engine: Engine, async_engine: AsyncEngine, settings: ServerSettings, name: str) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    parser = RequestParser(engine, settings.name, async_engine.capacity)
    logprobs = LogprobWriter(engine.tokenizer)
    routes = {
        "/v1/completions": (parser.completion, CompletionWriter),
        "/v1/chat/completions": (parser.chat, ChatWriter),
    }
    for path, (parse, writer) in routes.items():
        endpoint = GenerationEndpoint(async_engine, settings, parse, partial(writer, model=name, logprobs=logprobs))
        app.add_route(path, endpoint, methods=["POST"])  # type: ignore[arg-type]

    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "stoker",
        "max_model_len": engine.context,
        "chat": engine.tokenizer.chat_template is not None,
        "sampling_defaults": engine.sampling_defaults,
    }
    page = (files("stoker.server") / "playground.html").read_text(encoding="utf-8")
    page_headers = {"Content-Security-Policy": _content_security_policy(page), "X-Content-Type-Options": "nosniff"}
    get = partial(app.api_route, methods=["GET", "HEAD"])

    @get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @get("/v1/models/{requested:path}")
    async def model(requested: str) -> Response:
        if requested != name:
            raise unknown_model(requested, name)
        return JSONResponse(card)

    @get("/health")
    async def health() -> Response:
        if problem := async_engine.problem():
            raise ApiError(503, problem, code="unhealthy")
        return JSONResponse({"status": "ok"})

    @get("/metrics")
    async def metrics() -> Response:
        return Response(async_engine.metrics.exposition(), media_type="text/plain; version=0.0.4")

    @get("/")
    async def playground() -> Response:
        return HTMLResponse(page, headers=page_headers)

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "The server failed. Its log has the cause.", code="internal_error").response()
    path = request.scope["path"]
    if error.status_code == 405:
        message = f"{path} does not take {request.method}."
        return ApiError(405, message, code="method_not_allowed", headers=error.headers).response()
    message = f"There is no {path}. This server has /v1/completions, /v1/chat/completions and /v1/models."
    return ApiError(error.status_code, message, code="unknown_url").response()


def _content_security_policy(page: str) -> str:
    """Let the page run its own script and style, call this server, and nothing else."""
    rules = ["default-src 'none'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)


@dataclass(frozen=True)
class GenerationEndpoint:
    """The ASGI endpoint of completions or of chats. It writes to the connection itself, to keep a token's cost low."""

    async_engine: AsyncEngine
    settings: ServerSettings
    parse: Callable[[bytes], GenerationRequest]
    make_writer: Callable[[GenerationRequest], ResponseWriter]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, metrics = 500, self.async_engine.metrics
        try:
            state = await self._read(Request(scope, receive))
            with self.async_engine.running(state):
                watcher = asyncio.create_task(_watch_disconnect(state, receive))
                try:
                    if state.request.stream:
                        await _stream_response(state, self.make_writer(state.request), send)
                    else:
                        response = await _whole_response(state, self.make_writer(state.request))
                        await response(scope, receive, send)
                finally:
                    watcher.cancel()
            status = state.error.status if state.error else 200
            if status == 200:
                metrics.duration.observe(time.perf_counter() - state.arrived)
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            metrics.requests[status] += 1

    async def _read(self, request: Request) -> RequestState:
        body = await read_body(request, self.settings)
        arrived = time.perf_counter()
        with self.async_engine.reserve(1):  # so a full server spends nothing on tokenising
            return RequestState(await self.async_engine.health.parse(self.parse, body), arrived)


async def _watch_disconnect(state: RequestState, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    state.fail(ApiError(499, "The client left."))


async def _whole_response(state: RequestState, writer: ResponseWriter) -> Response:
    while state.unfinished and not state.error:
        state.waiter = asyncio.get_running_loop().create_future()
        await state.waiter
    if state.error:
        return state.error.response()
    if state.request.logprobs:  # long enough to hold up the loop
        text = await asyncio.to_thread(writer.whole, state.pending)
    else:
        text = writer.whole(state.pending)
    return Response(text, media_type="application/json")


async def _stream_response(state: RequestState, writer: ResponseWriter, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    loop, pending = asyncio.get_running_loop(), state.pending
    while (state.unfinished or pending) and not state.error:
        if not pending:
            state.waiter = loop.create_future()
            await state.waiter
            continue
        if pending[0][1].prompt_logprobs:  # thousands of entries
            text = await asyncio.to_thread(writer.event, *pending.popleft())
        else:
            text = writer.event(*pending.popleft())
            for _ in range(min(len(pending), _MAX_EVENTS_PER_WRITE)):
                if pending[0][1].prompt_logprobs:
                    break
                text += writer.event(*pending.popleft())
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
    last = f"data: {state.error.as_json()}\n\n" if state.error else writer.last_events()
    await send({"type": "http.response.body", "body": last.encode()})
