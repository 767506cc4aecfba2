"""Headless Chromium, driven through its DevTools pipe."""

import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session = process, b"", 0, {}
        self.complaints, self._target = [], None

    def new_tab(self):
        self._session = {}
        earlier, self._target = self._target, self.call("Target.createTarget", url="about:blank")
        if earlier:
            self.call("Target.closeTarget", **earlier)
        self._session = self.call("Target.attachToTarget", flatten=True, **self._target)
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.call("Page.enable")

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        return self._hear(lambda heard: heard.get("id") == self._calls)["result"]

    def _hear(self, wanted):
        while True:
            while b"\0" not in self._unread:
                data = self._process.stdout.read(2**16)
                assert data, "the browser ended, or was ended for hanging"
                self._unread += data
            message, _, self._unread = self._unread.partition(b"\0")
            heard = json.loads(message)
            if heard.get("method") == "Runtime.exceptionThrown" or b'"source":"security"' in message:
                self.complaints.append(heard)
            if wanted(heard):
                return heard

    def open(self, url):
        self.call("Page.navigate", url=url)
        self._hear(lambda heard: heard.get("method") == "Page.loadEventFired")

    def run(self, code):
        result = self.call("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")


@contextmanager
def started(profile, kind=Browser):
    """`profile` is an empty folder. The browser can reach no host but this one."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs Chromium or Chrome on the PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --no-proxy-server --remote-debugging-pipe"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    # The browser reads descriptor 3 and writes to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:

        def end():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog = threading.Timer(600, end)
        watchdog.start()
        try:
            yield kind(process)
        finally:
            watchdog.cancel()
            end()
