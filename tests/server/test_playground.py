"""The playground in headless Chromium."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

import chromium
from stoker import LanguageModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

MARKUP = "<img src=x onerror=document.title=1><b>&amp;"


class Page(chromium.Browser):
    def until(self, condition):
        self.run(f"new Promise(done => (function poll() {{ ({condition}) ? done() : setTimeout(poll, 10) }})())")

    def type(self, field, text):
        self.run(f"$('{field}').focus(); $('{field}').select()")
        self.call("Input.insertText", text=text)
        self.run(f"$('{field}').blur()")

    def click(self, button):
        """With the mouse, which moves the focus."""
        box = self.run(f"$('{button}').scrollIntoView(); $('{button}').getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            self.call(
                "Input.dispatchMouseEvent", type=kind, x=box["x"] + 9, y=box["y"] + 9, button="left", clickCount=1
            )

    def write(self, text):
        """Wherever the focus is."""
        self.call("Input.insertText", text=text)

    def press_enter(self):
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def value(self, field):
        return self.run(f"$('{field}').value")

    @property
    def focus(self):
        return self.run("document.activeElement.id")

    @property
    def error(self):
        return self.run("$('error').textContent")

    def settled(self):
        """The output's parts, once no request is running."""
        self.until("!$('send').disabled")
        return self.run("[...$('output').children].map(part => part.textContent)")

    def connect(self, served):
        self.open(served.url)
        self.until("$('model').textContent")

    def send(self, text):
        self.type("prompt", text)
        self.click("send")
        return self.settled()


@pytest.fixture(scope="module")
def _browser(tmp_path_factory):
    with chromium.started(tmp_path_factory.mktemp("browser"), Page) as browser:
        yield browser


@pytest.fixture
def page(_browser):
    _browser.new_tab()
    yield _browser
    complaints, _browser.complaints = _browser.complaints, []
    assert complaints == []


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


def chats_to(served, monkeypatch):
    """A list that gets the contents of each chat that the server reads."""
    chats, tokenizer = [], type(served.engine.tokenizer)
    encode_chat = tokenizer.encode_chat

    def noting(self, messages, *arguments, **options):
        chats.append([message["content"] for message in messages])
        return encode_chat(self, messages, *arguments, **options)

    monkeypatch.setattr(tokenizer, "encode_chat", noting)
    return chats


def replying(served, text):
    """Every token reads as this text."""
    step = type(served.engine).step
    served.step = lambda: [replace(delta, text=text) for delta in step(served.engine)]


@contextmanager
def slow(served):
    """Requests get no answer, not even its headers, until the block ends."""
    released, check = threading.Event(), served.engine.check
    served.engine.check = lambda *arguments: released.wait(60) and check(*arguments)
    try:
        yield
    finally:
        released.set()


@pytest.fixture
def chatting(start, page):
    """A server whose replies are "ok", with the page open on it."""
    served = start()
    replying(served, "ok")
    page.connect(served)
    page.type("max_tokens", "1")
    return served


@pytest.mark.parametrize("wait", [True, False], ids=["and then sending", "while sending"])
def test_a_chat_model_is_chatted_with_after_a_refused_key(start, page, wait):
    served = start(key="sesame")
    replying(served, "ok")
    page.open(served.url)
    page.until("document.activeElement === $('key')")
    page.type("max_tokens", "1")
    page.type("key", "wrong")
    assert page.send("Hello") == []
    assert (page.error, page.focus, page.value("prompt")) == ("That API key is wrong.", "key", "Hello")
    page.run("$('key').select()")
    page.write("sesame")
    if wait:
        page.press_enter()
        page.until("$('send').textContent === 'Send' && $('error').hidden && document.activeElement === $('prompt')")
    page.click("send")
    assert page.settled() == ["Hello", "ok"]
    assert (page.run("$('chat').ariaPressed"), page.error) == ("true", "")


def test_the_models_defaults_fill_only_what_the_user_has_not_set(start, page, tiny_model):
    defaults = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    served = start(LanguageModel(tiny_model.transformer, tiny_model.tokenizer, "auto", defaults), key="sesame")
    page.open(served.url)
    page.until("!$('error').hidden")
    page.click("completion")
    page.type("top_p", "0.5")
    page.type("key", "sesame")
    page.until("$('model').textContent")
    fields = ["temperature", "top_p", "top_k", "repetition_penalty"]
    assert [page.value(field) for field in fields] == ["0.6", "0.5", "20", "1"]
    assert page.run("$('completion').ariaPressed") == "true"


def test_text_typed_while_the_server_is_slow_is_kept(chatting, page):
    page.type("prompt", "First")
    with slow(chatting):
        page.click("send")
        page.write("Second")
        page.press_enter()  # too early
    assert page.settled() == ["First", "ok"]
    assert page.value("prompt") == "Second"


def test_a_refused_message_comes_back_beside_what_was_typed_since(chatting, page):
    page.type("prompt", "#" * 600)
    with slow(chatting):
        page.click("send")
        page.write("Sec")
    assert page.settled() == []
    page.write("ond")
    assert page.value("prompt") == "#" * 600 + "\nSecond"
    assert "512" in page.error


@pytest.mark.parametrize("ending", ["stop before the headers", "stop before the first token", "failure", "blank"])
def test_a_message_that_gets_no_reply_leaves_no_empty_turn(chatting, page, monkeypatch, ending):
    page.send("One")
    page.type("prompt", "Two")
    if ending == "stop before the headers":
        with slow(chatting):
            page.click("send")
            page.click("stop")
    elif ending == "stop before the first token":
        chatting.allow(0)
        page.click("send")
        chatting.wait_for_sequences(1)
        page.click("stop")
    else:
        replying(chatting, " ")
        if ending == "failure":
            chatting.step = lambda: 1 / 0
        page.click("send")
    assert page.settled() == ["One", "ok"]
    assert (page.value("prompt"), page.focus) == ("Two", "prompt")
    assert bool(page.error) != ending.startswith("stop")
    replying(chatting, "ok")
    chatting.allow(None)
    chats = chats_to(chatting, monkeypatch)
    page.press_enter()
    assert page.settled() == ["One", "ok", "Two", "ok"]
    assert chats[-1] == ["One", "ok", "Two"]


@pytest.mark.parametrize("mode", ["completion", "chat"])
def test_any_prompt_that_fits_the_context_is_answered_by_default(served, page, mode):
    page.connect(served)
    page.click(mode)
    page.type("seed", "1")
    assert page.send("#" * 480)[0] == "#" * 480
    assert page.error == ""


def test_a_chat_that_outgrows_the_context_forgets_its_oldest_turns(chatting, page, monkeypatch):
    chats = chats_to(chatting, monkeypatch)
    for mark in "#$%":
        shown = page.send(mark * 200)
    assert (len(shown), page.error) == (6, "")
    assert page.run("document.querySelectorAll('[data-forgotten]').length") == 2
    page.send("And?")
    assert chats[-1] == ["$" * 200, "ok", "%" * 200, "ok", "And?"]


def test_the_focus_stays_where_the_user_types(chatting, page):
    page.send("One")
    page.write("Two")
    page.press_enter()
    assert page.settled() == ["One", "ok", "Two", "ok"]
    for button in ("clear", "completion", "chat"):
        page.click(button)
        assert page.focus == "prompt"
    page.write("Three")
    with slow(chatting):
        page.click("send")
        page.click("seed")
    assert (page.settled(), page.focus) == (["Three", "ok"], "seed")
