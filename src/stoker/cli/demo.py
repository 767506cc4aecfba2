"""`stoker demo`: its text, and its run."""

import hashlib
import http.client
import os
import queue
import threading
import urllib.request
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import stoker
from stoker.messages import log

if TYPE_CHECKING:
    from stoker.training import TrainResult

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
_MOST_BYTES = 2**21
_ANSWER_SECONDS, _DOWNLOAD_SECONDS = 3.0, 60.0


def run_demo(out: str | None, time: str | None) -> "tuple[TrainResult, stoker.LanguageModel]":
    text = demo_text()  # before PyTorch loads, so that a missing network is reported at once
    names = (f"stoker-demo-{number}" if number > 1 else "stoker-demo" for number in count(1))
    folder = out or next(name for name in names if not Path(name).exists())
    # On a GPU the text runs out long before the time does. That is expected here, so train by tokens.
    from stoker.hardware import pick_device

    by_tokens = time is None and pick_device().type == "cuda"
    result = stoker.train(text, folder, tokens="8M" if by_tokens else None, time=None if by_tokens else time or "40s")
    return result, stoker.load(result)


def demo_text() -> Path:
    """Tiny Shakespeare from the cache or the network, or else the manual that ships with Python."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("STOKER_CACHE") or Path(home) / "stoker")
    path = cache / "tinyshakespeare.txt"
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
        return path
    try:
        content = _download(os.environ.get("STOKER_DEMO_URL", URL))
        log.info("Downloaded Tiny Shakespeare to %s.", path)
    except OSError as error:
        from pydoc_data.topics import topics

        log.warning("Cannot download Tiny Shakespeare (%s). Training on Python's own manual instead.", error)
        # Many topics repeat one another, and a repeat in the tail would leak into validation.
        paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
        path, content = cache / "python-manual.txt", "\n\n".join(paragraphs).encode()
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    return partial.replace(path)


def _download(url: str) -> bytes:
    """On a thread, because a name look-up with no network can hang past any socket's time-out."""
    news: queue.Queue[bytes | Exception] = queue.Queue()

    def fetch() -> None:
        try:
            with urllib.request.urlopen(url, timeout=10) as response:
                news.put(b"")  # it has answered
                news.put(response.read(_MOST_BYTES))
        except (OSError, ValueError, http.client.HTTPException) as error:
            news.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    for patience in (_ANSWER_SECONDS, _DOWNLOAD_SECONDS):
        try:
            content = news.get(timeout=patience)
        except queue.Empty:
            raise OSError("the network did not answer") from None
        if isinstance(content, Exception):
            raise OSError(str(getattr(content, "reason", content)))
    assert isinstance(content, bytes)
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise OSError("what arrived does not match its checksum")
    return content
