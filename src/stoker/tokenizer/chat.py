"""Encode a chat through its template, so that only the template can write a control token.

The control tokens in the template's own text are marked before it runs. Messages go in untouched, so it may
trim, split and join them as it likes: whatever then spells a control token without a mark is text. Marks are
lone surrogates, which no valid message holds. The tags that a reply puts around its reasoning and its calls are
the model's to write, so they are marked too.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken

from stoker.errors import StokerError
from stoker.tokenizer.conventions import Conventions
from stoker.tokenizer.messages import Message, Tool, checked, checked_tools
from stoker.tokenizer.template import Template

OPEN, CLOSE = "\ud800", "\ud801"
MARKED = re.compile(f"{OPEN}([^{OPEN}]*?){CLOSE}")
REPLY_TAG = re.compile("</?(?:think|tool_call)>")
_BRACKETED = re.compile(r"(?!</?\w+>)[<\[].+[>\]]")  # as <|call|> and [TOOL_CALLS] are, but no plain XML tag
_HIDDEN = 0xDC00  # plus a byte of UTF-8
_HIDDEN_RUN = re.compile("[\udc00-\udcff]+")
_VISIBLE = re.compile(rf'([\s"\\\x00-\x1f]+|{OPEN}[^{OPEN}]*?{CLOSE})')


class ChatEncoder:
    """It does not change once built, so threads may share it. The `reserved` ids count as special."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        source: str,
        named_tokens: Mapping[str, str],
        reserved: Collection[int | None],
        stop_ids: Collection[int],
        encode_text: Callable[[str], object],
    ) -> None:
        self._encode_text = encode_text
        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.conventions = Conventions(Template(source, named_tokens))
        # An added token that the template writes around turns is a control token, special or not.
        frame, tool_frame = self.conventions.frame(), self.conventions.tool_frame()
        controls = {
            i: token
            for i, token in added.items()
            if token.special
            or i in reserved
            or (token.content.strip() and token.content in frame)
            or (token.content in tool_frame and _BRACKETED.fullmatch(token.content))
        }
        self.stops = {backend.id_to_token(i) for i in stop_ids}
        self.control_ids = {token.content: i for i, token in controls.items()}
        self.spelt = _any_of(self.control_ids)
        self.strips_blanks = any(token.lstrip or token.rstrip for token in controls.values())
        self._template = Template(source, named_tokens, self.mark)
        respellings = _respellings(backend, controls)
        # A stop token may be an ordinary word of the vocabulary. Nothing marks it, but it can come with a mark.
        controls |= {i: AddedToken(word) for i in stop_ids if i not in added and (word := backend.id_to_token(i))}

        # A copy of the tokenizer, on the same model, knows the control tokens only by aliases that nobody can guess.
        # The library then treats the text around them, with its prefix spaces and stripping, as it always does.
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"\U0010fffc{secret}{i}\U0010fffc" for i, token in controls.items()}
        copies = {i: token for i, token in added.items() if i not in controls} | {
            i: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for i, token in controls.items()
        }
        self._aliased = tokenizers.Tokenizer(backend.model)
        self._aliased.normalizer, self._aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._aliased.add_tokens(list(copies.values()))
        self._ids = respellings | {self._aliased.token_to_id(t.content): [i] for i, t in copies.items()}

    def encode(self, messages: Sequence[Mapping[str, Any]], reply: bool, tools: Sequence[Tool] | None) -> list[int]:
        adapted, schemas = self.adapt(messages, tools)
        if not (ids := self.ids(self.render(adapted, reply, schemas))):
            raise StokerError("The chat template wrote nothing for these messages.")
        return ids

    def text(self, messages: Sequence[Mapping[str, Any]], reply: bool, tools: Sequence[Tool] | None) -> str:
        adapted, schemas = self.adapt(messages, tools)
        return _without_marks(self.render(adapted, reply, schemas))

    def adapt(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool] | None = None
    ) -> tuple[list[Message], list[Tool] | None]:
        """The same messages and tools, checked, and with the keys that this template reads."""
        adapted = self.conventions.adapt(checked(messages, self.conventions.roles))
        for message in adapted:
            if message["role"] == "assistant" and message["content"]:
                message["content"] = self.mark_tags(message["content"])
        return adapted, self.conventions.adapt_tools(checked_tools(tools))

    def render(self, messages: list[Message], reply: bool, tools: list[Tool] | None = None, **variables: Any) -> str:
        """The marked text of what `adapt` gave."""
        messages = self.conventions.place_system(messages)
        try:
            text = self._template.render(messages, reply, tools, **variables)
            if not (unmarked := self._unmarked(text)):
                return text
            # Either a message spells a control token, or the template builds one, as in '<|' + role + '|>'.
            # With the messages hidden, only the second kind is left.
            hidden = [self._hidden_message(message) for message in messages]
            blind = self._template.render(hidden, reply, self._hidden_spellings(tools), **variables)
        except StokerError as error:  # a template's complaint may quote marked or hidden text
            raise StokerError(_show(_without_marks(str(error)))) from None
        if not (built := self._unmarked(blind)):
            return text
        return self.mark(text) if built == unmarked else _show(self.mark(blind))

    def ids(self, text: str) -> list[int]:
        """Of marked text."""
        aliased = _without_marks(MARKED.sub(lambda mark: self._aliases.get(mark[1], mark[1]), text))
        try:
            (encoding,) = self._aliased.encode_batch_fast([aliased])  # unlike `encode`, this lets other threads run
        except Exception as error:  # tokenizers raises nothing narrower
            self._encode_text(_without_marks(MARKED.sub("", text)))  # which may know the cause better
            raise StokerError(f"The tokenizer cannot encode this chat: {error}.") from None
        return [token for found in encoding.ids for token in self._ids.get(found, (found,))]

    def mark(self, text: str) -> str:
        stretches = MARKED.split(text)  # the odd ones are marked already
        return "".join(
            OPEN + stretch + CLOSE if i % 2 else self.spelt.sub(f"{OPEN}\\g<0>{CLOSE}", stretch)
            for i, stretch in enumerate(stretches)
        )

    def mark_tags(self, text: str) -> str:
        return REPLY_TAG.sub(lambda tag: self.mark(tag[0]), text)

    def _unmarked(self, text: str) -> list[str]:
        return self.spelt.findall(MARKED.sub(OPEN, text))

    def _hidden_message(self, message: Message) -> Message:
        hidden: Message = self._hidden_spellings(message)
        if message["content"]:
            hidden["content"] = _hide(message["content"])
        return hidden | {"role": message["role"]}

    def _hidden_spellings(self, value: Any) -> Any:
        """Templates look at the words of schemas and calls, so only strings that spell a control token are hidden."""
        if isinstance(value, dict):
            return {self._hidden_spellings(key): self._hidden_spellings(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden_spellings(item) for item in value]
        return _hide(value) if isinstance(value, str) and self.spelt.search(value) else value


def _respellings(backend: tokenizers.Tokenizer, controls: Mapping[int, AddedToken]) -> dict[int, list[int]]:
    """Each control token that the model itself can find in text, as a unigram one does, in single characters."""
    model, respelt = backend.model, {}
    for i, token in controls.items():
        if model.token_to_id(token.content) == i and token.content != getattr(model, "unk_token", None):
            try:
                if [found.id for found in model.tokenize(token.content)] == [i] != [_unknown_id(model)]:
                    respelt[i] = [found.id for char in token.content for found in model.tokenize(char)]
            except Exception:  # a character outside the vocabulary, so no text can spell the token
                continue
    return respelt


def _unknown_id(model: tokenizers.models.Model) -> int | None:
    return next((found.id for found in model.tokenize("\U0010fffc")), None)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _without_marks(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")


def _hide(text: str) -> str:
    """Blanks stay, for a template that trims, and so do a reply's tags and what JSON escapes."""
    return "".join(
        stretch if i % 2 else "".join(chr(_HIDDEN + byte) for byte in stretch.encode())
        for i, stretch in enumerate(_VISIBLE.split(text))
    )


def _show(text: str) -> str:
    return _HIDDEN_RUN.sub(lambda run: bytes(ord(c) - _HIDDEN for c in run[0]).decode(errors="replace"), text)
