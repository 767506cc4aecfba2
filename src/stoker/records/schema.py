"""What the first records of a file show: which fields hold content, and the roles that their names do not give."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from stoker.errors import StokerError
from stoker.records import chats, choices, documents, examples, labels, names
from stoker.records.fields import (
    BadRecord,
    Reading,
    Row,
    Schema,
    flag,
    holds_content,
    ignore_flag,
    is_varied,
    prose,
    two_ways,
)
from stoker.records.names import key_of
from stoker.records.usage import listed
from stoker.records.values import as_text, count_words, is_blank, is_reference, parsed

Sample = Sequence[tuple[str, dict[str, Any]]]  # records, each after the place where it stands

_JUDGED = 100  # values of a field that decide whether it holds content
_REPLIES = (*names.RESPONSE, "solution", *names.ANSWER)
_LETTERS = re.compile(r"\w+")


def as_fields(value: Any) -> dict[str, Any] | None:
    """A JSON value as a record. An example inside one of its fields, as in a logged request, comes to the top."""
    if isinstance(value, list) and chats.is_chat(value, by_name=True):
        return {"messages": value}
    if not isinstance(value, dict):
        return None
    for name, inner in value.items():
        if isinstance(inner, dict) and not names.is_metadata(name):
            if "stem" in inner and key_of(name) == "question":  # as AI2 publishes them
                inner = {name if key == "stem" else key: item for key, item in inner.items()}
            elif key_of(name) != "chattemplatekwargs" and (not _holds_example(inner) or _holds_example(value)):
                continue
            others = {key: item for key, item in value.items() if key != name}
            return others | {f"{name}.{key}" if key in others else key: item for key, item in inner.items()}
    return value


def _holds_example(record: dict[str, Any]) -> bool:
    keys = {key_of(name): value for name, value in record.items() if not isinstance(value, dict | None)}
    has_pair = not keys.keys().isdisjoint((*names.QUESTION, "input")) and not keys.keys().isdisjoint(_REPLIES)
    return has_pair or any(chats.is_chat(keys.get(key), by_name=True) for key in names.MESSAGES)


def infer(sample: Sample, reading: Reading, all_strings: bool = False, columnar: bool = False) -> Schema:
    """With `all_strings`, the format has no types, so a number or a list is written as text."""
    columns: dict[str, list[Any]] = {}
    for _, record in sample:
        for name, value in record.items():
            values = columns.setdefault(name, [])
            if not is_blank(value):
                values.append(value)
    columns = {name: values for name, values in columns.items() if key_of(name) not in reading.ignored_keys}
    judged = {name: [parsed(value) for value in values[:_JUDGED]] for name, values in columns.items()}
    content = {name: holds_content(name, values) for name, values in judged.items() if values or reading.knows(name)}
    if not any(content.values()):  # a text may look like a hash or a URL, if the records have nothing else
        content |= {name: True for name in content if key_of(name) in names.TEXT}
    keys = {} if reading.text_fields else _roles(judged, content, reading, all_strings)
    content |= {name: True for name, key in keys.items() if key not in names.GOLD}
    maybe = [name for name in columns if labels.label_of(name) and key_of(name) not in reading.given]
    scales = [name for name in maybe if "weight" not in name.lower() and labels.is_scale(judged[name])]
    schema = Schema(content, keys, scales=scales, pads_nulls=columnar)
    if reading.text_fields:
        return schema

    rows = [Row(record, where, schema, reading) for where, record in sample]
    asked = [row for row in rows if examples.is_example(row)]
    schema = replace(schema, gold=_gold(asked), copies=_copies(rows[:_JUDGED]))
    if pairs := [row for row in asked if not examples.chat_key(row)]:
        schema = replace(schema, content=content | dict.fromkeys(_telling(pairs), True))
    return schema


def for_training(schema: Schema, sample: Sample, reading: Reading) -> Schema:
    """With what matters only where a record may be either a document or an example to learn."""
    rows = [Row(record, where, schema, reading) for where, record in sample]
    if not (found := [row for row in rows if not documents.is_document(row)]):
        return schema
    return replace(schema, has_examples=True, scales=schema.scales + _classes(found))


def _roles(
    columns: dict[str, list[Any]], content: dict[str, bool], reading: Reading, all_strings: bool
) -> dict[str, str]:
    held = {reading.given.get(key_of(name), key_of(name)) for name, values in columns.items() if values}
    free = [name for name in columns if columns[name] and not reading.knows(name) and key_of(name) not in reading.given]
    if quiz := _quiz_without_header(columns, reading):
        return quiz
    keys = {}
    unnamed = [name for name in free if not names.is_negative(name) and not names.is_chosen(name)]
    chats_in = [name for name in unnamed if any(map(chats.is_chat, columns[name]))]
    if len(chats_in) == 1 and held.isdisjoint(names.MESSAGES):
        keys[chats_in[0]] = "messages"

    # Names such as user_question and model_answer count where no field has the plain name, and both sides are there.
    sides = {}
    for usual in (names.QUESTION, (*_REPLIES, "label")):
        fitting = [name for name in unnamed if names.head_word(name) in usual[:-1] and name not in keys]
        if held.isdisjoint(usual):
            sides[usual] = {fitting[0]: names.head_word(fitting[0])} if len(fitting) == 1 else {}
    if all(sides.values()) and held.isdisjoint((*names.TEXT, *names.MESSAGES)) and not keys:
        keys = {name: key for side in sides.values() for name, key in side.items()}
    solutions = [name for name in unnamed if names.head_word(name) == "solution" and name not in keys]
    if (
        len(solutions) == 1
        and held.isdisjoint((*names.RESPONSE, "solution", *names.MESSAGES))
        and held & {*names.QUESTION}
    ):
        keys[solutions[0]] = "solution"
    if held >= {"q", "a"} and "b" not in held and held.isdisjoint(_REPLIES):
        keys |= {name: {"q": "question", "a": "answer"}[key_of(name)] for name in columns if key_of(name) in ("q", "a")}
    if not any(content.get(name) and columns[name] for name in columns) and not keys:
        keys = _lone_string(columns, all_strings)
    return keys


def _quiz_without_header(columns: dict[str, list[Any]], reading: Reading) -> dict[str, str]:
    """MMLU's own files: a question, its choices, and the letter of the right one."""
    if reading.given or len(columns) < 4 or list(columns) != [str(number + 1) for number in range(len(columns))]:
        return {}
    letters = list(ascii_uppercase[: len(columns) - 2])
    if not all(as_text(value).strip() in letters for value in list(columns.values())[-1]):
        return {}
    return dict(zip(columns, ["question", *(f"option{letter.lower()}" for letter in letters), "answer"], strict=False))


def _lone_string(columns: dict[str, list[Any]], all_strings: bool) -> dict[str, str]:
    """The only string among numbers and ids is the text, however short. Beside a list or an object it is a label."""
    if any(isinstance(value, list | dict) for values in columns.values() for value in values):
        return {}

    def is_text(value: Any) -> bool:
        is_code = all_strings and len(columns) > 1 and value.isascii() and count_words(value) < 2
        return isinstance(value, str) and not is_code and not is_reference(value)

    texts = [name for name, values in columns.items() if key_of(name) != "id" and any(map(is_text, values))]
    return {texts[0]: "text"} if len(texts) == 1 else {}


def _gold(rows: Sequence[Row]) -> str:
    offered = []
    for row in rows:
        if choices.has_choices(row) and choices.gold_key(row):
            with suppress(BadRecord):
                offered.append((row, choices.take_offer(row)))
    return choices.gold_reading(*zip(*offered, strict=True)) if offered else ""


def _copies(rows: Sequence[Row]) -> list[str]:
    """The fields that are another form of the text: the page that it came from, or a part with no word of its own."""
    votes: dict[str, list[bool]] = defaultdict(list)
    for row in rows:
        if (main := documents.text_key(row)) and len(others := row.left_over()) > 1:
            text = _vocabulary(row.fields[main])
            for key in (key for key in others if key != main and key not in names.TITLE):
                words = _vocabulary(row.fields[key])
                is_source = "html" in names.words_of(row.name(key)) and len(text - words) <= len(text) // 20
                votes[row.name(key)].append(is_source or (len(words) >= 30 and words <= text))
    return [name for name, found in votes.items() if fmean(found) > 0.5]


def _vocabulary(value: Any) -> set[str]:
    return {word for text in prose(value) for word in _LETTERS.findall(text)}


def _telling(rows: Sequence[Row]) -> list[str]:
    """Where the prompts repeat and the replies do not, a field that varies with them is content, however short."""
    prompts = {repr([row.fields[key] for key in examples.prompt_keys(row)]) for row in rows}
    replies = {repr(row.fields.get(examples.reply_key(row) or "")) for row in rows}
    if len(replies) < 3 or 2 * len(prompts) > len(replies):
        return []
    telling = []
    for name in rows[0].record:
        values = [row.record.get(name) for row in rows]
        is_named = key_of(name) in (*names.CONTENT, *names.ANSWER, *names.GOLD, "user") or (
            names.is_about_record(name) and key_of(name) not in ("keywords", "tags")
        )
        is_plain = all(isinstance(value, str | int) and not is_reference(value) for value in values)
        is_row_number = key_of(name).isdigit() or key_of(name).startswith("unnamed")  # as pandas writes them
        is_score = bool(re.fullmatch(r"-?\d*\.\d+", str(values[0])))
        if is_plain and is_varied(values) and not (is_named or is_row_number or is_score or labels.label_of(name)):
            telling.append(name)
    return telling


def _classes(rows: Sequence[Row]) -> list[str]:
    """The field called `label`, if it names a class and does not judge the reply."""
    rows = [row for row in rows if row.present(["label"]) and examples.reply_key(row) != "label"]
    if not rows or rows[0].is_given("label") or choices.has_choices(rows[0]):
        return []
    if (name := rows[0].name("label")) in rows[0].schema.scales:
        return []
    judged = []
    for row in rows:
        if chat := examples.chat_key(row):
            turns = parsed(row.fields[chat])
        else:
            turns = [row.fields.get(key or "") for key in (*examples.prompt_keys(row), examples.reply_key(row))]
        judged.append(labels.Judged(repr(turns[:-1]), repr(turns[-1:]), row.fields["label"]))
    if (judges := labels.judges_replies(judged)) is None:
        could_be = "could say which replies to learn, or only name a class"
        raise two_ways(rows[0].where.rpartition(",")[0], name, could_be, ["keep"])
    return [] if judges else [name]


def refuse_unclear_text(schema: Schema, sample: Sample, reading: Reading) -> None:
    """Without a usual name for the text, two fields of sentences may as well be a prompt and its reply."""
    held = {name: key_of(name) for name, is_content in schema.content.items() if is_content}
    if reading.format == "text" or any(schema.keys.get(name, key) in names.TEXT for name, key in held.items()):
        return
    words = {name: _mean_words(sample, name) for name in schema.content if key_of(name) not in names.TITLE}
    long = [name for name in held if words.get(name, 0) >= 4]
    plain = [name for name in schema.content if name in words and not (names.is_label(name) or names.is_metadata(name))]
    if not long:  # as in a phrase book, whose other side may be too short to count as content
        most = max((words.get(name, 0) for name in held), default=0)
        long = [name for name in plain if name in held or (0 < most <= 3 * words[name] and _varies(sample, name))]
    elif len(long) == 1 and all(as_text(record.get(long[0])).rstrip()[-1:] in "?？" for _, record in sample[:_JUDGED]):
        long += [name for name in plain if name != long[0] and _varies(sample, name)]  # its answer may be one word
    if len(long) > 1 and (unknown := [name for name in long if key_of(name) not in names.PARTS]):
        first, second = (name[:60] for name in long[:2])
        row = Row(sample[0][1], sample[0][0], schema, reading)
        raise StokerError(
            f"{row.where}, has no obvious text field. Its fields are: {row.listed}. "
            f"{listed(long)} could be one document, or a prompt and its reply. Say which with "
            f"{flag('text', first)} {flag('text', second)}, or {flag('prompt', first)} {flag('response', second)}; "
            f"or leave one out, as with {ignore_flag(unknown[-1][:60])}."
        )


def _varies(sample: Sample, name: str) -> bool:
    return is_varied([record.get(name) for _, record in sample[:_JUDGED]])


def _mean_words(sample: Sample, name: str) -> float:
    values = [record[name] for _, record in sample[:_JUDGED] if not is_blank(record.get(name))]
    return fmean([sum(map(count_words, prose(value))) for value in values] or [0])
