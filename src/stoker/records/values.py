"""The values of fields: lists that a table holds as text, yes and no, and how much language there is in them."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
# A string is matched first, so that what stands inside one is left alone.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""", re.DOTALL)
_DATE_WORD = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)"
    r"(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember|day|sday|nesday|rsday|urday)?"
    r"|st|nd|rd|th|at|[ap]m|[tz]|utc|[a-z][dms]t"
)
_REFERENCE = re.compile(
    rf"""[a-z][\w+.-]*://\S+ | www\.\S+ | <?urn:\S+ | \S+@\S+\.\w+            # addresses
    | (?:\S+[ ]){{0,2}}\S+\.(?:txt|md|rst|pdf|docx?|html?|xml|jsonl?|csv|py|png|jpe?g|gz)  # files
    | (?=\D*\d)(?=[^a-f]*[a-f])[\da-f-]{{16,}}                                # hashes
    | (?=.{{0,40}}\d{{4}})(?=.*\D)(?:[\d\s,.:/+-]|(?:{_DATE_WORD})(?![a-z])){{6,50}}+  # dates""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_WORD = re.compile(r"(?<!\S)(?!\S*://)\S*[^\W\d_]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoding can write."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)  # pandas' empty cell
    return value is None or value == [] or value == {}


def parsed(value: Any) -> Any:
    """A list or an object that a cell holds as JSON, or as Python or NumPy prints it. Anything else is unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        literal = ast.literal_eval(_ITEM_END.sub(_with_comma, text))
        return json.loads(json.dumps(literal))  # tuples become lists, and a set or bytes is refused
    return value


def _with_comma(item: re.Match[str]) -> str:
    """NumPy prints a list without commas."""
    return f"{item[1]}," if item[2] else item[1]


def as_text(value: Any) -> str:
    """A list of strings gives a line for each, and any other structure its JSON."""
    if isinstance(value, str):
        return well_formed(value)
    if is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return well_formed("\n".join(value))
    return well_formed(json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value))


def strings(value: Any) -> Iterator[str]:
    """Every string in a value, however deep, in order."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, list):
            pending += reversed(value)


def is_reference(value: Any) -> bool:
    """Whether it only points to something: a URL, a file's name, a hash or a date."""
    return isinstance(value, str) and len(value) < 2000 and bool(_REFERENCE.fullmatch(value.strip()))


def count_words(text: str) -> int:
    """Of its start. Scripts that are written without spaces have about two characters a word."""
    start = text[:400]
    if is_reference(text):
        return 0
    return max(sum(1 for word in start.split() if _WORD.match(word)), len(_UNSPACED.findall(start)) // 2)


def is_sentence(text: str) -> bool:
    """Whether a few words read as language, and not as a name or a class."""
    words = count_words(text)
    if words >= 2 and text.rstrip()[-1] in ".?!:。？！" and not is_name(text):
        return True
    return words >= 3 and text.lstrip()[0].isupper() and not is_name(text)


def is_name(text: str) -> bool:
    """Whether most of its words are capitalised, as in a person's name or a citation."""
    initials = [word[0] for word in text[:400].split()[1:] if word[0].isalpha()]
    return text.lstrip()[:1].isupper() and 2 * sum(map(str.isupper, initials)) > len(initials) and not text.isupper()


def has_phrase(text: str, phrase: str) -> bool:
    """A short phrase must stand as words of its own: 2 is not in 12."""
    phrase = phrase.strip()
    if len(phrase) > 20 or not phrase.isascii() or phrase not in text:
        return phrase in text
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(phrase)}(?![A-Za-z0-9])", text))
