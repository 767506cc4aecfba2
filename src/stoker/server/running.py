"""Starting and stopping: one thread for HTTP and one for the engine, which leaves the caller's free."""

import asyncio
import gc
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stoker.engine import Engine
from stoker.server import connection, listening
from stoker.server.app import build_app
from stoker.server.async_engine import AsyncEngine
from stoker.server.auth import Access
from stoker.server.settings import ServerSettings

_KEEP_ALIVE = 75  # seconds: longer than clients and proxies keep a connection, so they never reuse a closed one
_YOUNG_OBJECTS = 20_000  # at Python's default, collecting takes a fifth of the server's time
_LAST_WORDS = 1.0  # seconds for clients to read that the server is stopping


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
        self._listener = listener or listening.bind("127.0.0.1", 0)
        self.name, self.url = settings.name or name, listening.url(self._listener)
        self._loop = _new_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(4, "stoker-text"))  # more would only queue for the GIL
        self._worker = AsyncEngine(engine, self._loop, settings)
        app: ASGIApp = build_app(engine, self._worker, settings, self.name)
        app = Access(app, api_key, listening.is_loopback(self._listener), settings.allow_origins)
        if settings.allow_origins:
            app = CORSMiddleware(app, settings.allow_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        config = uvicorn.Config(
            app,
            http=connection.protocol(settings.patience),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        self._http, self._thresholds = uvicorn.Server(config), gc.get_threshold()
        self._thread = threading.Thread(target=self._serve, name="stoker-http", daemon=True)
        self._ended = threading.Event()  # an interrupted `join` would take the thread for dead

    def __enter__(self) -> Self:
        gc.freeze()  # a full collection would walk all of PyTorch, and pause every stream
        gc.set_threshold(_YOUNG_OBJECTS)
        listening.listen(self._listener)  # from here on, connections wait for the loop
        self._worker.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.should_exit = True
        with suppress(KeyboardInterrupt):  # a second Ctrl-C cuts the grace short
            self.wait(self._settings.grace)
        self._loop.call_soon_threadsafe(self._worker.close)
        self.wait(_LAST_WORDS)
        self._loop.call_soon_threadsafe(self._hang_up)
        self._thread.join()
        self._worker.stop()
        self._loop.close()
        gc.unfreeze()
        gc.set_threshold(*self._thresholds)

    def wait(self, seconds: float | None = None) -> None:
        """Blocks while the server runs."""
        self._ended.wait(seconds)

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._http.serve([self._listener]))
        finally:
            self._ended.set()

    def _hang_up(self) -> None:
        for client in list(self._http.server_state.connections):
            client.transport.abort()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()  # which writes to a socket without giving up the GIL and queueing for it again
