"""A record as a prompt, and as an example: a prompt with the reply to learn."""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import StokerError
from stoker.records import chats, choices, labels, names
from stoker.records.chats import Turn
from stoker.records.fields import BadRecord, Row, flag, ignore_flag, prose, repeats
from stoker.records.values import as_text, count_words, has_phrase, is_blank, parsed, strings
from stoker.tokenizer.messages import Message, Tool

MOST_MESSAGES = 10_000
EMPTY_REPLY, LABELLED_BAD = "empty reply", "labelled not to be learnt"

_REPLY = (*names.RESPONSE, *names.WORKING, *names.ANSWER)
# What comes after a prompt, and so must not be shown with it.
REPLY_SIDE = frozenset((*_REPLY, *names.REASONING, *names.GOLD, "rejected", *names.ALIASES))
_ROLES = ("context", "reasoning", "explanation")  # that a field with no role could have
_MEDIA_LINKS = [f"{key}url" for key in names.MEDIA]
_SPEAKS_OF_MEDIA = re.compile(
    r"<image>|\b(th(e|is)|shown) (image|picture|photo|figure|video|audio|clip)", re.IGNORECASE
)
_TRANSCRIPT_START = "\n\nHuman:"
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's preference data


@dataclass(frozen=True)
class Example:
    where: str  # "chats.jsonl, line 3"
    messages: list[Message]
    replies: list[int]  # the indices of the messages to learn
    plain: bool = False  # a prompt and its completion, which no template joins
    tools: list[Tool] = field(default_factory=list)
    reason: str = field(default="", compare=False)  # why there is no reply to learn

    def record(self) -> dict[str, Any]:
        """In a shape that reads back as this example."""
        if self.plain:
            return {"prompt": self.messages[0]["content"], "completion": self.messages[1]["content"]}
        learnt = set(self.replies)
        messages = [
            message | {"weight": 0} if message["role"] == "assistant" and index not in learnt else message
            for index, message in enumerate(self.messages)
        ]
        return {"messages": messages, "tools": self.tools} if self.tools else {"messages": messages}

    def features(self) -> Iterator[str]:
        """What a chat template needs a place for, in order to write it."""
        if not self.plain:
            yield "chats"
        if self.tools or any("tool_calls" in message or message["role"] == "tool" for message in self.messages):
            yield "tools"
        if any("reasoning_content" in self.messages[at] for at in self.replies):
            yield "reasoning"

    def texts(self) -> list[str]:
        return [text for text in (*map(as_text, self.tools), *map(text_of, self.messages)) if text]


def text_of(message: Message) -> str:
    """All that a message says, with its reasoning and its calls."""
    if "reasoning_content" not in message and "tool_calls" not in message:
        return message["content"]
    calls = [as_text(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def chat_key(row: Row) -> str | None:
    """The field that holds a whole chat, if one does."""
    for key in names.MESSAGES:
        if key in row.fields:
            value = parsed(row.fields[key])
            if value == [] or chats.is_chat(value, by_name=True):
                return key
            # Texts alone take turns, as in LIMA.
            if isinstance(value, list) and (row.is_given(key) or (len(value) > 1 and key in names.MESSAGES[:3])):
                return key
    return None


def prompt_keys(row: Row) -> list[str]:
    """The fields that make up the user's message, in the order in which they are written."""
    asked = row.present(names.QUESTION)
    speakers = [] if asked else [key for key in row.present(names.SPEAKER) if _is_prompt(row, key)]
    contexts = [key for key in row.present(names.CONTEXT) if row.is_content(key)]
    if not (asked or speakers or any(key.startswith("input") or key in ("context", "ctx") for key in contexts)):
        is_quiz = choices.has_choices(row) and choices.gold_key(row)
        return [*contexts, *row.present((*names.TEXT, "sentence"))] if is_quiz else []
    titles = [key for key in row.present(names.TITLE) if row.is_content(key)]
    return [*titles, *asked, *speakers, *contexts]


def _is_prompt(row: Row, key: str) -> bool:
    """`user` is a name beside a review, and the user's turn beside `assistant`. So it is with `source` and `target`."""
    partners = ("target", "tgt") if key in ("source", "src") else ("assistant", "bot", "gpt")
    is_alone = not row.first((*names.TEXT, *names.CONTEXT))
    return row.is_content(key) or (is_alone and key != "task" and bool(row.first(partners)))


def reply_key(row: Row) -> str | None:
    """The main field of the reply, even if it is blank in this record."""
    has_question = bool(row.first(names.QUESTION))
    keys = (*names.RESPONSE, "solution", *names.ANSWER)
    if choices.has_choices(row) and (gold := choices.gold_key(row)):
        return row.first(names.RESPONSE) or gold
    return (
        row.first(keys)
        or next((key for key in keys if key in row.fields), None)
        or (row.first(("label", *names.WORKING)) if has_question else None)
    )


def is_example(row: Row) -> bool:
    if chat_key(row):
        return True
    if key := row.first(names.RESPONSE):  # a chosen reply may come with its whole chat
        value = parsed(row.fields[key])
        if chats.is_chat(value) or (isinstance(value, str) and value.startswith(_TRANSCRIPT_START)):
            return True
    return bool(prompt_keys(row) and reply_key(row))


def preference_keys(row: Row) -> tuple[str, str] | None:
    """The fields of the chosen and the rejected reply, if the record is such a pair."""
    sides = []
    for is_side in (names.is_chosen, names.is_rejected):
        keys = (key for key, own in row.names.items() if is_side(own[0]) and not names.is_label(own[0]))
        if not (key := next((key for key in keys if _is_reply(row.fields[key])), None)):
            return None
        sides.append(key)
    return sides[0], sides[1]


def _is_reply(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and labels.yes_or_no(value) is None)


def refuse_preferences(row: Row) -> None:
    """Unless the user said which reply to learn."""
    if not (keys := preference_keys(row)):
        return
    if any(map(row.is_given, _REPLY)):
        row.superseded.update(keys)
        return
    chosen, rejected = map(row.name, keys)
    raise StokerError(
        f"{row.where.rpartition(',')[0]} holds preference pairs, in '{chosen}' and '{rejected}', and Stoker does not "
        f"train on preferences. To fine-tune on the chosen replies alone, add {flag('response', chosen)}."
    )


def take_prompt(row: Row) -> tuple[list[Turn], list[Tool]]:
    """All that comes before a record's reply; or its whole chat."""
    if key := chat_key(row):
        turns = _turns(row.take_parsed(key), row)
        asked = [turn.message for turn in turns if turn.message["role"] == "user"]
        used = "\n".join(turn.message["content"] for turn in turns if turn.message["role"] != "assistant")
        # A short title is the name under which a chat was saved.
        row.superseded.update(key for key in row.present(names.TITLE) if count_words(as_text(row.fields[key])) < 8)
        contexts = [key for key in row.present(names.CONTEXT) if row.is_content(key)]
        texts = [take_text(row, key) for key in contexts] if asked else []
        if more := [text for text in texts if text not in used]:
            asked[0]["content"] = "\n\n".join([asked[0]["content"], *more])
    else:
        turns = _asked(row)
    return take_setting(row, turns)


def take_setting(row: Row, turns: list[Turn]) -> tuple[list[Turn], list[Tool]]:
    """`turns` after the record's system message and earlier turns; and its tools."""
    turns = [*_history(row), *turns]
    if (key := row.first(names.SYSTEM)) and not any(turn.message["role"] == "system" for turn in turns):
        turns.insert(0, Turn({"role": "system", "content": take_text(row, key)}))
    return turns, _tools(row, turns)


def _turns(saved: list[Any], row: Row) -> list[Turn]:
    if len(saved) > MOST_MESSAGES:
        raise BadRecord(f"{row.where}, has {len(saved):,} messages, over the limit of {MOST_MESSAGES:,}. Split it.")
    if all(isinstance(item, str) for item in saved):
        saved = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(saved)]
    return chats.read_turns(saved, row)


def _asked(row: Row) -> list[Turn]:
    keys, turns = prompt_keys(row), list[Turn]()
    if key := next((key for key in keys if chats.is_chat(parsed(row.fields[key]), by_name=True)), None):
        turns = _turns(row.take_parsed(key), row)
        used = "\n".join(text_of(turn.message) for turn in turns)
        keys = [other for other in keys if other != key and not repeats(row.fields[other], used)]
    texts = list(take_distinct(row, keys).values())
    if (key := row.first(names.CHOICES)) and isinstance(parsed(row.fields[key]), str):  # written out already
        texts.append(take_text(row, key))
    elif choices.has_choices(row):
        offer = choices.take_offer(row)
        if not is_blank(offer.gold):
            choices.right_choice(row, offer, row.schema.gold)
        if (lines := choices.as_lines(offer, row.schema.gold)) not in "\n".join(texts):
            texts.append(lines)
    if texts and turns and turns[-1].message["role"] == "user":
        texts.insert(0, turns.pop().message["content"])
    return [*turns, Turn({"role": "user", "content": "\n\n".join(texts)})] if texts else turns


def take_text(row: Row, key: str) -> str:
    value = row.take(key)
    if isinstance(value, dict) and chats.is_parts(value.get("parts")):
        value = value["parts"]
    return chats.parts_text(value, f"{row.where}, '{row.name(key)}',") if chats.is_parts(value) else as_text(value)


def take_distinct(row: Row, keys: list[str]) -> dict[str, str]:
    """The texts of some fields, without those that another of them has in it, as a finished prompt has its question."""
    texts = {key: take_text(row, key) for key in keys}
    for key in reversed(keys):
        text = texts[key].strip()
        others = [other for name, other in texts.items() if name != key]
        if any(text == other.strip() or (text in other and count_words(text) >= 3) for other in others):
            del texts[key]
    return texts


def _history(row: Row) -> list[Turn]:
    key = row.first(names.HISTORY)
    saved = parsed(row.fields[key]) if key else None
    if not key or not isinstance(saved, list):
        return []
    row.take(key)
    pairs = [dict(zip(("user", "assistant"), item, strict=False)) if isinstance(item, list) else item for item in saved]
    return _turns(pairs, row)


def _tools(row: Row, turns: list[Turn]) -> list[Tool]:
    """Schemas that the system message spells out already are not written a second time."""
    key = row.first(names.TOOLS)
    tools = chats.read_tools(row.take_parsed(key), row) if key else []
    tools += [tool for turn in turns for tool in turn.tools if tool not in tools]
    system = "\n".join(turn.message["content"] for turn in turns if turn.message["role"] == "system")
    spelt = (text for tool in tools for text in strings([tool["function"].get(k) for k in ("name", "description")]))
    return [] if system and "parameters" in system and all(text in system for text in spelt) else tools


def take_answers(row: Row, key: str) -> list[str]:
    """A reply. `answers` may list several of which each is right, and SQuAD and TriviaQA have them inside an object."""
    value = row.take_parsed(key) if key == "answers" else row.take(key)
    if key in names.ANSWER and isinstance(value, dict) and {"value", "aliases"} <= value.keys():
        return [as_text(answer) for answer in (value["value"], *(value["aliases"] or ()))]
    if key != "answers":
        return [take_text(row, key)]
    answers = value["text"] if isinstance(value, dict) and isinstance(value.get("text"), list) else value
    if not isinstance(answers, list):
        return [as_text(value)]
    texts = [
        item["text"] if isinstance(item, dict) and [*prose(item)] == [item.get("text")] else item for item in answers
    ]
    return [as_text(value)] if any(isinstance(text, dict | list) for text in texts) else [*map(as_text, texts)] or [""]


def _take_reply(row: Row, key: str, has_tools: bool) -> list[Turn]:
    value = parsed(row.fields[key])
    with suppress(TypeError, KeyError, IndexError):
        value = value["choices"][0]["message"]  # a response of OpenAI's API, as a log has it
    saved = value if isinstance(value, list) else [value]
    if chats.is_chat(saved):
        row.take(key)
        return _turns(saved, row)
    if has_tools and saved and all(isinstance(item, dict) and {"name", "arguments"} <= item.keys() for item in saved):
        calls = chats.read_calls(row.take_parsed(key), f"{row.where},", row.schema.pads_nulls)
        return [Turn({"role": "assistant", "content": "", "tool_calls": calls})]
    if isinstance(value, str) and value.startswith(_TRANSCRIPT_START) and not prompt_keys(row):
        _, *pieces = _TRANSCRIPT_TURN.split(row.take(key))
        return _turns([{"role": r, "content": c} for r, c in zip(pieces[::2], pieces[1::2], strict=True)], row)

    # Working and a final answer are parts of one reply. Two whole replies are not, so one of those is left over.
    parts = [*names.WORKING, *names.ANSWER] if key in names.WORKING else list(names.WORKING)
    if key in names.RESPONSE:
        parts.remove("solution")
    if choices.has_choices(row) and (gold := choices.gold_key(row)):
        parts = [*names.WORKING, gold]
    if key in names.RESPONSE and row.is_given(key):  # the user has chosen among the replies
        parts = [part for part in parts if row.is_given(part)]
        row.superseded.update(other for other in _REPLY if other not in parts)
    texts = {part: take_answers(row, part)[0] for part in (key, *row.present(parts))}
    whole = max(texts.values(), key=len)
    ordered = [texts[key] for key in row.fields if key in texts]
    said = [text for text in ordered if text is whole or not has_phrase(whole, text)]
    return [Turn({"role": "assistant", "content": "\n\n".join(dict.fromkeys(said))})]


def take_exchange(row: Row) -> tuple[list[Turn], list[Tool], int]:
    """The prompt and the reply, and the first turn that may be learnt: the replies inside a prompt are not."""
    chat, key = chat_key(row), reply_key(row)
    if not (chat or key):
        raise BadRecord(
            f"{row.where}, is no chat, and no prompt with a reply. Its fields are: {row.listed}. Name them with "
            "--field prompt=NAME --field response=NAME, or train on one as text with --text-field NAME."
        )
    turns, tools = take_prompt(row)
    is_answered = bool(chat and turns) and turns[-1].message["role"] == "assistant"
    if not key or (is_answered and not row.is_given(key)):
        return turns, tools, 0
    reply = _take_reply(row, key, bool(tools))
    if any(turn.message["role"] == "user" for turn in reply):  # a chosen chat repeats its prompt
        system = [turn for turn in turns[:1] if turn.message["role"] == "system" != reply[0].message["role"]]
        return [*system, *reply], tools, len(system) + len(reply) - 1
    prompt = turns[:-1] if is_answered else turns
    return [*prompt, *reply], tools, len(prompt)


def as_example(row: Row) -> Example:
    """Raises `BadRecord` for a record to drop, and any other `StokerError` for one that the user has to settle."""
    refuse_preferences(row)
    refuse_media(row)
    turns, tools, first = take_exchange(row)
    messages = [turn.message for turn in turns]
    asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
    replies = [at for at in range(max(first, asked), len(messages)) if messages[at]["role"] == "assistant"]
    if not replies:
        raise BadRecord(f"{row.where}, has no reply to learn from: no assistant message follows a user message.")
    thought, last = row.first(names.REASONING), messages[replies[-1]]
    if (
        thought
        and row.is_content(thought)
        and "reasoning_content" not in last
        and not repeats(row.fields[thought], last["content"])
    ):
        last["reasoning_content"] = take_text(row, thought)

    wanted = sorted(set(replies).intersection(_wanted(row, turns)))
    learnt = [at for at in wanted if text_of(messages[at]).strip()]
    reason = "" if learnt else EMPTY_REPLY if wanted else LABELLED_BAD
    example = Example(row.where, messages, learnt, _is_plain(row, messages, tools), tools, reason)
    refuse_left_over(row, messages, "could belong to the prompt or to the reply", _ROLES[: 2 if chat_key(row) else 3])
    return example


def take_labels(row: Row, of_replies: bool) -> dict[str, Any]:
    """The record's labels, each under a name that `labels` knows."""
    found = {}
    for key, (name, *_) in row.names.items():
        known_as = key if row.is_given(key) else name
        label = labels.label_of(known_as)
        if not label or key in row.taken or name in row.schema.scales or (label.of_reply and not of_replies):
            continue
        value = parsed(row.fields[key])
        if row.is_given(key) or not row.is_content(key):
            found[known_as] = value
            row.taken.add(key)
    return found


def _wanted(row: Row, turns: list[Turn]) -> list[int]:
    """The turns that no label rules out. A label may be on the record, on a turn, or in a list with one for each."""
    given = take_labels(row, of_replies=True)
    replies = [at for at, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    wanted = []
    for number, at in enumerate(replies):
        own = {}
        for name, value in given.items():
            if isinstance(value, list) and len(value) in (len(turns), len(replies)):
                value = value[at if len(value) == len(turns) else number]
            own[name] = value
        if turns[at].learn and labels.says_to_learn(own):
            wanted.append(at)
    return wanted


def _is_plain(row: Row, messages: list[Message], tools: list[Tool]) -> bool:
    is_pair = len(messages) == 2 and not tools and messages[1].keys() == {"role", "content"}
    if row.reading.format == "completion" and not is_pair:
        raise BadRecord(f"{row.where}, has more than a prompt and a reply, which is all that a completion can hold.")
    if row.reading.format != "auto":
        return row.reading.format == "completion"
    if not is_pair or "completion" not in row.taken or chat_key(row):
        return False
    return not any(chats.is_chat(parsed(row.fields[key]), by_name=True) for key in (*prompt_keys(row), "completion"))


def refuse_media(row: Row) -> None:
    """A picture's URL is metadata, unless the text speaks of a picture."""
    keys = row.present(names.MEDIA)
    if (links := row.present(_MEDIA_LINKS)) and any(map(_SPEAKS_OF_MEDIA.search, prose(row.record))):
        keys += links
    shown = (
        key for key in keys if not is_blank(parsed(row.fields[key])) and labels.yes_or_no(row.fields[key]) is not False
    )
    if key := next(shown, None):
        raise media_error(f"{row.where},", row.name(key))


def media_error(where: str, name: str) -> BadRecord:
    return BadRecord(
        f"{where} has a picture or a sound in '{name}', which a language model cannot read. "
        f"If the text stands without it, add {ignore_flag(name)}.",
        chats.NOT_TEXT,
    )


def is_rendering(value: Any, messages: list[Message]) -> bool:
    """Whether a text is these messages written out in some template, as the `text` of Alpaca is."""
    last = {message["role"]: message["content"].strip() for message in messages}
    said = [last.get("user", ""), last.get("assistant", "")]
    pieces = (piece.strip() for text in said for piece in text.rpartition("</think>")[2].split("\n\n"))
    return isinstance(value, str) and any(said) and all(piece in value for piece in pieces)


def refuse_left_over(
    row: Row, messages: list[Message], could_be: str, roles: Sequence[str], but: Container[str] = names.ALIASES
) -> None:
    """`but` are the keys of content that this reading has no use for."""
    if row.left_over():
        for key in row.left_over("\n".join(map(text_of, messages))):
            if key not in but and not is_rendering(row.fields[key], messages):
                raise row.refuse(key, could_be, roles)
