"""Text to token ids and back."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from numpy.typing import NDArray

from stoker.errors import StokerError
from stoker.tokenizer.definition import FALLBACK_TOKENS, Parts, kind_of, steps, unspell, word_rule

if TYPE_CHECKING:
    from stoker.tokenizer.fast import FastEncoder

_FAST_AFTER = 2**18  # characters: the library encodes fewer in the time that the compiled encoder takes to load
_PIECE = 2**16  # characters for each call of the library, which needs hundreds of bytes for each
_EDGE = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)|(?<=[。，、])(?=\w)")
_AROUND_EDGE = 256
_ANCHOR = "\U0010fffd"  # a private character, which no vocabulary joins to its neighbour
_FALLBACK_BYTE = {spelling: byte for byte, spelling in enumerate(FALLBACK_TOKENS)}


class Tokenizer:
    """A Hugging Face `tokenizer.json`, with faster encoders for the kinds that Stoker trains and for GPT-2's.

    Encoding adds no special token, and text that spells one stays text. `begin_id` opens every
    document and `end_id` stops generation; a model trained on one long text has no `begin_id`.
    """

    def __init__(self, definition: str, begin_id: int | None = None, end_id: int | None = None) -> None:
        self.definition, self.begin_id, self.end_id = definition, begin_id, end_id
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.encode_special_tokens = True  # the file does not store this
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        parts = self.parts()
        self.kind, self._word_rule = kind_of(parts), word_rule(parts)
        self._decoders = {step["type"] for step in steps(parts["decoder"])}
        self._workload = 0

    def parts(self) -> Parts:
        """A new copy of the definition, parsed, with every default filled in."""
        return json.loads(self._backend.to_str())

    @cached_property
    def _fast(self) -> "FastEncoder":
        from stoker.tokenizer.fast import FastEncoder

        assert self._word_rule
        return FastEncoder(self.parts()["model"], self._word_rule, self._backend.model)

    @cached_property
    def _char_ids(self) -> NDArray[np.int32]:
        vocab = {char: i for char, i in self._backend.get_vocab(with_added_tokens=False).items() if len(char) == 1}
        table = np.full(0x110000, -1, np.int32)
        table[[ord(char) for char in vocab]] = list(vocab.values())
        return table

    @cached_property
    def prompt_prefix(self) -> list[int]:
        """The begin token, if the tokenizer's own file puts it before every text, as Llama's does."""
        return [token for token in self._backend.encode("").ids[:1] if token == self.begin_id]

    def expect(self, characters: int) -> None:
        """Says that this much text is coming, so that a faster encoder is loaded at once if it will pay."""
        self._workload += characters

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_array(self, text: str, continues: bool = False) -> NDArray[np.uint32]:
        """With `continues`, `text` follows a line feed or begins with a space, inside a document."""
        try:
            data = text.encode("utf-32-le" if self.kind == "char" else "utf-8")
        except UnicodeEncodeError as error:
            raise StokerError(f"The text is not valid Unicode at character {error.start + 1}.") from None
        if self.kind == "char":
            return self._encode_chars(np.frombuffer(data, "<u4"))
        self.expect(len(text))
        if self._word_rule and self._workload > _FAST_AFTER:
            return self._fast.encode(data)
        pieces = (self._encode_piece(piece, continues or i > 0) for i, piece in enumerate(self._pieces(text)))
        return np.concatenate([np.array(ids, np.uint32) for ids in pieces])

    def _pieces(self, text: str) -> Iterator[str]:
        """Cuts long text, only where that leaves the ids around the cut as they were."""
        start, earliest = 0, _PIECE
        while edge := _EDGE.search(text, earliest):
            at = edge.start()
            left, right = text[at - _AROUND_EDGE : at], text[at : at + _AROUND_EDGE]
            if self._library_ids(left) + self._encode_piece(right, True) == self._library_ids(left + right):
                yield text[start:at]
                start, earliest = at, at + _PIECE
            else:
                earliest = at + 16 * _AROUND_EDGE
        yield text[start:]

    def _encode_piece(self, text: str, continues: bool) -> list[int]:
        # Whatever a tokenizer does to the start of a text, it does to the anchor, whose ids are then dropped.
        if continues and not self._word_rule:
            for anchor in [_ANCHOR] if text.startswith(" ") else [_ANCHOR + "\n", _ANCHOR]:
                lead, ids = self._library_ids(anchor), self._library_ids(anchor + text)
                if ids[: len(lead)] == lead:
                    return ids[len(lead) :]
        return self._library_ids(text)

    def _library_ids(self, text: str) -> list[int]:
        try:
            return self._backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # tokenizers raises nothing narrower
            raise StokerError(f"The tokenizer cannot encode this text: {error}. Use one with byte fallback.") from None

    def _encode_chars(self, points: NDArray[np.uint32]) -> NDArray[np.uint32]:
        ids = self._char_ids[points]
        if len(unknown := np.unique(points[ids < 0])):
            shown = ", ".join(repr(chr(point)) for point in unknown[:10]) + (", ..." if len(unknown) > 10 else "")
            raise StokerError(
                f"These characters are not in the model's vocabulary: {shown}. A character model knows only "
                "those of its training text. Leave them out, or train with --tokenizer bpe."
            )
        return ids.astype(np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def round_trips(self, text: str) -> bool:
        """Whether decoding the ids of `text` gives it back exactly."""
        try:
            return self.decode(self.encode(text)) == text
        except StokerError:
            return False

    def spelling(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def fallback_byte(self, token: int) -> int | None:
        """The byte that a token such as <0xE2> stands for."""
        return _FALLBACK_BYTE.get(self.spelling(token)) if "ByteFallback" in self._decoders else None

    def byte_length(self, token: int, first: bool = False) -> int:
        """How many bytes of UTF-8 a token stands for. It may be part of a character.

        The `first` token of a text does not count a space that the tokenizer put before it.
        """
        if self.fallback_byte(token) is not None:
            return 1
        if "ByteLevel" in self._decoders and (data := unspell(self.spelling(token))):
            return len(data)
        alone = len(self.decode([token]).encode())
        return alone if first else len(self.decode([token, token]).encode()) - alone


class StreamDecoder:
    """Decodes one token at a time, holding back the bytes of a character that is not complete."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        # Some decoders treat the first token specially, so a few earlier ones stay in view.
        self._tokenizer, self._seen = tokenizer, list(before[-8:])
        # A run of fallback bytes that begins inside a character would be unreadable to its end.
        while self._seen and 0x80 <= (tokenizer.fallback_byte(self._seen[0]) or 0) < 0xC0:
            del self._seen[0]
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if text.endswith("\ufffd"):
            return ""
        self._seen, self._held = self._held, []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._tokenizer.decode(self._seen + self._held)[len(self._tokenizer.decode(self._seen)) :]
