"""A record's fields: which of them hold content, what the user said of them, and which a reading has used.

A reading takes the fields that it knows from a `Row`. Whatever holds content and was not taken stops the command,
so nothing can be dropped by being unknown.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from stoker.errors import StokerError
from stoker.records import names
from stoker.records.names import key_of
from stoker.records.values import (
    as_text,
    count_words,
    has_phrase,
    is_blank,
    is_name,
    is_reference,
    is_sentence,
    parsed,
    well_formed,
)

Format = Literal["auto", "text", "chat", "completion"]
# As the Python API takes them: {"prompt": "q"}, {"text": ["title", "story"]}, "prompt=q", or a list of those strings.
Roles = Mapping[str, str | Sequence[str]] | Sequence[str]

_PHRASE, _SENTENCE = 4, 8  # words
_WORD_OR_FORMULA = re.compile(r"[^\W\d_]{3,}|.*([=(*^]| [-+/] ).*")
_SWITCHES = {"on", "off", "true", "false", "yes", "no", "none", "auto", "low", "medium", "high", "0", "1"}


class BadRecord(StokerError):
    """A record that is wrong by itself, so that the others of its file may still be good."""

    def __init__(self, message: str, reason: str = "bad record") -> None:
        super().__init__(message)
        self.reason = reason


def assignments(roles: Roles | None) -> tuple[str, ...]:
    """In the form of `--field`."""
    if not isinstance(roles, Mapping):
        return listed_names(roles)
    return tuple(f"{role}={name}" for role, given in roles.items() for name in listed_names(given))


def listed_names(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


@dataclass(frozen=True)
class Reading:
    """What a command says about its records."""

    roles: tuple[str, ...] = ()  # each is ROLE=NAME
    ignored: tuple[str, ...] = ()
    format: Format = "auto"
    for_model: bool = False  # the tokenizer is an existing model's

    @classmethod
    def of(
        cls,
        text_field: str | None = None,
        roles: Roles | None = None,
        ignored: Sequence[str] | None = None,
        format: Format = "auto",
        for_model: bool = False,
    ) -> "Reading":
        text = (f"text={text_field}",) if text_field else ()
        return cls((*text, *assignments(roles)), listed_names(ignored), format, for_model)

    def __post_init__(self) -> None:
        for assignment in self.roles:
            role, _, name = assignment.partition("=")
            if not name or key_of(role) not in names.KNOWN:
                raise StokerError(
                    f"--field needs ROLE=NAME, as in prompt=q, but got '{assignment}'. "
                    f"The roles are: {', '.join(names.ROLES)}."
                )
            if key_of(name) in self.ignored_keys:
                raise StokerError(f"The field '{name}' has a role and is also in --ignore-field. Give only one.")

    @cached_property
    def given(self) -> dict[str, str]:
        """The role of each field that the user named, by its key."""
        pairs = (assignment.partition("=") for assignment in self.roles)
        return {key_of(name) or name: key_of(role) for role, _, name in pairs}

    @cached_property
    def ignored_keys(self) -> frozenset[str]:
        return frozenset(key_of(name) or name for name in self.ignored)

    @cached_property
    def text_fields(self) -> list[str]:
        """If there are any, a record is a document of these fields and no other."""
        pairs = (assignment.partition("=") for assignment in self.roles)
        return [name for role, _, name in pairs if key_of(role) == "text"]

    def knows(self, name: str) -> bool:
        """Whether a name has a meaning, which tells a header from a row and a record from a wrapper."""
        key = key_of(name)
        return not key.isdigit() and (key in self.given or (key in names.KNOWN and len(key) > 1))


def prose(value: Any) -> Iterator[str]:
    """The strings of a value, without the metadata of the objects inside it."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            pending += [item for name, item in reversed(value.items()) if not _is_inner_metadata(name, item)]
        elif isinstance(value, str) and value.strip():
            yield value


def _is_inner_metadata(name: str, value: Any) -> bool:
    if names.is_metadata(name) or is_reference(value) or key_of(name) in ("role", "from"):
        return True
    is_short = isinstance(value, str) and count_words(value) < _SENTENCE
    return is_short and names.is_label(name) and key_of(name) not in ("speaker", "name")


def _words(value: Any) -> int:
    """The longest string of an object counts. Plain words in a list count together, as choices do."""
    if isinstance(value, str):
        return count_words(value)
    texts = list(prose(value))
    are_words = isinstance(value, list) and all(isinstance(item, str) and item.isalpha() for item in value)
    return len(texts) if are_words else max(map(count_words, texts), default=0)


def is_varied(values: Sequence[Any]) -> bool:
    return 2 * len(set(map(repr, values))) > len(values)


def holds_content(name: str, values: Sequence[Any]) -> bool:
    """Whether a field is something for a model to read, and not metadata. `values` are those of some records."""
    if names.names_content(name):
        return not values or not all(_is_no_text(key_of(name), value) for value in values)
    if names.is_metadata(name) or not values:
        return False
    is_label, varied = names.is_label(name), is_varied(values)
    words = fmean(_words(value) for value in values)
    texts = [value for value in values if isinstance(value, str)]
    if 2 * sum(map(is_name, texts)) > len(values) and (is_label or words < _PHRASE):
        return False
    if names.is_identifier(name):
        return varied and words >= _SENTENCE
    are_sentences = 2 * sum(map(is_sentence, texts)) > len(values)
    if is_label:
        has_phrases = fmean(max(map(count_words, prose(value)), default=0) for value in values) >= _PHRASE
        return words >= _SENTENCE if are_sentences and not varied else varied and has_phrases
    if are_sentences or words >= (2 if varied else _PHRASE):
        return True
    # A single word or a formula is content too, if no two records have the same.
    is_each_new = len(set(texts)) == len(values) >= 4
    return is_each_new and all(_WORD_OR_FORMULA.fullmatch(text) and not is_reference(text) for text in texts)


def _is_no_text(key: str, value: Any) -> bool:
    """Under a name for content: a count of `pages`, the URL of some `notes`, or settings called `options`."""
    if key in names.REASONING:
        return all(text.strip().lower() in _SWITCHES for text in prose(value))
    if key in names.CHOICES:
        return isinstance(value, dict) and not are_choices(value) and _words(value) < 2
    if key == "context" and isinstance(value, list):  # token ids, as Ollama logs them
        return not any(prose(value))
    if key in names.CONTENT and key not in names.PARTS:
        return False
    if key in names.TEXT:
        return is_reference(value)
    start = as_text(value)[:99]
    return is_reference(value) or start.lower() in _SWITCHES or not any(map(str.isalpha, start))


def are_choices(value: Any) -> bool:
    """An object is, if it has their texts, or one under each letter."""
    return not isinstance(value, dict) or "text" in value or all(len(label.strip("(). ")) <= 2 for label in value)


@dataclass(frozen=True)
class Schema:
    """What the first records of a file show about its fields. It is plain JSON, so that a worker can be sent it."""

    content: dict[str, bool] = field(default_factory=dict)  # by name
    keys: dict[str, str] = field(default_factory=dict)  # for the fields whose role is not the one that their name has
    has_examples: bool = False
    gold: str = ""  # how its rows name the right choice
    scales: list[str] = field(default_factory=list)  # labels that turn out to be classes or scores
    copies: list[str] = field(default_factory=list)  # fields that are another form of a document's text
    pads_nulls: bool = False  # a columnar file gives every object the keys of all the others


class Row:
    """One record. `fields` has its values by key, which is a field's name in one spelling, or else its role."""

    def __init__(self, record: Mapping[str, Any], where: str, schema: Schema, reading: Reading) -> None:
        self.record, self.where, self.schema, self.reading = record, where, schema, reading
        self.fields: dict[str, Any] = {}
        self.names: dict[str, list[str]] = {}  # the file's own, by key
        self.taken: set[str] = set()
        self.superseded: set[str] = set()  # content in whose place the user has put another field
        given, ignored = reading.given, reading.ignored_keys
        claimed = {given[own] for name in record if (own := key_of(name) or name) in given} if given else ()
        for name, value in record.items():
            own = key_of(name) or name
            if own in ignored:
                continue
            key = given.get(own) or schema.keys.get(name, own)
            if own not in given and key in claimed and key not in names.CONTEXT:
                continue  # the user put another field in its place
            if own not in given and key not in claimed and key in self.fields:
                key = f"other {name}"
            if key in self.fields:  # the user gave one role to several fields
                value = "\n\n".join(filter(None, map(as_text, (self.fields[key], value))))
            self.fields[key] = value
            self.names.setdefault(key, []).append(name)

    @property
    def setting(self) -> tuple[str, Schema, Reading]:
        """For another Row in this one's place."""
        return self.where, self.schema, self.reading

    def rename(self, key: str, role: str) -> None:
        if role not in self.fields:
            self.fields[role], self.names[role] = self.fields.pop(key), self.names.pop(key)

    @property
    def listed(self) -> str:
        return well_formed(", ".join(name[:60] for name in list(self.record)[:40])) or "none"

    def name(self, key: str) -> str:
        return well_formed(self.names[key][0][:60]) if key in self.names else key

    def is_given(self, key: str) -> bool:
        """Whether the user gave a field this role."""
        return any((key_of(name) or name) in self.reading.given for name in self.names.get(key, ()))

    def present(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that have a value. If the user named the field for one, that comes first."""
        found = [key for key in keys if key in self.fields and not is_blank(self.fields[key])]
        return sorted(found, key=lambda key: not self.is_given(key)) if self.reading.given else found

    def first(self, keys: Iterable[str]) -> str | None:
        return next(iter(self.present(keys)), None)

    def take(self, key: str) -> Any:
        self.taken.add(key)
        return self.fields[key]

    def take_parsed(self, key: str) -> Any:
        return parsed(self.take(key))

    def is_content(self, key: str) -> bool:
        """A field that was short in the first records, or not there, may still hold a sentence in this one."""
        name, value = self.names[key][0], self.fields[key]
        if self.is_given(key) or self.schema.content.get(name):
            return not is_blank(value)
        if name in self.schema.content and not may_be_sentence(value):
            return False
        return not is_blank(value) and holds_content(name, [value]) and self._is_new(name, value)

    def _is_new(self, name: str, value: Any) -> bool:
        if name not in self.schema.content:
            return True
        return not names.is_label(name) and _words(value) >= _SENTENCE

    def left_over(self, used: str = "") -> list[str]:
        """The keys of the content that was not taken, apart from what `used` has already."""
        done = self.taken | self.superseded
        keys = (key for key in self.fields if key not in done and self.is_content(key))
        return [key for key in keys if not (used and repeats(self.fields[key], used))]

    def refuse(self, key: str, could_be: str, roles: Sequence[str]) -> StokerError:
        return two_ways(self.where, self.name(key), could_be, roles)


def repeats(value: Any, text: str) -> bool:
    """Whether `text` already has all that `value` says."""
    value = parsed(value)
    parts = prose(value) if isinstance(value, list | dict) else [as_text(value)]
    return all(has_phrase(text, part) for part in parts)


def may_be_sentence(value: Any) -> bool:
    return len(value) >= 2 * _SENTENCE if isinstance(value, str) else isinstance(value, list | dict)


def flag(role: str, name: str) -> str:
    return "--field " + shlex.quote(f"{role}={name}")


def ignore_flag(name: str) -> str:
    return "--ignore-field " + shlex.quote(name)


def two_ways(where: str, name: str, could_be: str, roles: Sequence[str]) -> StokerError:
    flags = " or ".join(flag(role, name) for role in roles)
    return StokerError(
        f"{where}: the field '{name}' {could_be}. Add {flags}, or leave it out with {ignore_flag(name)}."
    )
