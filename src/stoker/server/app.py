"""The routes."""

import base64
import hashlib
import re
import time
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from stoker.engine import Engine
from stoker.server.async_engine import AsyncEngine
from stoker.server.errors import ApiError
from stoker.server.generation import Generation
from stoker.server.logprobs import LogprobWriter
from stoker.server.requests import RequestParser, unknown_model
from stoker.server.responses import ChatReply, CompletionReply
from stoker.server.settings import ServerSettings


def build_app(engine: Engine, worker: AsyncEngine, settings: ServerSettings, name: str) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _shaped)

    parser, logprobs = RequestParser(engine, settings.name, worker.capacity), LogprobWriter(engine.tokenizer)
    for path, take_order, reply in (
        ("/v1/completions", parser.completion, CompletionReply),
        ("/v1/chat/completions", parser.chat, ChatReply),
    ):
        endpoint = Generation(worker, settings, take_order, partial(reply, model=name, logprobs=logprobs))
        app.add_route(path, endpoint, methods=["POST"])  # type: ignore[arg-type]

    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "stoker"}
    card |= {"max_model_len": engine.context, "chat": engine.tokenizer.chat_template is not None}
    card["sampling_defaults"] = engine.sampling_defaults
    page = (files("stoker.server") / "playground.html").read_text(encoding="utf-8")
    page_headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}
    get = partial(app.api_route, methods=["GET", "HEAD"])

    @get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        if asked != name:
            raise unknown_model(asked, name)
        return JSONResponse(card)

    @get("/health")
    async def health() -> Response:
        if problem := worker.problem():
            raise ApiError(503, problem, code="unhealthy")
        return JSONResponse({"status": "ok"})

    @get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics.exposition(), media_type="text/plain; version=0.0.4")

    @get("/")
    async def playground() -> Response:
        return HTMLResponse(page, headers=page_headers)

    return app


async def _shaped(request: Request, error: Exception) -> Response:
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


def _policy(page: str) -> str:
    """Lets the page run its own script and style, call this server, and nothing else."""
    rules = ["default-src 'none'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return "; ".join(rules)
