"""Decides who may call: the holder of the key or, without a key, anything but another site's page in a browser."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.errors import StokerError
from stoker.server.protocol import ApiError

_OPEN_PATHS = ("/", "/health")
_LOCAL_NAMES = (".localhost", ".docker.internal", ".containers.internal")  # no public name server answers for these


def check_key(key: str | None) -> None:
    """An empty key is usually a shell variable that was not set, and must not leave the server open."""
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise StokerError("The API key must be one or more ASCII characters with no spaces, to fit in a header.")


class AuthMiddleware:
    """Refuses callers without access. It passes `send` on as it is, so it adds nothing to the cost of a token."""

    def __init__(self, app: ASGIApp, key: str | None, loopback: bool, origins: Sequence[str]) -> None:
        check_key(key)
        self._app, self._loopback, self._origins = app, loopback, origins
        self._digest = None if key is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            headers = Headers(scope=scope)
            error = _key_error(headers, self._digest) if self._digest else self._origin_error(headers)
        app = error.response() if error else self._app
        await app(scope, receive, send)

    def _origin_error(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A site can point its own name at 127.0.0.1 (DNS rebinding), and its pages then count as this server's.
        if self._loopback and host and not _is_local(host):
            message = f"Without a key, this server answers to localhost and not to '{host}'. Start it with --api-key."
            return ApiError(403, message, code="host_not_allowed")
        if origin is None or origin.partition("://")[2] == host or origin in self._origins or "*" in self._origins:
            return None
        message = f"Pages from {origin} may not call this server. Start it with --allow-origin to let them."
        return ApiError(403, message, code="origin_not_allowed")


def _key_error(headers: Headers, expected: bytes) -> ApiError | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(_digest(given.strip()), expected):
        return None
    message = "The API key is wrong or missing. Send it in the header 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _digest(key: str) -> bytes:
    """Digests are all as long, so comparing them does not even tell the key's length."""
    return hashlib.sha256(key.encode()).digest()


def _is_local(host: str) -> bool:
    name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
    try:
        ipaddress.ip_address(name)  # an address cannot be pointed anywhere else
    except ValueError:
        return f".{name}".endswith(_LOCAL_NAMES)
    return True
