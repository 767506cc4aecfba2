"""Text to token ids and back."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import NDArray

from stoker.errors import StokerError

# Llama 3's rule for cutting text into words before BPE. llama.cpp knows it as "llama-bpe".
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Byte-level vocabularies spell each byte as a visible character: itself, or else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNSPELL = {0x100 + i: byte for i, byte in enumerate(b for b in range(256) if b not in _VISIBLE)}


def _token_bytes(spelling: str) -> bytes:
    return spelling.translate(_UNSPELL).encode("latin-1")


class Tokenizer:
    """A Hugging Face `tokenizer.json`, with faster encoders for the two kinds that Stoker trains.

    Encoding adds no special token, and text that spells one stays text. `begin_id` opens every
    document and `end_id` stops generation; a model trained on one long text has no `begin_id`.
    """

    def __init__(self, definition: str, begin_id: int | None = None, end_id: int | None = None) -> None:
        self.definition, self.begin_id, self.end_id = definition, begin_id, end_id
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.encode_special_tokens = True  # the file does not store this
        self._backend.no_truncation()
        self._backend.no_padding()
        self._parts: dict[str, Any] = json.loads(self._backend.to_str())
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.kind = self._recognise()

    def _recognise(self) -> str:
        """'char' or 'bpe' if Stoker could have trained this tokenizer, and otherwise 'other'."""
        parts, model = self._parts, self._parts["model"]
        if model["type"] != "BPE" or parts["normalizer"] or not all(t["special"] for t in parts["added_tokens"]):
            return "other"
        if not model["merges"] and parts["decoder"] == {"type": "Fuse"} and not parts["pre_tokenizer"]:
            return "char"
        steps = (parts["pre_tokenizer"] or {}).get("pretokenizers", [])
        ours = [step.get("pattern") or step["type"] for step in steps] == [
            {"Regex": WORD_PATTERN},
            "ByteLevel",
        ]
        return "bpe" if ours and model["ignore_merges"] else "other"

    @cached_property
    def _plain_vocab(self) -> dict[str, int]:
        special = {token["id"] for token in self._parts["added_tokens"]}
        return {token: i for token, i in self._parts["model"]["vocab"].items() if i not in special}

    @cached_property
    def _fast_bpe(self) -> tiktoken.Encoding:
        ranks = {_token_bytes(token): i for token, i in self._plain_vocab.items()}
        return tiktoken.Encoding("stoker", pat_str=WORD_PATTERN, mergeable_ranks=ranks, special_tokens={})

    @cached_property
    def _char_ids(self) -> NDArray[np.int32]:
        table = np.full(0x110000, -1, np.int32)
        table[[ord(char) for char in self._plain_vocab]] = list(self._plain_vocab.values())
        return table

    @cached_property
    def prompt_prefix(self) -> list[int]:
        """The begin token, if the tokenizer's own file puts it before every text, as Llama's does."""
        return [token for token in self._backend.encode("").ids[:1] if token == self.begin_id]

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> NDArray[np.uint32]:
        try:
            points = text.encode("utf-32-le" if self.kind == "char" else "utf-8")
        except UnicodeEncodeError as error:
            raise StokerError(f"The text is not valid Unicode at character {error.start + 1}.") from None
        if self.kind == "char":
            return self._encode_chars(np.frombuffer(points, "<u4"))
        # tiktoken's regex engine overflows its stack on a run of about a million blanks.
        if self.kind == "bpe" and not any(text[i : i + 2**16].isspace() for i in range(2**16, len(text), 2**16)):
            return self._fast_bpe.encode_to_numpy(text, disallowed_special=())
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.uint32)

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

    def spelling(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def byte_length(self, token: int) -> int:
        """How many bytes of UTF-8 a token stands for. It may be part of a character."""
        return len(self.spelling(token) if self.kind == "bpe" else self.decode([token]).encode())


class StreamDecoder:
    """Decodes one token at a time, holding back the bytes of a character that is not complete."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        # Some decoders treat the first token specially, so a few earlier ones stay in view.
        self._tokenizer, self._seen = tokenizer, list(before[-8:])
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
