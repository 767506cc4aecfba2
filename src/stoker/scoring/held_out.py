"""The documents, chats and pairs of `--text`, as each model would be validated on them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from stoker.corpus.readers.raw import Document
from stoker.data.model_tokenizer import markers_of
from stoker.errors import StokerError
from stoker.records import Example
from stoker.scoring.replies import reply_windows
from stoker.scoring.text import Windows
from stoker.tokenizer import Tokenizer


def held_out_windows(
    items: Sequence[str | Example], limit: int | None, tokenizer: Tokenizer, context: int, name: str
) -> Windows:
    """`name` is the model's."""
    read = list(islice(_with_markers(items, tokenizer), limit))
    documents = [item for item in read if isinstance(item, str)]
    if examples := [item for item in read if isinstance(item, Example)]:
        windows: Windows = reply_windows(examples, documents, tokenizer, context, name)
    else:
        windows = Windows.of_texts(documents, tokenizer, context)
    if not windows.tokens:
        raise StokerError("The text is too short to score: it needs at least two tokens.")
    return windows


def _with_markers(items: Sequence[str | Example], tokenizer: Tokenizer) -> Iterator[str | Example]:
    """The model's end token separates documents, and text that is wholly in its template is a chat."""
    markers = markers_of(tokenizer)
    for number, item in enumerate(items, 1):
        for found in markers.apply(Document(f"Document {number}", item) if isinstance(item, str) else item):
            if isinstance(found, Example):
                yield found
            elif found.text.strip():
                yield found.text
