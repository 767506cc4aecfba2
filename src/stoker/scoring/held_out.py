"""Reads the documents and examples of `eval --text`, and cuts them into the windows that a model is scored on."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker import corpus
from stoker.corpus import Markers, Sources
from stoker.corpus.readers.raw import Document
from stoker.corpus.readers.serial import RecordCounts
from stoker.data import is_prepared
from stoker.data.model_tokenizer import for_examples, labelled, markers_of
from stoker.data.packing import Examples
from stoker.data.shards import Tokens, TokenStream
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.records import Example, Reading
from stoker.scoring.perplexity import ReplyWindows, Windows
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.replies import Labelled


def read_text(text: Sources, limit: int | None, reading: Reading | None) -> list[str | Example]:
    """Documents and examples, with any markers of a model's still in them."""
    paths = corpus.as_paths(text)
    if prepared := [path for path in paths if isinstance(path, Path) and is_prepared(path)]:
        raise StokerError(f"{prepared[0]} is prepared data. --text takes the text files themselves.")
    items = corpus.read_items(corpus.find_files(paths), reading or Reading(), Markers(separators=()))
    return [item if isinstance(item, Example) else "".join(item) for item in islice(items, limit)]


def held_out_windows(
    items: Sequence[str | Example], limit: int | None, tokenizer: Tokenizer, context: int, name: str
) -> Windows:
    """The first `limit` documents and examples of `--text`, as the model `name` would be validated on them."""
    read = list(islice(_with_markers(items, tokenizer), limit))
    documents = [item for item in read if isinstance(item, str)]
    if examples := [item for item in read if isinstance(item, Example)]:
        windows: Windows = _reply_windows(examples, documents, tokenizer, context, name)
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


def _reply_windows(
    examples: Sequence[Example], documents: Sequence[str], own: Tokenizer, context: int, name: str
) -> ReplyWindows:
    """The examples are written as fine-tuning would write them for the model `name`, whose tokenizer is `own`."""
    features = {feature for example in examples for feature in example.features()}
    tokenizer = for_examples(own, features)
    if "chats" in features and own.chat_template is None:
        log.info("%s has no chat template, so it gets the plain one that fine-tuning would give it.", name)

    sequences, problems = list[Labelled](), list[str]()
    for example in examples:
        try:
            sequences += labelled(example, tokenizer)
        except StokerError as error:
            problems.append(str(error))
    if problems:
        RecordCounts(len(examples) - len(problems), len(problems), problems[0]).refuse_mostly_bad()
        log.warning("Passed over %s for %s. The first: %s", plural(len(problems), "example"), name, problems[0])
    texts = [_document(text, tokenizer) for text in documents]

    if own.end_id is None:
        log.warning("%s has no end token, so only the text of each reply is scored, and not its end.", name)
        sequences = [_without_token(sequence, tokenizer.end_id) for sequence in sequences]
        texts = [_without_token(text, tokenizer.end_id) for text in texts]
    if any(max(each.ids) >= own.vocab_size for each in sequences):
        raise StokerError(
            f"The chats need characters that {name} lacks. Fine-tune it on them first, or give --format text."
        )

    fitted = Examples(_InMemoryStream(sequences, texts), context, tokenizer.begin_id)
    if fitted.is_text.all():
        raise StokerError(
            f"In every example, the prompt alone fills the context of {context:,} tokens. Shorten them, or raise "
            "--context as far as the model allows."
        )
    if fitted.cut or fitted.left_out:
        log.warning(
            f"The context of {context:,} tokens is too short for some examples: {fitted.cut:,} are cut off in a reply, "
            f"and {fitted.left_out:,} left out."
        )
    return ReplyWindows(fitted, tokenizer)


def _document(text: str, tokenizer: Tokenizer) -> Labelled:
    """All of it is scored but its first token, which is the begin token if there is one."""
    ids = [tokenizer.begin_id, *tokenizer.encode_array(text).tolist(), tokenizer.end_id]
    present = [token for token in ids if token is not None]
    return Labelled(present, [(1, len(present))])


def _without_token(sequence: Labelled, token: int | None) -> Labelled:
    new_index = np.cumsum([0, *(each != token for each in sequence.ids)]).tolist()
    replies = [(new_index[start], new_index[stop]) for start, stop in sequence.replies]
    return Labelled([each for each in sequence.ids if each != token], replies)


class _InMemoryStream(TokenStream):
    """Examples and then documents, as prepared data would hold them."""

    def __init__(self, examples: Sequence[Labelled], documents: Sequence[Labelled]) -> None:
        self._sequences, self._examples = [*examples, *documents], len(examples)
        self._ids = np.fromiter(chain.from_iterable(each.ids for each in self._sequences), np.int64)
        self._tokens = len(self._ids)

    def read(self, start: int, stop: int) -> Tokens:
        return self._ids[start:stop]

    def edges(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(len(each.ids) for each in self._sequences)])

    def replies(self) -> NDArray[np.int64]:
        edges: list[int] = []
        for start, sequence in zip(self.edges(), self._sequences, strict=False):
            edges += [start + edge for reply in sequence.replies for edge in reply]
        return np.array(edges, np.int64)

    def is_text(self) -> NDArray[np.bool_]:
        return np.arange(len(self._sequences)) >= self._examples
