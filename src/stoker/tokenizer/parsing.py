"""Read a chat back from text that is already written in a tokenizer's template."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise

from stoker.errors import StokerError
from stoker.tokenizer.chat import REPLY_TAG, ChatEncoder
from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.conventions import ANSWER, QUESTION, REASONING, RESULT, SYSTEM, shared_start, turn
from stoker.tokenizer.messages import Message
from stoker.tokenizer.replies import without_end_marker

_TEXTS = {"system": SYSTEM, "user": QUESTION, "assistant": ANSWER, "tool": RESULT}
_FIELDS = {text: role for role, text in _TEXTS.items()} | {REASONING: "reasoning"}
_DATE = "739090937"
_CHATS = (
    "user",
    "system user",
    "system user assistant",
    "user assistant",
    "user assistant user assistant",
    "user user",
    "user assistant assistant user",
    "user assistant system user",
    "user assistant tool",
    "user assistant tool tool assistant",
)
_THINK_OPENING = re.compile(r"<think>\s*(?:</think>\s*)?\Z")
_QUOTING = " \t\"'`(\u2018\u201c\u00ab"  # what stands before a marker that a sentence quotes


def parse_chat(tokenizer: Tokenizer, text: str) -> tuple[list[Message], bool] | None:
    """The messages of a text that is wholly a chat in the tokenizer's template, and whether it asks for a reply.

    The text may lack the begin token, the template's default system prompt and the last end token.
    """
    grammar = _grammar(tokenizer)
    return grammar.parse(text) if grammar else None


@lru_cache(maxsize=4)
def _grammar(tokenizer: Tokenizer) -> "_Grammar | None":
    if tokenizer.chat_template is None:
        return None
    try:
        return _Grammar(tokenizer, tokenizer.chat_encoder)
    except StokerError:  # no text is written in a broken template
        return None


class _Grammar:
    """The texts that a template writes before, between and after the fields of sample chats."""

    def __init__(self, tokenizer: Tokenizer, encoder: ChatEncoder) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        self._begin = tokenizer.template_tokens.get("bos_token", "")
        # For each field, the texts that may follow it, and the field that each of those leads to.
        self._next = defaultdict[str, dict[str, str]](dict)
        self._closings, self._prompts = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        conventions = encoder.conventions
        for roles in map(str.split, _CHATS):
            if set(roles) <= set(conventions.roles):
                self._learn([turn(role, _TEXTS[role]) for role in roles])
        key = conventions.reasoning_key
        if key and not conventions.writes_think_tags:  # a think block stays in the content, as it is spelt
            self._learn([turn("user", QUESTION), turn("assistant", ANSWER, **{key: REASONING})])
        self._add_bare_openings()
        self._patterns = {field: self._any_of(list(texts)) for field, texts in self._next.items()}

    def _learn(self, chat: list[Message]) -> None:
        for reply in (False,) if chat[-1]["role"] == "assistant" else (False, True):
            text = self._encoder.conventions.sample(chat, reply, strftime_now=lambda _: _DATE)
            pieces = re.split(f"({'|'.join(_FIELDS)})", text)
            fields, between = [_FIELDS[found] for found in pieces[1::2]], pieces[::2]
            if [field for field in fields if field != "reasoning"] != [message["role"] for message in chat]:
                continue
            for (before, after), frame in zip(pairwise(["start", *fields]), between, strict=False):
                frame = _THINK_OPENING.sub("", frame)
                if before == "start" or frame.strip():
                    self._next[before].setdefault(frame, after)
                if after == "assistant" and frame.endswith("</think>"):  # only a reply without reasoning opens so
                    self._next[before].setdefault(frame.removesuffix("</think>"), after)
            if reply:
                self._prompts[fields[-1]] |= {between[-1].rstrip(), _THINK_OPENING.sub("", between[-1]).rstrip()}
            else:
                self._closings[fields[-1]].add(between[-1].rstrip())

    def _add_bare_openings(self) -> None:
        """A text may open without the begin token, and without the system turn that the template would add."""
        openings = self._next["start"]
        first = next((frame for frame, field in openings.items() if field == "user"), "")
        later = next((frame for frame, field in self._next["assistant"].items() if field == "user"), "")
        shared = shared_start(first[::-1], later[::-1])[::-1]
        for closing in self._closings["user"] | self._closings["assistant"]:
            if closing and shared.startswith(closing):
                bare = shared.removeprefix(closing).lstrip()
                openings.setdefault(bare, "user")
                if bare.replace("user", "system") in first:
                    openings.setdefault(bare.replace("user", "system"), "system")
        for frame, field in list(openings.items()):
            bare = frame.removeprefix(self._begin).lstrip()
            openings.setdefault(bare, field)
            openings.setdefault(self._begin + bare, field)
        self._next["start"] = {frame: field for frame, field in openings.items() if frame.strip()}

    def _any_of(self, frames: list[str]) -> tuple[re.Pattern[str], list[str]]:
        frames.sort(key=len, reverse=True)
        groups = (f"({self._pattern(frame).replace(_DATE, '.{1,40}?')})" for frame in frames)
        return re.compile("|".join(groups) or "(?!)"), frames

    def _pattern(self, frame: str) -> str:
        """People write the blanks around control tokens in many ways. Without such tokens, blanks are the frame."""
        core = frame.strip()
        pieces = re.split(f"({self._encoder.spelt.pattern})", core)  # the odd ones are control tokens
        if len(pieces) == 1:
            return re.escape(frame)
        before, _, after = map(re.escape, frame.partition(core))
        if before and not pieces[0]:
            before = f"(?:{before})?"
        if after and len(pieces[-1].split()) <= 1:  # its own blanks come first, so a content keeps any further ones
            after = rf"(?:{after}|\s+|\Z)" if pieces[-1] else rf"(?:{after}|\s*)"
        return before + r"\s*".join(re.escape(piece.strip()) for piece in pieces if piece.strip()) + after

    def _step(self, field: str, text: str, at: int) -> tuple[int, int, str] | None:
        """Where the frame after this field starts and ends, and the field that follows it."""
        if field not in self._patterns:
            return None
        pattern, frames = self._patterns[field]
        found = pattern.match(text, at) if field == "start" else pattern.search(text, at)
        if not (found and found.lastindex):
            return None
        return found.start(), found.end(), self._next[field][frames[found.lastindex - 1]]

    def parse(self, text: str) -> tuple[list[Message], bool] | None:
        text = text.lstrip()
        if not (step := self._step("start", text, 0)):
            return None
        _, at, field = step
        fields: list[tuple[str, str]] = []
        end = len(text.rstrip())
        while (step := self._step(field, text, at)) and not self._is_ending(field, text, step[0], end):
            fields.append((field, text[at : step[0]]))
            _, at, field = step
        if not (ending := self._ending(field, text[at:])):
            return None
        content, asks = ending
        if field == "assistant" and asks:  # the generation prompt is the opening of a reply
            if not fields:
                return None
        else:
            fields.append((field, content))
        if not all(self._is_text(field, content) for field, content in fields):
            return None
        messages = []
        for (before, reasoning), (field, content) in pairwise([("start", ""), *fields]):
            if field != "reasoning":
                messages.append(turn(field, content))
            if before == "reasoning":
                messages[-1]["reasoning_content"] = reasoning
        return (messages, asks) if any(message["role"] == "user" for message in messages) else None

    def _is_ending(self, field: str, text: str, start: int, end: int) -> bool:
        """A chat's last frame may begin as one does that leads to another field."""
        frames = self._prompts[field] | self._closings[field]
        return any(start + len(frame) == end and text.startswith(frame, start) for frame in frames)

    def _ending(self, field: str, rest: str) -> tuple[str, bool] | None:
        """The content of the last field, and whether a generation prompt ends the text."""
        if field == "assistant" and not _THINK_OPENING.sub("", rest).strip():
            return "", True
        for text in (rest.rstrip(), without_end_marker(self._tokenizer, rest).rstrip()):
            for frames, asks in ((self._prompts[field], True), (self._closings[field], False)):
                for frame in sorted(frames, key=len, reverse=True):
                    if frame and text.endswith(frame):
                        content = text.removesuffix(frame)
                        return without_end_marker(self._tokenizer, content), asks
        return (without_end_marker(self._tokenizer, rest).rstrip(), False) if field == "assistant" else None

    def _is_text(self, field: str, content: str) -> bool:
        """A control token that no sentence quotes belongs to a frame that the samples do not have."""
        return all(
            (token.start() > 0 and content[token.start() - 1] in _QUOTING)
            or (field == "assistant" and REPLY_TAG.fullmatch(token[0]))
            for token in self._encoder.spelt.finditer(content)
        )
