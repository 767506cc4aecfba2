"""A record as a document: all the fields that hold content, one after another."""

from collections.abc import Callable
from typing import Any

from stoker.records import examples, labels, names
from stoker.records.fields import BadRecord, Row, may_be_sentence, prose
from stoker.records.names import key_of
from stoker.records.values import as_text, count_words, is_blank, well_formed


def text_key(row: Row) -> str | None:
    """The field with one of the usual names for a text, unless it only names a file."""
    return next((key for key in row.present(names.TEXT) if row.is_content(key)), None)


def is_document(row: Row) -> bool:
    """Otherwise it is an example, which may turn out to be a bad one."""
    reading = row.reading
    if reading.text_fields:
        return True
    examples.refuse_preferences(row)
    if reading.format == "text":
        return True
    text = text_key(row)
    if not examples.is_example(row):
        return bool(text) or not (row.schema.has_examples or reading.format != "auto")
    if not text or text in examples.prompt_keys(row):
        return False
    is_chat, asked = bool(examples.chat_key(row)), row.first(names.QUESTION[:-2])
    if not (is_chat or asked) and reading.format == "auto" and not row.first(("input", "query")):
        return True
    if _writes_out_the_example(row, text):
        wanted = is_chat or row.first(("instruction", "completion"))
        return reading.format == "auto" and not (reading.for_model and wanted)
    if is_chat:
        return False
    if reading.format != "auto" or asked == "instruction":
        row.rename(text, "passage")
        return False
    if reading.for_model:
        raise row.refuse(text, "could be a passage that the question is about, or a document", ["context", "text"])
    return True


def _writes_out_the_example(row: Row, text: str) -> bool:
    trial = Row({name: value for name, value in row.record.items() if name not in row.names[text]}, *row.setting)
    try:
        messages = [turn.message for turn in examples.take_exchange(trial)[0]]
    except BadRecord:
        return False
    return examples.is_rendering(row.fields[text], messages)


def take_document(row: Row, page_text: Callable[[str], str]) -> str:
    """Its title comes first. `page_text` gives the main text of a field called `html`."""
    if row.reading.text_fields:
        return _named_text(row, page_text)
    parts = {}
    for key in sorted(row.left_over(), key=lambda key: key not in names.TITLE):
        if row.name(key) not in row.schema.copies:
            parts[key] = _text(row.name(key), row.take(key), page_text)
    if len(parts) > 1:
        longest = max(parts.values(), key=len)
        parts = {key: text for key, text in parts.items() if text is longest or not _is_in(key, text, longest)}
    elif (
        not parts
        and row.record
        and not any(row.schema.content.get(name) or key_of(name) in names.TEXT for name in row.record)
    ):
        raise BadRecord(f"{row.where}, has no text. Its fields are: {row.listed}. Choose one with --text-field.")
    return "\n\n".join(parts.values())


class PlainText:
    """The short way through the records of a corpus: one field of text, among fields that cannot hold content."""

    def __init__(self, row: Row) -> None:
        """`row` is a document that has been taken. Later records with its fields are read as it was."""
        used = [name for key in row.taken for name in row.names.get(key, ())]
        is_plain = len(used) == 1 and key_of(used[0]) != "html" and not row.schema.has_examples
        self._names, self._text = row.record.keys() if is_plain else None, used[0] if is_plain else ""
        self._doubtful = []  # the other fields, each with whether any value of it would matter, or only a sentence
        for name in () if row.reading.text_fields else row.record.keys() - {self._text, *row.schema.copies}:
            judged = row.schema.content.get(name)
            label = labels.label_of(name)
            always = judged is not False or bool(label and not label.of_reply) or key_of(name) in row.reading.given
            if key_of(name) not in row.reading.ignored_keys and (
                always or not (names.is_label(name) or names.is_metadata(name))
            ):
                self._doubtful.append((name, always))

    def text(self, record: dict[str, Any]) -> str | None:
        """None if this record needs a closer look."""
        if record.keys() != self._names or not isinstance(text := record[self._text], str):
            return None
        for name, always in self._doubtful:
            if not is_blank(record[name]) and (always or may_be_sentence(record[name])):
                return None
        return well_formed(text)


def _is_in(key: str, part: str, whole: str) -> bool:
    """A title is a repeat only where the text opens with it."""
    part = part.strip()
    if key in names.TITLE and count_words(part) < 4:
        return whole.lstrip("# \n").startswith(part)
    return all(piece in whole for piece in part.split("\n\n"))


def _named_text(row: Row, page_text: Callable[[str], str]) -> str:
    texts = []
    for wanted in row.reading.text_fields:
        name = named_field(list(row.record), wanted)
        if name is None:
            raise BadRecord(
                f"{row.where}, has no field '{wanted}'. Its fields are: {row.listed}. Choose one with --text-field."
            )
        texts.append(_text(name, row.record[name], page_text))
    row.taken.add("text")
    return texts[0] if len(texts) == 1 else "\n\n".join(filter(str.strip, texts))


def named_field(fields: list[str], wanted: str) -> str | None:
    return wanted if wanted in fields else next((name for name in fields if key_of(name) == key_of(wanted)), None)


def _text(name: str, value: object, page_text: Callable[[str], str]) -> str:
    if isinstance(value, list | dict):
        return well_formed("\n\n".join(prose(value))) or as_text(value)
    return page_text(as_text(value)) if key_of(name) == "html" and not is_blank(value) else as_text(value)


def says_to_keep(row: Row) -> bool:
    """A document's weight or `label` is metadata. Only a field such as `keep` or `skip` speaks of learning it."""
    return labels.says_to_learn(examples.take_labels(row, of_replies=False))
