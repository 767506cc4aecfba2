"""Text to token ids and back."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from stoker.errors import StokerError
from stoker.tokenizer.definition import FALLBACK_TOKENS, Parts, decodes_by_token, kind_of, steps, unspell, word_rule
from stoker.tokenizer.messages import TRANSCRIPT_STOPS, Tool, checked, transcript

if TYPE_CHECKING:
    from stoker.tokenizer.chat import ChatEncoder
    from stoker.tokenizer.fast_bpe import FastEncoder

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
    `stop_ids` has `end_id` and every other id that stops it. `named_tokens` are the spellings that a
    `chat_template` knows as `bos_token` and so on. Threads may share a tokenizer.
    """

    def __init__(
        self,
        definition: str,
        begin_id: int | None = None,
        end_id: int | None = None,
        *,
        stop_ids: Iterable[int] = (),
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.definition, self.begin_id, self.end_id = definition, begin_id, end_id
        self.stop_ids = frozenset(token for token in (end_id, *stop_ids) if token is not None)
        self.chat_template, self.named_tokens = chat_template, dict(named_tokens or {})
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.encode_special_tokens = True  # the file does not store this
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        parts = self.parts()
        self.kind, self._word_rule = kind_of(parts), word_rule(parts)
        self._decoders = {step["type"] for step in steps(parts["decoder"])}
        self._workload = 0
        self.whole_texts: Mapping[int, str] = _WholeTexts(self, decodes_by_token(parts))

    def changed(self, **changes: Any) -> "Tokenizer":
        """A copy, with these of the arguments that made it replaced."""
        names = ("definition", "begin_id", "end_id", "stop_ids", "chat_template", "named_tokens")
        return Tokenizer(**{name: getattr(self, name) for name in names} | changes)

    def parts(self) -> Parts:
        """A new copy of the definition, parsed, with every default filled in."""
        return json.loads(self._backend.to_str())

    @property
    def has_compiled_encoder(self) -> bool:
        """Such a tokenizer does nothing to the start of a text, so the stretches of a chat can be encoded apart."""
        return self._word_rule is not None

    @cached_property
    def _fast(self) -> "FastEncoder":
        from stoker.tokenizer.fast_bpe import FastEncoder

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

    def with_prompt_prefix(self) -> "Tokenizer":
        """A copy whose file puts the begin token, if it has one, before every text."""
        if self.begin_id is None or self.prompt_prefix:
            return self
        backend = tokenizers.Tokenizer.from_str(self.definition)
        token = [{"id": "begin", "ids": [self.begin_id], "tokens": [backend.id_to_token(self.begin_id)]}]
        backend.post_processor = tokenizers.processors.TemplateProcessing("begin $A", "begin $A begin:1 $B:1", token)
        return self.changed(definition=backend.to_str())

    def without_prompt_prefix(self) -> "Tokenizer":
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.post_processor = None
        return self.changed(definition=backend.to_str())

    def opening(self) -> list[int]:
        """What stands in for an empty prompt: the start of a document, or else of a line."""
        if self.begin_id is not None:
            return [self.begin_id]
        try:
            return self.encode("\n")
        except StokerError:  # a text of characters may have no line feed
            return [0]

    def expect(self, characters: int) -> None:
        """Says that this much text is coming, so that a faster encoder is loaded at once if it will pay."""
        self._workload += characters

    def encode(self, text: str) -> list[int]:
        """For prompts. They do not add up to a workload, or a server would one day pause to load an encoder."""
        return self._encode(text, False, self._workload + len(text)).tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """What a model is given to continue `text`."""
        return [*self.prompt_prefix, *self.encode(text)] or self.opening()

    def encode_array(self, text: str, continues: bool = False) -> NDArray[np.uint32]:
        """With `continues`, `text` follows a line feed or begins with a space, inside a document."""
        self.expect(len(text))
        return self._encode(text, continues, self._workload)

    def _encode(self, text: str, continues: bool, workload: int) -> NDArray[np.uint32]:
        try:
            data = text.encode("utf-32-le" if self.kind == "char" else "utf-8")
        except UnicodeEncodeError as error:
            raise StokerError(f"The text is not valid Unicode at character {error.start + 1}.") from None
        if self.kind == "char":
            return self._encode_chars(np.frombuffer(data, "<u4"))
        if self._word_rule and workload > _FAST_AFTER:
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
        if continues and not self._word_rule:
            return continuation_ids(self._library_ids, text)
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

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], reply: bool = True, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        """The ids of a whole chat, begin token included. With `reply`, they end where the assistant's turn starts."""
        if self.chat_template is not None:
            return self.chat_encoder.encode(messages, reply, tools)
        begin = [] if self.begin_id is None else [self.begin_id]
        return begin + self.encode(transcript(checked(messages), reply, tools))

    def encode_with_tools(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> list[int]:
        """A prompt for a model whose template stays as it is, and so has to have a place for the tools."""
        ids = self.encode_chat(messages, tools=tools or None)
        if tools and ids == self.encode_chat(messages):
            raise StokerError(
                "The model's chat template has no place for tools. Fine-tune it on chats with tools first, or leave "
                "them out with --ignore-field tools."
            )
        return ids

    def chat_text(
        self, messages: Sequence[Mapping[str, Any]], reply: bool = True, tools: Sequence[Tool] | None = None
    ) -> str:
        """What `encode_chat` encodes. Unlike its ids, it cannot tell a control token from text that spells one."""
        if self.chat_template is not None:
            return self.chat_encoder.text(messages, reply, tools)
        begin = "" if self.begin_id is None else self.spelling(self.begin_id)
        return begin + transcript(checked(messages), reply, tools)

    @property
    def chat_stops(self) -> tuple[str, ...]:
        """The strings that end a reply in a transcript. With a template, `stop_ids` do that."""
        return TRANSCRIPT_STOPS if self.chat_template is None else ()

    def with_chat_template(self, source: str) -> "Tokenizer":
        """A copy with this Jinja text as its template, which is checked now."""
        changed = copy.copy(self)
        changed.chat_template = source.removeprefix("\ufeff")
        changed.chat_encoder = changed._compile_chat()
        return changed

    @cached_property
    def chat_encoder(self) -> "ChatEncoder":
        """Built at the first chat, so that a model whose template is broken still completes text."""
        return self._compile_chat()

    @property
    def template_tokens(self) -> dict[str, str]:
        """What a template reads as `bos_token` and so on."""
        usual = {"bos_token": self.begin_id, "eos_token": self.end_id}
        return self.named_tokens or {name: self.spelling(i) for name, i in usual.items() if i is not None}

    def _compile_chat(self) -> "ChatEncoder":
        from stoker.tokenizer.chat import ChatEncoder

        assert self.chat_template is not None
        named = self.template_tokens
        reserved = self.stop_ids | {self._backend.token_to_id(token) for token in named.values()}
        return ChatEncoder(self._backend, self.chat_template, named, reserved, self.stop_ids, self.encode)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self._backend.get_added_tokens_decoder().items() if token.special)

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

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token stands for inside a text. It may be part of a character."""
        if (byte := self.fallback_byte(token)) is not None:
            return bytes([byte])
        if "ByteLevel" in self._decoders and (data := unspell(self.spelling(token))):
            return data
        return self.decode([token, token]).encode()[len(self.decode([token]).encode()) :]

    def byte_length(self, token: int, first: bool = False) -> int:
        """How many bytes a token stands for. The `first` of a text does not count a space that was put before it."""
        if first and "ByteLevel" not in self._decoders and self.fallback_byte(token) is None:
            return len(self.decode([token]).encode())
        return len(self.token_bytes(token))


def continuation_ids(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Whatever a tokenizer does to the start of a text, it does to an anchor, whose ids are then dropped."""
    for anchor in [_ANCHOR] if text.startswith(" ") else [_ANCHOR + "\n", _ANCHOR]:
        lead, ids = encode(anchor), encode(anchor + text)
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
    return encode(text)


class _WholeTexts(dict[int, str]):
    """What each token adds to a text under way, or "" if that depends on its neighbours. It fills as it is read."""

    def __init__(self, tokenizer: Tokenizer, predictable: bool) -> None:
        self._tokenizer, self._predictable = tokenizer, predictable

    def __missing__(self, token: int) -> str:
        whole = self._predictable and self._tokenizer.fallback_byte(token) is None
        text = self._tokenizer.token_bytes(token).decode(errors="replace") if whole else ""
        self[token] = "" if "\ufffd" in text else text
        return self[token]
