"""A sample of any SOURCE as token ids: text, chats, or prepared data."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from stoker import corpus
from stoker.corpus import Location, Markers, Origin, SourceFile
from stoker.data import Dataset, Sampler, is_prepared
from stoker.data.dataset import KEPT
from stoker.data.model_tokenizer import markers_of
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.records import Example, Reading
from stoker.tokenizer import Tokenizer

_USUAL_TOKEN, _LONGEST_TOKEN = 4, 16  # characters in a token, as the mean over a text
_MOST_READ = 2**28  # characters of one source, however large it is
_LEAST_READ = 2**20  # of a file that is opened at all

Document = Iterable[str] | Example


def opening(sources: Sequence[Location], reading: Reading, tokenizer: Tokenizer, tokens: int) -> Iterator[Tokens]:
    """The documents in order, each for `tokens` at least if it is that long. Of prepared data, its validation text."""
    for source in sources:
        if data := in_own_ids(source, tokenizer):
            yield from (_without_begin(ids, tokenizer) for ids in data.val.documents())
            continue
        for document in corpus.read_items(*_files(source, reading), markers_of(tokenizer)):
            yield _encode(next(_cut_text(document, _LONGEST_TOKEN * tokens)), tokenizer)


def shuffled(
    sources: Sequence[Location], reading: Reading, tokenizer: Tokenizer, context: int, tokens: int, seed: int
) -> Iterator[Tokens]:
    """Passages of about `context` tokens, drawn evenly from the whole of the sources: `tokens`, or all there are."""
    if len(sources) == 1 and (data := in_own_ids(sources[0], tokenizer)):
        return (_without_begin(ids, tokenizer) for ids in _as_training_saw(data, context, tokens, seed))
    chance, length = random.Random(seed), context * (1 if tokenizer.kind == "char" else _USUAL_TOKEN)
    passages = chain.from_iterable(
        _passages(*_files(source, reading), markers_of(tokenizer), length, chance) for source in sources
    )
    return (_encode(passage, tokenizer) for passage in _draw(passages, _LONGEST_TOKEN * tokens, chance))


def in_own_ids(source: Location, tokenizer: Tokenizer) -> Dataset | None:
    """The source, if it is prepared data whose ids mean the same to this tokenizer."""
    if not (data := _prepared(source)) or data.tokenizer.vocab_size > tokenizer.vocab_size:
        return None
    ids = range(data.tokenizer.vocab_size)
    return data if all(data.tokenizer.spelling(i) == tokenizer.spelling(i) for i in ids) else None


def _prepared(source: Location) -> Dataset | None:
    return Dataset(source) if isinstance(source, Path) and is_prepared(source) else None


def _as_training_saw(data: Dataset, context: int, tokens: int, seed: int) -> Iterable[Tokens]:
    if len(data.train) <= 2 * context:
        return [data.train.read(0, len(data.train))]
    count = min(-(-tokens // (context - 1)), len(data.train) // context - 1)
    return Sampler(data.train, context, seed, data.mixture).windows(0, count)[:, :-1]


def _files(source: Location, reading: Reading) -> tuple[list[SourceFile], Reading]:
    """Prepared data stands for the documents and examples that it kept."""
    if data := _prepared(source):
        source = data.listing(KEPT)
    files = corpus.find_files([source])
    return files, Origin(corpus.shown(source), files).reading(reading)


def _passages(
    files: list[SourceFile], reading: Reading, markers: Markers, length: int, chance: random.Random
) -> Iterator[str | Example]:
    """Of a source that is too large to read through, the starts of some of its files."""
    parts = [files]
    if sum(file.size or _MOST_READ for file in files if not file.left_out) > _MOST_READ:
        files = [file for file in files if not file.left_out]
        count = min(len(files), _MOST_READ // _LEAST_READ)
        files = chance.sample(files, len(files))
        parts = [files[first::count] for first in range(count)]
    for part in parts:
        left = _MOST_READ // len(parts)
        for passage in chain.from_iterable(
            _cut_text(each, length) for each in corpus.read_items(part, reading, markers)
        ):
            yield passage
            if (left := left - _size(passage)) <= 0:
                break


def _cut_text(document: Document, length: int) -> Iterator[str | Example]:
    """A chat stays whole."""
    return iter([document]) if isinstance(document, Example) else _cut(document, length)


def _cut(blocks: Iterable[str], length: int) -> Iterator[str]:
    """Before a space, where there is one in a passage's second half."""
    text = ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > length:
            space = text.rfind(" ", at + (length + 1) // 2, at + length + 1)
            yield text[at : (at := space if space > at else at + length)]
        text = text[at:]
    yield text


def _draw(passages: Iterable[str | Example], characters: int, chance: random.Random) -> list[str | Example]:
    """Each gets a random rank, and only the first are held. So the draw is even, in one pass and in little memory."""
    held, total = list[tuple[float, int, str | Example]](), 0
    for number, passage in enumerate(passages):
        heapq.heappush(held, (chance.random(), number, passage))
        total += _size(passage)
        while total - _size(held[0][2]) >= characters:
            total -= _size(heapq.heappop(held)[2])
    return [passage for *_, passage in sorted(held, reverse=True)]


def _size(passage: str | Example) -> int:
    return len(passage) if isinstance(passage, str) else sum(map(len, passage.texts()))


def _encode(passage: str | Example, tokenizer: Tokenizer) -> Tokens:
    """A chat goes through the model's template, if it has one."""
    if isinstance(passage, str):
        return tokenizer.encode_array(passage)
    try:
        if passage.plain or not tokenizer.chat_template:
            return tokenizer.encode_array(("" if passage.plain else "\n").join(passage.texts()))
        return _without_begin(
            np.array(tokenizer.encode_chat(passage.messages, False, passage.tools or None)), tokenizer
        )
    except StokerError as error:
        raise StokerError(f"{passage.where}: {error}") from None


def _without_begin(ids: Tokens, tokenizer: Tokenizer) -> Tokens:
    """Each window gets its own."""
    return ids[1:] if len(ids) and ids[0] == tokenizer.begin_id else ids
