"""One file over HTTP, with retries and resuming.

Requests go through the standard library, because it sends a URL byte for byte. requests, urllib3 and aiohttp each
rewrite some percent escapes, and a signed URL is then refused. The waits between attempts are urllib3's.
"""

import base64
import io
import netrc
import os
import re
import ssl
import string
import urllib.error
import urllib.request
from contextlib import suppress
from functools import cache
from http.client import HTTPException, HTTPResponse, IncompleteRead, responses
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import xxhash
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

import stoker
from stoker.corpus.changes import Stamp, changed, require_same
from stoker.errors import StokerError
from stoker.messages import log

RETRY = Retry(total=7, backoff_factor=1, backoff_max=60)  # waits of 0, 2, 4, 8, 16, 32 and 60 seconds
LONGEST_WAIT = 600  # seconds that a server may ask for
TIMEOUT = 120  # seconds without a byte

_BUSY = {429, 503}
_TRANSIENT = {*_BUSY, 408, 500, 502, 504, *range(520, 525)}
_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 20
_DROPPED = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError, TimeoutError, ssl.SSLEOFError, HTTPException)
_BLOCK = 2**20


def probe(url: str, label: str) -> HTTPResponse:
    """A closed response, for its headers and its final `url`. A URL that is signed for GET refuses HEAD."""
    attempts = _Attempts(url, label, reached=False)
    with attempts.request("HEAD", {}) as response:
        if response.status == 200:
            return response
    with attempts.request("GET", {}) as response:
        return response


def stamp_of(response: HTTPResponse) -> Stamp:
    stamp: dict[str, object] = {}
    if etag := response.headers.get("ETag"):
        stamp["etag"] = etag.removeprefix("W/")
    elif modified := response.headers.get("Last-Modified"):
        stamp["last-modified"] = modified
    if size := size_of(response):
        stamp["size"] = size
    return stamp


def size_of(response: HTTPResponse) -> int | None:
    """Of the whole file, even if the response holds a part."""
    if response.status == 206:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = response.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


class Download(io.RawIOBase):
    """The file that had `stamp` when it was listed. Where a connection drops, the next one takes up."""

    def __init__(self, url: str, label: str, stamp: Stamp, to_seek: bool = False) -> None:
        self._response: HTTPResponse | None = None
        self._attempts, self._label, self._stamp = _Attempts(url, label, reached=True), label, stamp
        self._position = 0  # of the reader
        self._received = 0  # where in the file the response stands
        self._prefix = xxhash.xxh3_64()  # of what was read, if the server has no other way to tell that it is the same

        self._response = first = self._get({"Range": "bytes=0-"} if to_seek else {})
        self._stamp = {**stamp, **stamp_of(first)}
        size = self._stamp.get("size")
        self._size = size if isinstance(size, int) else None
        etag = first.headers.get("ETag", "")
        self._validator = etag if etag and not etag.startswith("W/") else first.headers.get("Last-Modified", "")
        self._seekable = first.status == 206 and bool(self._validator and self._size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size or 0}[whence]
        if origin + offset < 0:
            raise OSError("a position before the start of the file")
        self._position = origin + offset
        if not 0 <= self._position - self._received <= _BLOCK:  # a short way ahead costs less than a request
            self._disconnect()
        return self._position

    def readinto(self, buffer: Any) -> int:
        while self._size is None or self._position < self._size:
            try:
                data = self._next_bytes(len(buffer))
            except (OSError, HTTPException) as error:
                self._disconnect()
                self._attempts.wait(_described(error))
                continue
            buffer[: len(data)] = data
            self._position += len(data)
            self._prefix.update(data)
            self._attempts.reset()
            return len(data)
        return 0

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _next_bytes(self, most: int) -> bytes:
        response = self._response or self._reconnect()
        if self._received < self._position:
            skipped = xxhash.xxh3_64()
            while self._received < self._position:
                if not (data := self._receive(response, min(_BLOCK, self._position - self._received))):
                    raise IncompleteRead(b"")
                skipped.update(data)
            if not self._validator and skipped.digest() != self._prefix.digest():
                raise changed(self._label)
        if not (data := self._receive(response, most)) and self._size is not None:
            raise IncompleteRead(b"")
        return data

    def _receive(self, response: HTTPResponse, most: int) -> bytes:
        data = response.read1(most)
        self._received += len(data)
        return data

    def _reconnect(self) -> HTTPResponse:
        """A server that sends no ranges starts again, and what was read before is passed over."""
        wanted = {"Range": f"bytes={self._position}-", "If-Range": self._validator} if self._validator else {}
        self._response = response = self._get(wanted)
        start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        self._received = int(start[1]) if response.status == 206 and start else 0
        if self._received > self._position or (response.status == 206 and not start):
            raise self._attempts.failure("the server sent another part than was asked for")
        return response

    def _get(self, headers: dict[str, str]) -> HTTPResponse:
        response = self._attempts.request("GET", headers)
        try:
            require_same(self._stamp, stamp_of(response), self._label)
        except StokerError:
            response.close()
            raise
        return response

    def _disconnect(self) -> None:
        if self._response:
            self._response.close()
        self._response = None


class _Attempts:
    """Requests for one URL. Until a server has been `reached`, no such host is a mistake that waiting will not mend."""

    def __init__(self, url: str, label: str, reached: bool) -> None:
        self._url, self._label, self._reached, self._retry = url, label, reached, RETRY

    def request(self, method: str, headers: dict[str, str]) -> HTTPResponse:
        """A successful response. To HEAD, any but that of a busy server."""
        while True:
            try:
                response = _follow(self._url, method, headers)
            except ValueError:  # its message may quote the URL
                raise self.failure("it, or where it redirects to, is no valid web address") from None
            except (OSError, HTTPException) as error:
                cause = getattr(error, "reason", None) if isinstance(error, urllib.error.URLError) else error
                problem = _described(cause if isinstance(cause, Exception) else error)
                if isinstance(cause, ssl.SSLCertVerificationError) or not (
                    self._reached or isinstance(cause, _DROPPED)
                ):
                    raise self.failure(problem) from None
                self.wait(problem)
                continue
            self._reached, status = True, response.status
            if 200 <= status < 300 or (method == "HEAD" and status not in _BUSY):
                return response
            response.close()
            problem = f"{status} {responses.get(status, '')}".strip()
            if status in (404, 410):
                raise StokerError(f"The source {self._label} does not exist. Check the URL.")
            if status in (412, 416):  # the range is gone
                raise changed(self._label)
            if status not in _TRANSIENT:
                raise self.failure(problem)
            self.wait(problem, response)

    def wait(self, problem: str, response: Any = None) -> None:
        try:
            self._retry = self._retry.increment()
        except MaxRetryError:
            raise self.failure(f"{problem}, in {len(self._retry.history) + 1} attempts") from None
        try:
            asked = response and self._retry.get_retry_after(response)
        except InvalidHeader:
            asked = response = None
        if asked and asked > LONGEST_WAIT:
            raise self.failure(f"{problem}, and the server asks to wait for {asked:.0f} seconds")
        log.info("%s: %s. Trying again.", self._label, problem)
        self._retry.sleep(response)

    def reset(self) -> None:
        """After progress, so that a long download outlasts any number of interruptions."""
        self._retry = RETRY

    def failure(self, problem: str) -> StokerError:
        remedy = "Check the URL, your connection and your credentials."
        return StokerError(f"Cannot read {self._label} ({problem}). {remedy}")


def _described(error: Exception) -> str:
    """Never in words that the server chose, which may repeat a token."""
    if isinstance(error, TimeoutError):
        return "the server did not answer in time"
    if isinstance(error, _DROPPED):
        return "the connection was cut off"
    return getattr(error, "strerror", None) or type(error).__name__


def _follow(url: str, method: str, headers: dict[str, str]) -> HTTPResponse:
    """A password goes only to the scheme, host and port that it was given for, or from http to https on that host."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPCookieProcessor())
    passwords: dict[tuple[str, str], str] = {}
    encoding = "utf-8"
    for _ in range(_MOST_REDIRECTS):
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if parts.scheme not in ("http", "https") or not re.fullmatch(r"[^\0- ]+", host) or parts.port == 0:
            raise ValueError
        if parts.scheme == "https":
            opener.add_handler(urllib.request.HTTPSHandler(context=_tls()))
        if password := _password(parts):
            passwords[parts.scheme, host] = passwords["https", host] = password
        sent = {"User-Agent": f"stoker/{stoker.__version__}", "Accept": "*/*", **headers}
        if (parts.scheme, host) in passwords:
            sent["Authorization"] = passwords[parts.scheme, host]
        # Only what no request can hold is escaped: spaces, and characters beyond ASCII.
        target = quote(url.partition(parts.netloc)[2].partition("#")[0], string.punctuation, encoding)
        url = f"{parts.scheme}://{host if host.isascii() else host.encode('idna').decode()}{target}"
        response: HTTPResponse = opener.open(urllib.request.Request(url, None, sent, method=method), timeout=TIMEOUT)
        if response.status not in _REDIRECTS or "Location" not in response.headers:
            return response
        response.close()
        url, encoding = urljoin(url, response.headers["Location"]), "latin-1"  # as http.client decoded it
    raise ValueError


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _password(url: SplitResult) -> str:
    """The Authorization header for the user in the URL, or else for its host's entry in ~/.netrc."""
    login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
    if not login:
        with suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(url.hostname or ""):
                login = f"{entry[0]}:{entry[2]}"
    return login and f"Basic {base64.b64encode(login.encode()).decode()}"
