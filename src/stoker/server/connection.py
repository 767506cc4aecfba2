"""Uvicorn's fast HTTP protocol, with the limits that it lacks."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.server.errors import ApiError

_LONGEST_HEAD = 2**16  # bytes
# Java's client offers HTTP/2 with each request, and httptools drops the body of a request that offers an upgrade.
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


def protocol(patience: float) -> type[asyncio.Protocol]:
    """Drops a client that takes `patience` seconds to send its headers, or to make room for more of a reply."""

    class Connection(HttpToolsProtocol):
        _head: int | None = 0  # bytes of headers so far, or None within a body
        _sending: asyncio.TimerHandle | None = None
        _reading: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._sending = self._deadline()

        def data_received(self, data: bytes) -> None:
            if self._head is not None:
                self._head += len(data)
                data = _UPGRADE.sub(b"", data, count=1)
            super().data_received(data)
            if self._head and self._head > _LONGEST_HEAD and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._sending = self._sending or self._deadline()

        def on_headers_complete(self) -> None:
            _cancel(self._sending)
            self._head = self._sending = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head = 0
            super().on_message_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._reading = self._deadline()

        def resume_writing(self) -> None:
            _cancel(self._reading)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            _cancel(self._sending)
            _cancel(self._reading)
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
