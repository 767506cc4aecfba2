import io
import random
import threading
import zipfile
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stoker import StokerError
from stoker.corpus.readers import read_documents
from stoker.corpus.sources import find_files, fingerprint

TEXT = "".join(f"This is line {number} of the text.\n" for number in range(3000))


class Handler(BaseHTTPRequestHandler):
    """Each GET takes the next of the server's `plan`: a status, "hang up", the bytes to send, or a function to call."""

    def do_HEAD(self):
        self.answer(None if self.server.allows_head else 403)

    def do_GET(self):
        self.answer(self.server.plan.pop(0) if self.server.plan else None)

    def answer(self, step):
        server, body, headers, status = self.server, self.server.body, dict(self.server.headers), 200
        server.requests.append((self.command, self.path, self.headers))
        if callable(step):
            step()
            return self.answer(None)
        if step == "hang up":
            return None
        if self.path in server.redirects:
            status, body, headers = 302, b"", {"Location": server.redirects[self.path]}
        elif isinstance(step, int):
            status, body, headers = step, b"busy", {"Retry-After": server.retry_after} if step == 429 else {}
        elif server.ranges and "Range" in self.headers and self.headers["If-Range"] in (None, *headers.values()):
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[start:]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[step] if isinstance(step, slice) else body)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", slept.append)
    return slept


@pytest.fixture
def serve(monkeypatch, waits):
    def start(**options):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        usual = {"body": TEXT.encode(), "headers": {"ETag": '"1"'}, "ranges": True, "allows_head": True}
        vars(server).update(usual, plan=[], requests=[], redirects={}, retry_after="7", handle_error=lambda *_: None)
        vars(server).update(options, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        yield start


def read(source):
    return ["".join(blocks) for blocks in read_documents(find_files([source]) if isinstance(source, str) else source)]


def test_a_busy_server_is_waited_for(serve, waits):
    server = serve(plan=[503, 500, "hang up", 429, 502])
    assert read(f"{server.url}/a.txt") == [TEXT]
    assert waits == [2, 4, 7, 16]


@pytest.mark.parametrize(
    ("options", "message", "requests"),
    [
        ({"plan": [503] * 99}, "503 Service Unavailable, in 8 attempts", 8),
        ({"plan": [429], "retry_after": "86400"}, "asks to wait", 1),
        ({"plan": [403]}, "403 Forbidden", 1),
        ({"plan": [slice(9)] * 99, "ranges": False}, "connection was cut off", 8),
    ],
)
def test_giving_up(serve, options, message, requests):
    server = serve(**options)
    with pytest.raises(StokerError, match=f"Cannot read {server.url}/a.txt .*{message}") as caught:
        read(f"{server.url}/a.txt?token=secret")
    assert "secret" not in str(caught.value)
    assert sum(method == "GET" for method, _, _ in server.requests) == requests


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}])
def test_a_download_resumes_as_often_as_it_gets_further(serve, headers):
    server = serve(plan=[slice(1000)] * 20, headers=headers)
    assert read(f"{server.url}/a.txt") == [TEXT]
    asked = [(sent["Range"], sent["If-Range"]) for _, _, sent in server.requests[2:]]
    assert asked == [(f"bytes={1000 * number}-", *headers.values()) for number in range(1, 21)]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"ETag": 'W/"1"'}, {}])
@pytest.mark.parametrize("name", ["a.txt", "a.zip"])
def test_any_interruptions_give_the_same_text(serve, ranges, headers, name):
    archive, chance = io.BytesIO(), random.Random(f"{ranges}{headers}")
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("a.txt", TEXT)
    plan = [chance.choice([503, "hang up", slice(chance.randrange(len(TEXT))), None]) for _ in range(6)]
    body = archive.getvalue() if name == "a.zip" else TEXT.encode()
    server = serve(body=body, plan=[slice(5000), *plan], ranges=ranges, headers=headers)
    assert read(f"{server.url}/{name}") == [TEXT]


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("versioned", [True, False])
def test_a_file_that_changes_on_its_server(serve, when, ranges, versioned):
    server = serve(ranges=ranges, headers={"ETag": '"1"'} if versioned else {})
    files = find_files([f"{server.url}/a.txt"])

    def edit():
        server.body, server.headers = TEXT.upper().encode(), {"ETag": '"2"'} if versioned else {}

    if when == "before":
        fingerprint(files)
    server.plan = [edit] if when == "before" else [slice(1000), edit]
    with pytest.raises(StokerError, match=r"/a\.txt changed while"):
        read(files)


def test_signed_urls_and_redirects_are_sent_unchanged(serve):
    signed = "/a%2fb/./c%7E+d%3D.txt?Sig=x%2By%2f%3d~&Policy=%7Ea%20b,c*&empty=&d=[1]"
    store = serve(allows_head=False)
    front = serve(redirects={signed: "/next?a=%2f", "/next?a=%2f": store.url + signed})
    assert read(front.url.replace("://", "://me:p%40ss@") + signed) == [TEXT]
    assert {(path, sent["Authorization"]) for _, path, sent in store.requests} == {(signed, None)}
    assert {sent["Authorization"] for _, _, sent in front.requests} == {"Basic bWU6cEBzcw=="}


def test_what_a_request_cannot_hold_is_escaped(serve):
    server = serve()
    assert read(f"{server.url}/café 1.txt#part") == [TEXT]
    assert server.requests[-1][1] == "/caf%C3%A9%201.txt"


def test_a_password_from_netrc(serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve()
    read(f"{server.url}/a.txt")
    assert server.requests[-1][2]["Authorization"] == "Basic bWU6cEBzcw=="


def test_a_redirect_to_a_local_file_or_in_a_loop_is_refused(serve, tmp_path):
    (tmp_path / "a.txt").write_text("private")
    server = serve(redirects={"/a.txt": (tmp_path / "a.txt").as_uri(), "/b.txt": "/b.txt"})
    for name in ("a.txt", "b.txt"):
        with pytest.raises(StokerError, match="redirects"):
            read(f"{server.url}/{name}")
