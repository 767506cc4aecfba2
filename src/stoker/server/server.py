"""Starts and stops the server: its socket, its connections and its threads.

One thread serves HTTP and one runs the engine, which leaves the caller's free. The socket is bound before the model
loads, and accepts nobody until the server is ready.
"""

import asyncio
import errno
import gc
import ipaddress
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.engine import Engine
from stoker.errors import StokerError
from stoker.server.app import build_app
from stoker.server.async_engine import AsyncEngine
from stoker.server.auth import AuthMiddleware
from stoker.server.protocol import ApiError
from stoker.server.settings import ServerSettings

_KEEP_ALIVE = 75  # seconds: longer than clients and proxies keep a connection, so they never reuse a closed one
_GC_THRESHOLD = 20_000  # at Python's default, collecting takes a fifth of the server's time
_SHUTDOWN_NOTICE = 1.0  # seconds for clients to read that the server is stopping
_MAX_HEADER_BYTES = 2**16
# Java's client offers HTTP/2 with each request, and httptools drops the body of a request that offers an upgrade.
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Server:
    """Serves within a `with` block, during which nothing else may use the engine.

    `listener` comes from `bind`, and is by default a free port on loopback. `name` is what the model is called
    unless the settings say.
    """

    def __init__(
        self,
        engine: Engine,
        listener: socket.socket | None = None,
        settings: ServerSettings | None = None,
        *,
        name: str = "stoker",
        api_key: str | None = None,
    ) -> None:
        self._settings = settings = settings or ServerSettings()
        self._listener = listener or bind("127.0.0.1", 0)
        self.name, self.url = settings.name or name, _url(self._listener)
        self._loop = _new_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(4, "stoker-text"))  # more would only queue for the GIL
        self._async_engine = AsyncEngine(engine, self._loop, settings)
        app: ASGIApp = build_app(engine, self._async_engine, settings, self.name)
        app = AuthMiddleware(app, api_key, is_loopback(self._listener), settings.allow_origins)
        if settings.allow_origins:
            app = CORSMiddleware(app, settings.allow_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        config = uvicorn.Config(
            app,
            http=_http_protocol(settings.patience),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        self._http = uvicorn.Server(config)
        self._gc_thresholds = gc.get_threshold()
        self._thread = threading.Thread(target=self._serve, name="stoker-http", daemon=True)
        self._ended = threading.Event()  # an interrupted `join` would take the thread for dead

    def __enter__(self) -> Self:
        gc.freeze()  # a full collection would walk all of PyTorch, and pause every stream
        gc.set_threshold(_GC_THRESHOLD)
        _allow_reuse(self._listener)
        self._listener.listen(socket.SOMAXCONN)  # from here on, connections wait for the loop
        self._async_engine.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.should_exit = True
        with suppress(KeyboardInterrupt):  # a second Ctrl-C cuts the grace short
            self.wait(self._settings.grace)
        self._loop.call_soon_threadsafe(self._async_engine.close)
        self.wait(_SHUTDOWN_NOTICE)
        self._loop.call_soon_threadsafe(self._abort_connections)
        self._thread.join()
        self._async_engine.stop()
        self._loop.close()
        gc.unfreeze()
        gc.set_threshold(*self._gc_thresholds)

    def wait(self, seconds: float | None = None) -> None:
        """Block while the server runs."""
        self._ended.wait(seconds)

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._http.serve([self._listener]))
        finally:
            self._ended.set()

    def _abort_connections(self) -> None:
        for client in list(self._http.server_state.connections):
            client.transport.abort()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()  # which writes to a socket without giving up the GIL and queueing for it again


def bind(host: str, port: int) -> socket.socket:
    """Claim a port. Port 0 takes any that is free."""
    if not 0 <= port < 2**16:
        raise StokerError(f"There is no port {port}. Give --port a number up to 65535, or 0 for any free one.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StokerError(f"Cannot find the host '{host}'. Give --host an address such as 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # every client tries IPv4
    listener = socket.socket(family)
    try:
        _bind_address(listener, address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise StokerError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise StokerError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None
    return listener


def _bind_address(listener: socket.socket, address: tuple[Any, ...]) -> None:
    """Reuse lets a restarted server take its port at once. It comes second, as it lets two that load share a port."""
    try:
        listener.bind(address)
    except OSError:
        _allow_reuse(listener)
        listener.bind(address)


def _allow_reuse(listener: socket.socket) -> None:
    if sys.platform != "win32":  # where it would take the port from a live server
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _http_protocol(patience: float) -> type[asyncio.Protocol]:
    """Uvicorn's fast HTTP protocol, with the limits that it lacks.

    It drops a client that takes `patience` seconds to send its headers, or to make room for more of a response.
    """

    class Connection(HttpToolsProtocol):
        _header_bytes: int | None = 0  # bytes of headers so far, or None within a body
        _header_timer: asyncio.TimerHandle | None = None
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._header_timer = self._deadline()

        def data_received(self, data: bytes) -> None:
            if self._header_bytes is not None:
                self._header_bytes += len(data)
                data = _UPGRADE.sub(b"", data, count=1)
            super().data_received(data)
            if self._header_bytes and self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._header_timer = self._header_timer or self._deadline()

        def on_headers_complete(self) -> None:
            _cancel(self._header_timer)
            self._header_bytes = self._header_timer = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._header_bytes = 0
            super().on_message_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._write_timer = self._deadline()

        def resume_writing(self) -> None:
            _cancel(self._write_timer)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._header_timer)
            _cancel(self._write_timer)
            super().connection_lost(exc)

        def send_400_response(self, msg: str) -> None:
            body = ApiError(400, msg, code="invalid_http").as_json().encode()
            head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
            self.transport.close()

        def _deadline(self) -> asyncio.TimerHandle:
            return self.loop.call_later(patience, self.transport.abort)

    return Connection


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
