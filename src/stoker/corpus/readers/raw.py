"""What passes between the two halves of reading."""

from typing import Any, NamedTuple


class Raw(NamedTuple):
    """A stretch of a file, decoded but not parsed. It can be stored, or sent to another machine."""

    kind: str
    payload: str
    meta: dict[str, Any]


class Document(NamedTuple):
    id: str
    text: str
    piece: int | None = None  # 0, 1, ... for the parts of a large text, which share an id
