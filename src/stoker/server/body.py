"""A request's body: bounded in size and time, and strict JSON."""

import asyncio
import codecs
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from stoker.server.errors import ApiError
from stoker.server.settings import ServerSettings


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    message = f"The body is larger than this server's limit of {settings.max_body:,} bytes (--max-body)."
    too_large = ApiError(413, message, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > settings.max_body:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported. Send plain JSON.", code="unsupported_encoding")
    body = bytearray()
    try:
        async with asyncio.timeout(settings.patience):
            async for chunk in request.stream():
                body += chunk
                if len(body) > settings.max_body:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        message = "The body did not arrive in full."
        raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """Unlike the standard library's parser, this one refuses NaN, lone surrogates and deep nesting."""
    if body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ApiError(400, "The body starts with a byte-order mark. Send UTF-8 without one.", code="invalid_json")
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return parsed
