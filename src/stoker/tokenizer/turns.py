"""A chat as the marked texts to learn from: what generation would give the model, and then what it should write."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.tokenizer.chat import CLOSE, MARKED, OPEN, ChatEncoder
from stoker.tokenizer.conventions import ANSWER, QUESTION, REASONING, shared_start, think_block, turn
from stoker.tokenizer.messages import Message, Tool

_EXACT_MESSAGES = 12  # up to here, rendering the whole history costs no more than rendering a window twice
_THINK, _END_THINK = f"{OPEN}?<think>{CLOSE}?", f"{OPEN}?</think>{CLOSE}?"
OPENS_BLOCK = re.compile(rf"{_THINK}(\s*)\Z")
_CLOSES_BLOCK = re.compile(rf"(?:{_THINK}\s*)?{_END_THINK}\s*\Z")
_LEADING_EMPTY_BLOCK = re.compile(rf"\A\s*(?:{_THINK}\s*)?{_END_THINK}\s*")
_OWN_BLOCK = re.compile(rf"\A.*{_END_THINK}", re.DOTALL)
_TAIL = 64  # characters at the end of a prompt that may belong to a think block


class Turn(NamedTuple):
    """`context` follows the reply before it in the same sequence. `reply` ends with a stop token."""

    message: int  # the index of the reply
    context: str
    reply: str


class TurnWriter:
    """Writes one chat, whose messages and tools are as `encoder.adapt` gave them. `end` is a marked stop token."""

    def __init__(self, encoder: ChatEncoder, messages: list[Message], tools: list[Tool] | None, end: str) -> None:
        self._encoder, self._messages, self._tools, self._end = encoder, messages, tools, end

    def sequences(self, replies: Sequence[int]) -> list[list[Turn]]:
        """A reply joins the sequence of the one before it if its prompt begins with that sequence.

        Rendering the whole history for each reply would take quadratic time. So in a long chat each turn is rendered
        in a window of a few messages, and one whole rendering confirms that the turns add up to the last prompt.
        """
        sequences: list[list[Turn]] = []
        text, at, confirmed_from = "", 0, 0  # `text` is the last sequence
        while at < len(replies):
            prompt, reply = self._prompt_and_reply(self._messages[: replies[at] + 1])
            if sequences and prompt.startswith(text):
                sequences[-1].append(Turn(replies[at], prompt[len(text) :], reply))
            else:
                sequences.append([Turn(replies[at], prompt, reply)])
            text, at = prompt + reply, at + 1
            if at < confirmed_from or at == len(replies) or replies[at] < _EXACT_MESSAGES:
                continue
            guessed = self._following_turns(replies[at - 1 :])
            # A window cannot see that a turn rewrites older ones. If one does, it is usually the last.
            for count in (len(guessed), len(guessed) - 1):
                if count > 0 and (whole := self._confirmed(text, guessed[:count])):
                    sequences[-1] += guessed[:count]
                    text, at = whole, at + count
                    break
            else:
                confirmed_from = at + len(guessed)
        return sequences

    def _following_turns(self, replies: Sequence[int]) -> list[Turn]:
        """The turns after the first of `replies`, for as long as each goes on from the one before in its window."""
        messages, turns = self._messages, []
        system = messages[:1] if messages[0]["role"] == "system" else []
        question: list[Message] = []
        searched = 0
        for at in range(1, len(replies)):
            previous, index = replies[at - 1], replies[at]
            question = [message for message in messages[searched:previous] if message["role"] == "user"][
                -1:
            ] or question
            searched = previous
            try:
                before = "".join(self._prompt_and_reply([*system, *question, messages[previous]]))
                prompt, reply = self._prompt_and_reply([*system, *question, *messages[previous : index + 1]])
            except StokerError:  # the whole chat may suit the template where a window does not
                break
            if not prompt.startswith(before):
                break
            turns.append(Turn(index, prompt[len(before) :], reply))
        return turns

    def _confirmed(self, text: str, turns: Sequence[Turn]) -> str | None:
        whole = "".join(self._prompt_and_reply(self._messages[: turns[-1].message + 1]))
        return whole if whole == text + "".join(each.context + each.reply for each in turns) else None

    def _render(self, messages: list[Message], reply: bool) -> str:
        return self._encoder.render(messages, reply, self._tools)

    def _prompt_and_reply(self, messages: list[Message]) -> tuple[str, str]:
        """For the last of `messages`."""
        message = messages[-1]
        if len(messages) == 1:
            raise StokerError("The chat begins with a reply to learn, so nothing prompts it.")
        prompt, whole = self._render(messages[:-1], True), self._render(messages, False)
        if not prompt:
            raise StokerError("The chat template wrote nothing for these messages.")
        if whole.startswith(prompt):
            written = whole[len(prompt) :]
        else:
            prompt, written = self._written_alone(prompt, message)
        return self._with_reasoning(prompt, self._up_to_stop(written), message)

    def _written_alone(self, prompt: str, message: Message) -> tuple[str, str]:
        """A reply that changes what stands before it is taken from a chat of one question, without its header."""
        asks = turn("user", QUESTION)
        key, content = self._encoder.conventions.reasoning_key, message["content"]
        has_block = "</think>" in (content or "")
        blank = message | {"content": content and ANSWER}
        if has_block:
            blank["content"] = self._encoder.mark_tags(think_block(REASONING)) + ANSWER
        if key and key in message:
            blank[key] = REASONING
        short_prompt, whole = self._render([asks], True), self._render([asks, message], False)
        before, _, header = short_prompt.rpartition(QUESTION)
        framing = shared_start(whole, self._render([asks, blank], False))
        after = len(shared_start(before, framing))
        size = next(size for size in range(len(header), -1, -1) if header[:size] in framing[after:])
        if size < len(header):
            size = len(re.sub(rf"(?:{OPEN}[^{CLOSE}]*|</?\w*)\Z", "", header[:size]))  # no part of a token or tag
        # The prompt may end by switching reasoning off, which a reply with reasoning cannot follow.
        if (has_block or key in message) and not OPENS_BLOCK.search(header):
            prompt = prompt.removesuffix(header[size:])
        start = framing.index(header[:size], after) + size if size else len(shared_start(short_prompt, whole))
        return prompt, whole[start:]

    def _up_to_stop(self, written: str) -> str:
        for token in MARKED.finditer(written):
            if token[1] in self._encoder.stops:
                return written[: token.end()]
        sample = self._encoder.render([turn("user", QUESTION), turn("assistant", ANSWER)], False)
        return written.removesuffix(sample.partition(ANSWER)[2]) + self._end

    def _with_reasoning(self, prompt: str, reply: str, message: Message) -> tuple[str, str]:
        """Puts back reasoning that the template drops, and makes the reply agree with a block that the prompt opens."""
        if block := self._dropped_block(reply, message):
            if closed := _CLOSES_BLOCK.search(prompt[-_TAIL:]):
                prompt = prompt.removesuffix(closed[0])
            reply = block + _LEADING_EMPTY_BLOCK.sub("", reply)
        if opened := OPENS_BLOCK.search(prompt[-_TAIL:]):
            if "</think>" not in reply:
                reply = self._encoder.mark_tags("\n</think>\n\n") + reply
            reply = re.sub(rf"\A\s*{_THINK}(?:{opened[1]})?", "", reply)
        return prompt, reply

    def _dropped_block(self, reply: str, message: Message) -> str:
        content, conventions = message["content"] or "", self._encoder.conventions
        if "</think>" in content:
            if "</think>" in _LEADING_EMPTY_BLOCK.sub("", reply) or _LEADING_EMPTY_BLOCK.match(content):
                return ""
            block = _OWN_BLOCK.match(content)
            assert block
            if conventions.reasoning_key and "</think>" not in reply and self._is_in(reply, block[0]):
                return ""  # the template has moved it between markers of its own
            rest = content[block.end() :]
            gap = rest[: len(rest) - len(rest.lstrip())]
            return block[0] if reply.startswith(gap) else block[0] + gap
        reasoning: str = message.get("reasoning_content", "").strip()
        if not reasoning:
            return ""
        if conventions.reasoning_key and not (conventions.writes_think_tags and "</think>" not in reply):
            return ""
        opening, _, closing = self._encoder.mark_tags(think_block(REASONING)).partition(REASONING)
        return opening + reasoning + closing

    @staticmethod
    def _is_in(reply: str, block: str) -> bool:
        return re.sub(f"{_THINK}|{_END_THINK}", "", block).strip() in reply
