"""Examples to fine-tune on, as ids. A reply follows the very ids that generation would give the model."""

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from stoker.errors import StokerError
from stoker.tokenizer.chat import CLOSE, MARKED, OPEN, REPLY_TAG, ChatEncoder
from stoker.tokenizer.codec import Tokenizer, continuation_ids
from stoker.tokenizer.conventions import (
    ANSWER,
    ARGUMENT,
    QUESTION,
    REASONING,
    sample_call,
    sample_tool,
    think_block,
    turn,
)
from stoker.tokenizer.extend_template import extended
from stoker.tokenizer.extend_vocab import with_characters, with_end_token
from stoker.tokenizer.messages import Message, Tool
from stoker.tokenizer.turns import OPENS_BLOCK, Turn, TurnWriter

# It has no token of its own, so it needs no new embedding, and an adapter can learn it.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
PLAIN_WORDS = "System:User:Assistant:\n"  # what it writes

_ENDING_NAME = re.compile(r"end.?of.?(?:text|turn|sentence)|im_end|\|end\||eo[st]|</s>", re.IGNORECASE)
_SHORT = 256  # characters: enough for the openings of turns and default system prompts, which come again and again


class Labelled(NamedTuple):
    ids: list[int]
    replies: list[tuple[int, int]]  # the ranges of `ids` to learn, each with its stop token


def for_chats(
    tokenizer: Tokenizer, template: str | None = None, *, tools: bool = False, reasoning: bool = False
) -> Tokenizer:
    """With `template`, or else its own, or else the plain one; and with the tokens that end a reply as stops.

    `tools` and `reasoning` say what the data has. A template with no place for them is extended.
    """
    tokenizer = with_end_token(tokenizer)
    if tokenizer.named_tokens and "eos_token" not in tokenizer.named_tokens and tokenizer.end_id is not None:
        named = tokenizer.named_tokens | {"eos_token": tokenizer.spelling(tokenizer.end_id)}
        tokenizer = tokenizer.changed(named_tokens=named)
    source = (template or tokenizer.chat_template or PLAIN_TEMPLATE).removeprefix("\ufeff")
    tokenizer = tokenizer.with_chat_template(source)
    endings, named = reply_endings(tokenizer), tokenizer.named_tokens
    if endings[0] not in tokenizer.stop_ids and "eos_token" not in source:
        # Other programs stop at the tokenizer's eos_token, and peft reads no other stop from an adapter's folder.
        ends = {"pad_token": tokenizer.spelling(tokenizer.end_id or 0), "eos_token": tokenizer.spelling(endings[0])}
        named = ends | tokenizer.template_tokens | {"eos_token": ends["eos_token"]}
    source = extended(source, tokenizer.chat_encoder.conventions, tools, reasoning)
    if tokenizer.kind == "char":
        texts = (
            [tokenizer.chat_encoder.spelt.sub("", tokenizer.chat_encoder.conventions.own_text())] if template else []
        )
        if tools:
            texts += [string.ascii_letters, string.digits, string.punctuation, " \n"]
        if reasoning:
            texts.append(think_block(""))
        tokenizer = with_characters(tokenizer, texts)
    return tokenizer.changed(chat_template=source, stop_ids=[*tokenizer.stop_ids, *endings], named_tokens=named)


def reply_endings(tokenizer: Tokenizer) -> list[int]:
    """The token that ends an ordinary reply in its template, or else its end token; then others that end calls.

    A base model may have the template of its chat model, and not that one's stop tokens.
    """
    encoder = tokenizer.chat_encoder
    assert tokenizer.end_id is not None

    def special_after(mark: str, text: str) -> list[int]:
        spellings = MARKED.findall(text.partition(mark)[2])
        ids = [encoder.control_ids.get(spelling) for spelling in spellings if not REPLY_TAG.fullmatch(spelling)]
        return [token for token in ids if token is not None and token in tokenizer.special_ids]

    asks = turn("user", QUESTION)
    closing = special_after(ANSWER, encoder.render([asks, turn("assistant", ANSWER)], False))
    inner: list[int] = []  # a token that also ends the reasoning does not end the reply
    if key := encoder.conventions.reasoning_key:
        reasoned = encoder.render([asks, turn("assistant", ANSWER, **{key: REASONING})], False)
        inner = special_after(REASONING, reasoned.partition(ANSWER)[0])
    stops = [token for token in closing if token not in inner][:1] or [tokenizer.end_id]
    if not encoder.conventions.writes_calls:
        return stops
    # Llama ends a call with another token once it is told of built-in tools.
    for variables in ({}, {"builtin_tools": ["code_interpreter"]}):
        for count in (2, 1):  # with two calls, the end of a call is not taken for the end of the reply
            try:
                messages, _ = encoder.adapt([asks, turn("assistant", "", tool_calls=[sample_call()] * count)])
                closing = special_after(ARGUMENT, encoder.render(messages, False, [sample_tool()], **variables))
            except StokerError:
                continue
            if closing and {*stops, *tokenizer.stop_ids}.isdisjoint(closing) and closing.count(closing[-1]) == 1:
                stops.append(closing[-1])
            break
    return stops


def without_end_marker(tokenizer: Tokenizer, text: str) -> str:
    """A completion without the end tokens that it spells at its end."""
    markers = _end_markers(tokenizer)
    while marker := next((marker for marker in markers if text.rstrip().endswith(marker)), None):
        text = text.rstrip().removesuffix(marker)
    return text


@lru_cache(maxsize=4)
def _end_markers(tokenizer: Tokenizer) -> list[str]:
    spellings = {token: tokenizer.spelling(token) for token in tokenizer.special_ids}
    return [text for token, text in spellings.items() if token in tokenizer.stop_ids or _ENDING_NAME.search(text)]


def labelled_pair(tokenizer: Tokenizer, prompt: str, completion: str) -> Labelled:
    """With no template: the model learns to continue the prompt, and then to stop."""
    assert tokenizer.end_id is not None
    start, text = tokenizer.encode_prompt(prompt), without_end_marker(tokenizer, completion)
    ids = [*start, *tokenizer.encode_array(text, continues=bool(prompt)).tolist(), tokenizer.end_id]
    return Labelled(ids, [(len(start), len(ids))])


def labelled_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], replies: Iterable[int], tools: Sequence[Tool] | None = None
) -> list[Labelled]:
    """`replies` are the indices of the messages to learn, and `tokenizer` is from `for_chats`.

    A chat is one sequence, unless its template rewrites the earlier turns, as those do that drop old reasoning.
    A reply then starts a sequence of its own. A chat that the template refuses, or writes only in part, is an error.
    """
    assert tokenizer.end_id is not None
    encoder, indices = tokenizer.chat_encoder, tuple(sorted(replies))
    end = OPEN + tokenizer.spelling(tokenizer.end_id) + CLOSE
    adapted, schemas = encoder.adapt(messages, tools)
    sequences = TurnWriter(encoder, adapted, schemas, end).sequences(indices)
    if indices:
        shapes = tuple(_Shape.of(message) for message in adapted[: indices[-1] + 1])
        if lost := _lost_part(encoder, shapes, indices, len(tools or ()), end):
            raise StokerError(f"The chat template leaves out {lost}.")
    return [labelled for turns in sequences for labelled in _encoded(tokenizer, turns)]


def _encoded(tokenizer: Tokenizer, turns: Sequence[Turn]) -> Iterator[Labelled]:
    """Tokens never reach across a control token, so each stretch is encoded once, after the one that precedes it."""
    ids: list[int] = []
    ranges: list[tuple[int, int]] = []
    anchor = ""  # the last control token of `ids`

    def after(anchor: str, text: str) -> list[int]:
        found = _ids(tokenizer, anchor + text)
        return found[1:] if anchor else found

    for _, context, reply in turns:
        settled = context.rfind(CLOSE) + 1
        if settled:
            ids += after(anchor, context[:settled])
            anchor = context[context.rfind(OPEN, 0, settled) : settled]
        header = context[settled:]
        opening, whole = after(anchor, header), after(anchor, header + reply)
        if whole[: len(opening)] == opening:
            ranges.append((len(ids) + len(opening), len(ids) + len(whole)))
        elif _switches_thinking_off(tokenizer.chat_encoder, context, reply):
            shared = next(at for at, (one, other) in enumerate(zip(opening, whole, strict=False)) if one != other)
            ranges.append((len(ids) + shared, len(ids) + len(whole)))
        else:
            # A token joins the prompt's end to the reply's start, which generation cannot do. Later prompts have it.
            own = ids + opening + continuation_ids(tokenizer.chat_encoder.ids, reply)
            yield Labelled(own, [*ranges, (len(ids) + len(opening), len(own))])
            ranges = []
        ids += whole
        anchor = reply[reply.rfind(OPEN) :]
    if ranges:
        yield Labelled(ids, ranges)


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Of marked text, by the compiled encoder where there is one."""
    encoder, stretches = tokenizer.chat_encoder, MARKED.split(text)
    if not tokenizer.has_compiled_encoder or encoder.strips_blanks or tokenizer.kind == "unigram":
        return encoder.ids(text)
    ids: list[int] = []
    for at, stretch in enumerate(stretches):
        if at % 2 and stretch in encoder.control_ids:
            ids.append(encoder.control_ids[stretch])
        elif at % 2 or OPEN in stretch or CLOSE in stretch:  # the template has cut a token up
            return encoder.ids(text)
        elif len(stretch) < _SHORT:
            ids += _remembered_stretch(tokenizer, stretch)
        else:
            ids += tokenizer.encode_array(stretch).tolist()
    return ids


@lru_cache(maxsize=256)
def _remembered_stretch(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_array(text).tolist()


def _switches_thinking_off(encoder: ChatEncoder, context: str, reply: str) -> bool:
    """Whether the reply closes an empty block of the model's own tokens, as its prompt does with thinking off.

    Generation does give the model such ids, and teaching them leaves it able to think when the prompt asks it to.
    """
    opened, closing = OPENS_BLOCK.search(context), re.match(rf"\s*{OPEN}?</think>", reply)
    if not (opened and closing) or len(encoder.ids(opened[0].rstrip())) > 1:
        return False
    return opened[0] + closing[0] in encoder.render([turn("user", QUESTION)], True, enable_thinking=False)


class _Shape(NamedTuple):
    """All that decides whether a template writes the parts of a message."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int

    @staticmethod
    def of(message: Message) -> "_Shape":
        content, reasoning = (bool((message.get(key) or "").strip()) for key in ("content", "reasoning_content"))
        return _Shape(message["role"], content, reasoning, len(message.get("tool_calls") or ()))


@lru_cache(maxsize=256)
def _lost_part(
    encoder: ChatEncoder, shapes: tuple[_Shape, ...], replies: tuple[int, ...], schemas: int, end: str
) -> str | None:
    """Writes a chat of the same shape with a number for each part, and names the first whose number is missing."""
    parts: dict[str, tuple[str, int | None]] = {}  # for each number, what it stands for and the reply that must have it

    def number(name: str, reply: int | None = None) -> str:
        text = f"8461{len(parts):07}1648"
        parts[text] = name, reply
        return text

    tools = [sample_tool(number(f"the schema of tool {at + 1}")) for at in range(schemas)]
    messages = []
    for index, shape in enumerate(shapes):
        where, reply = f"message {index + 1} ({shape.role})", index if index in replies else None
        message = turn(shape.role, "")
        if shape.has_content:
            is_history = shape.role == "assistant" and reply is None  # which templates are free to shorten
            name = f"the text beside the calls of {where}" if shape.calls else f"the text of {where}"
            message["content"] = ANSWER if is_history else number(name, reply)
        if shape.has_reasoning:
            message["reasoning_content"] = ANSWER if reply is None else number(f"the reasoning of {where}", reply)
        message["tool_calls"] = [
            sample_call(argument=number(f"tool call {at + 1} of {where}", reply)) for at in range(shape.calls)
        ]
        messages.append(message)

    anywhere, learnt = set[str](), set[tuple[str, int]]()
    for turns in TurnWriter(encoder, *encoder.adapt(messages, tools), end).sequences(replies):
        for index, context, reply_text in turns:
            anywhere.update(re.findall(r"8461\d{7}1648", context + reply_text))
            learnt.update((found, index) for found in re.findall(r"8461\d{7}1648", reply_text))
    for text, (name, reply) in parts.items():
        if text not in anywhere or (reply is not None and (text, reply) not in learnt):
            return name
    return None
