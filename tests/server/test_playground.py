"""The playground in headless Chromium, driven through its DevTools pipe."""

import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

MARKUP = "<img src=x onerror=document.title=1><b>&amp;"


class Page:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session = process, b"", 0, {}
        self.complaints = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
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

    def until(self, condition):
        self.run(f"new Promise(done => (function poll() {{ ({condition}) ? done() : setTimeout(poll, 10) }})())")

    def type(self, field, text):
        self.run(f"$('{field}').focus(); $('{field}').select()")
        self.call("Input.insertText", text=text)
        self.run(f"$('{field}').blur()")

    def click(self, button):
        self.run(f"$('{button}').click()")

    def send(self, text):
        self.type("prompt", text)
        self.click("send")
        self.until("!$('send').disabled")
        return self.run("[...$('output').children].map(part => part.textContent)")


@pytest.fixture
def page(tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs Chromium or Chrome on the PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --no-proxy-server --remote-debugging-pipe"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    # The browser reads descriptor 3 and writes to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command, f"--user-data-dir={tmp_path}"]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:

        def end():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        watchdog = threading.Timer(180, end)
        watchdog.start()
        try:
            yield Page(process)
        finally:
            watchdog.cancel()
            end()


def test_the_playground(start, page):
    served = start(key="sesame")
    page.open(served.url)
    page.until("$('error').textContent.includes('needs its API key')")
    page.type("key", "sesame")
    page.until("$('model').textContent.includes('owner/tiny') && $('error').hidden")
    settings = {"temperature": 0.9, "seed": 3, "max_tokens": 12}
    for field, value in settings.items():
        page.type(field, str(value))

    page.type("system", "Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for text in ("Hello, Zoë", MARKUP):
        messages.append({"role": "user", "content": text})
        reply = served.client.chat.completions.create(model="any", messages=messages, **settings)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        assert page.send(text) == [message["content"] for message in messages[1:]]

    page.click("completion")
    reply = served.client.completions.create(model="any", prompt="The stoker", **settings)
    assert page.send("The stoker") == ["The stoker", reply.choices[0].text]
    assert page.run("$('status').textContent").startswith(f"{reply.usage.completion_tokens} token")
    page.send("#" * 600)
    assert "512" in page.run("$('error').textContent")

    # Markup from the model, shown while its request still runs, which Stop then ends.
    step = served.step
    served.step = lambda: [replace(delta, text=MARKUP + "w" * 300) for delta in step()]
    served.allow(0)
    page.type("prompt", "The stoker")
    page.click("send")
    served.wait_for_sequences(1)
    served.allow(1)
    page.until(f"$('output').textContent.includes({json.dumps(MARKUP)})")
    page.click("stop")
    page.until("$('status').textContent === 'Stopped' && !$('send').disabled")
    assert served.wait_for_sequences(0)["cache_blocks_used"] == 0

    for width in (320, 1400):
        page.call("Emulation.setDeviceMetricsOverride", width=width, height=700, deviceScaleFactor=1, mobile=False)
        for mode in ("completion", "chat"):
            page.click(mode)
            assert page.run("[document.documentElement, $('output')].every(box => box.scrollWidth <= box.clientWidth)")
            assert page.run("document.querySelector('img, b')") is None
    page.click("clear")
    assert page.run("$('output').textContent") == ""
    assert page.complaints == []
