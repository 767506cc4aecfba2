"""The choices of a multiple-choice row, and which of them is right."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import count, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from stoker.errors import StokerError
from stoker.records import names
from stoker.records.fields import BadRecord, Row, are_choices, flag, two_ways
from stoker.records.values import as_text, is_blank, parsed

_COLUMNS = (
    "choice",
    "option",
    "answer",
    "ending",
    "sol",
    "op",
    "opt",
    "ans",
    "alternative",
    "candidate",
    "",
)  # each before a number or a letter
_GOLD = (*names.GOLD, "cop")
FROM_ZERO, FROM_ONE, BY_TEXT = "an index from 0", "an index from 1", "its text"


class Offer(NamedTuple):
    texts: tuple[str, ...]
    labels: Sequence[str]  # the file's own, such as A and B; or none
    gold: Any


def has_choices(row: Row) -> bool:
    return bool(_list_key(row) or _columns(row) or (row.first(names.DISTRACTORS) and row.first(names.ANSWER)))


def _list_key(row: Row) -> str | None:
    """`answers` are the choices if another field says which of them is right."""
    if (key := row.first(names.CHOICES)) and are_choices(parsed(row.fields[key])):
        return key
    is_list = "answers" in row.fields and isinstance(parsed(row.fields["answers"]), list)
    return "answers" if is_list and row.first(key for key in _GOLD if key not in ("answer", "target")) else None


def gold_key(row: Row) -> str | None:
    return row.first(names.ANSWER if _is_listed_apart(row) else _GOLD)


def _is_listed_apart(row: Row) -> bool:
    """The right answer is in one field and the wrong ones in others, as in TruthfulQA and SciQ."""
    return bool(row.first(names.DISTRACTORS)) and not row.first(names.CHOICES)


def _columns(row: Row) -> list[str]:
    if not any(key in row.fields for key in _FIRST_COLUMNS):
        return []
    # Without a letter as the answer, a and b are more likely the terms of a sum.
    gold = row.first(_GOLD)
    lettered = "A" in row.record or (gold and re.fullmatch(r"\W*[A-Za-z]\W*", str(row.fields[gold])))
    for stem in _COLUMNS if lettered else _COLUMNS[:-1]:
        numberings: list[Iterable[object]] = [ascii_lowercase]
        if stem:
            numberings += [count(0), count(1)]
        for suffixes in numberings:
            keys = list(takewhile(row.fields.__contains__, (f"{stem}{suffix}" for suffix in suffixes)))
            if len(keys) > 1:
                return keys
    return []


_FIRST_COLUMNS = [f"{stem}{second}" for stem in _COLUMNS for second in "b1"]


def take_offer(row: Row) -> Offer:
    labels: Any = []
    key = gold_key(row)
    gold = row.take(key) if key else None
    row.taken.update(key for key in row.present(_GOLD) if len(as_text(row.fields[key])) <= 2)  # it is said twice
    if _is_listed_apart(row):
        wrong = [text for key in row.present(names.DISTRACTORS) for text in items(row.take(key))]
        given: Any = sorted({as_text(gold).strip(), *wrong})  # so that the right one has no fixed place
        source, gold = row.present(names.DISTRACTORS)[0], as_text(gold).strip()
    elif source := _list_key(row) or "":
        given = row.take_parsed(source)
        if isinstance(given, dict) and "text" in given:  # ARC's two lists
            labels, given = given.get("label", []), given["text"]
        elif isinstance(given, dict):
            labels, given = list(given), list(given.values())
        elif isinstance(given, list) and all(isinstance(item, dict) and "text" in item for item in given):
            labels, given = [item.get("label") for item in given], [item["text"] for item in given]
    else:
        columns = _columns(row)
        source, given = columns[0] if columns else "choices", [row.take(key) for key in columns]
    while isinstance(given, list) and len(given) > 2 and is_blank(given[-1]):  # a table is as wide as its longest row
        given = given[:-1]
    if not isinstance(given, list) or len(given) < 2:
        raise BadRecord(f'{row.where}, needs a list of two or more choices, such as ["yes", "no"].')
    if any(map(is_blank, given)):
        raise BadRecord(f"{row.where}, has an empty '{row.name(source)}'. Fill it in, or remove the row.")
    fits = isinstance(labels, list) and len(labels) == len(given)
    return Offer(
        tuple(as_text(item).rstrip() for item in given), [str(label) for label in labels] if fits else [], gold
    )


def items(value: Any) -> list[str]:
    """A list, or its items with semicolons between them."""
    listed = parsed(value)
    if not isinstance(listed, list):
        listed = as_text(value).split("; ")
    return [text for item in listed if (text := as_text(item).strip())]


def gold_reading(rows: Sequence[Row], offers: Sequence[Offer]) -> str:
    """The way in which a file names its right choices: the one that fits the most rows."""
    first, key = rows[0], gold_key(rows[0]) or "gold"
    if _is_listed_apart(first):
        return BY_TEXT
    found = {how: [read(offer) for offer in offers] for how, read in _READINGS.items()}
    fewest = min(places.count(-1) for places in found.values())
    fitting = {how: places for how, places in found.items() if places.count(-1) == fewest}
    if (
        first.is_given(key)
        and key in names.INDEX
        and (asked := FROM_ONE if key == "goldnumber" else FROM_ZERO) in fitting
    ):
        return asked
    columns = [] if _list_key(first) else _columns(first)
    if columns and columns[0].endswith("1") and FROM_ONE in fitting:
        fitting.pop(FROM_ZERO, None)  # the answer 2 is the column option2
    how, places = next(iter(fitting.items()))
    if how not in (FROM_ZERO, FROM_ONE) or fewest == len(offers):
        return how
    where, name = first.where.rpartition(",")[0], first.name(key)
    if key not in names.INDEX and fitting.get(BY_TEXT, places) != places:
        raise StokerError(
            f"{where}: '{name}' may be the right choice's index or its text. If it is the index, say so with "
            f"{flag('gold', name)}. Otherwise give letters."
        )
    is_open = key not in names.INDEX or (columns and not columns[0][-1].isdigit() and key == "label")
    if how == FROM_ZERO and FROM_ONE in fitting and is_open and not (columns and columns[0].endswith("0")):
        could_be = "has no 0, so it could count the choices from 0 (gold) or from 1 (gold_number)"
        raise two_ways(where, name, could_be, ["gold", "gold_number"])
    return how


def right_choice(row: Row, offer: Offer, how: str) -> int:
    if offer.gold is None:
        raise BadRecord(f"{row.where}, has no value for 'gold'. Its fields are: {row.listed}.")
    if (index := _READINGS[how or FROM_ZERO](offer)) < 0:
        raise BadRecord(
            f"{row.where}, gives {offer.gold!r:.60} as the right one of {len(offer.texts)} choices. "
            "Give its index from 0, its letter or its text, in the same way in every row."
        )
    return index


def as_lines(offer: Offer, how: str) -> str:
    """The choices under the labels by which the file names the right one."""
    labels: Iterable[object] = offer.labels or ascii_uppercase
    if how in (FROM_ZERO, FROM_ONE) or len(offer.texts) > len(ascii_uppercase):
        labels = count(0 if how == FROM_ZERO else 1)
    lines = list(zip(labels, offer.texts, strict=False))
    if all(re.match(rf"\(?{re.escape(str(label))}\s?[.):]", text) for label, text in lines):
        return "\n".join(offer.texts)
    return "\n".join(f"{label}. {text}" for label, text in lines)


def _place(wanted: object, among: Sequence[str]) -> int:
    if (exact := str(wanted)) in among:
        return among.index(exact)
    folded = [text.strip().casefold() for text in among]
    text = exact.strip().casefold()
    return folded.index(text) if text in folded else -1


def _index(offer: Offer, first: int) -> int:
    whole = re.fullmatch(r"\s*([0-9]{1,9})(?:[.,]0+)?\s*", str(offer.gold))
    index = int(whole[1]) - first if whole else -1
    return index if 0 <= index < len(offer.texts) else -1


# In the order of preference. -1: it does not fit.
_READINGS: dict[str, Callable[[Offer], int]] = {
    "its label": lambda offer: _place(offer.gold, offer.labels),
    FROM_ZERO: lambda offer: _index(offer, 0),
    FROM_ONE: lambda offer: _index(offer, 1),
    BY_TEXT: lambda offer: _place(offer.gold, offer.texts),
    "a letter": lambda offer: _place(str(offer.gold).strip(" ()."), list(ascii_uppercase[: len(offer.texts)])),
}
