"""Encode a chat through its template, so that only the template can write a control token.

The control tokens in the template's own text are marked before it runs. Messages go in untouched, so it may
trim, split and join them as it likes: whatever then spells a control token without a mark is text. Marks are
lone surrogates, which no valid message holds.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tokenizers
from tokenizers import AddedToken

from stoker.errors import StokerError
from stoker.tokenizer.messages import Message, checked
from stoker.tokenizer.template import Template

_OPEN, _CLOSE = "\ud800", "\ud801"
_MARKED = re.compile(f"{_OPEN}([^{_OPEN}]*?){_CLOSE}")
_HIDDEN = 0xDC00  # plus a byte of UTF-8
_HIDDEN_RUN = re.compile("[\udc00-\udcff]+")


class ChatEncoder:
    """It does not change once built, so threads may share it. The `reserved` ids count as special."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        source: str,
        named_tokens: Mapping[str, str],
        reserved: Collection[int | None],
        encode_text: Callable[[str], object],
    ) -> None:
        self._encode_text = encode_text
        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        frame = _frame(Template(source, named_tokens))
        controls = {
            i: token
            for i, token in added.items()
            if token.special or i in reserved or (token.content.strip() and token.content in frame)
        }
        self._spelt = _any_of(token.content for token in controls.values())
        self._template = Template(source, named_tokens, self._mark)

        # A twin of the tokenizer, on the same model, knows the control tokens only by aliases that nobody can guess.
        # The library then treats the text around them, with its prefix spaces and stripping, as it always does.
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"\U0010fffc{secret}{i}\U0010fffc" for i, token in controls.items()}
        twins = {i: token for i, token in added.items() if i not in controls} | {
            i: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for i, token in controls.items()
        }
        self._twin = tokenizers.Tokenizer(backend.model)
        self._twin.normalizer, self._twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._twin.add_tokens(list(twins.values()))
        self._ids = _respellings(backend, controls) | {self._twin.token_to_id(t.content): [i] for i, t in twins.items()}

    def encode(self, messages: Sequence[Mapping[str, str]], reply: bool) -> list[int]:
        try:
            text = self._render(checked(messages, self._template.roles), reply)
        except StokerError as error:  # a template's complaint may quote marked or hidden text
            raise StokerError(_show(_without_marks(str(error)))) from None
        aliased = _without_marks(_MARKED.sub(lambda mark: self._aliases.get(mark[1], mark[1]), text))
        try:
            (encoding,) = self._twin.encode_batch_fast([aliased])  # unlike `encode`, this lets other threads run
        except Exception as error:  # tokenizers raises nothing narrower
            self._encode_text(_without_marks(_MARKED.sub("", text)))  # which may know the cause better
            raise StokerError(f"The tokenizer cannot encode this chat: {error}.") from None
        if not len(encoding):
            raise StokerError("The chat template wrote nothing for these messages.")
        return [token for found in encoding.ids for token in self._ids.get(found, (found,))]

    def _render(self, messages: list[Message], reply: bool) -> str:
        text = self._template.render(messages, reply)
        if not (unmarked := self._unmarked(text)):
            return text
        # Either a message spells a control token, or the template builds one, as in '<|' + role + '|>'.
        # With the messages hidden, only the second kind is left.
        hidden = [{key: value if key == "role" else _hide(value) for key, value in m.items()} for m in messages]
        blind = self._template.render(hidden, reply)
        if not (built := self._unmarked(blind)):
            return text
        return self._mark(text) if built == unmarked else _show(self._mark(blind))

    def _mark(self, text: str) -> str:
        stretches = _MARKED.split(text)  # the odd ones are marked already
        return "".join(
            _OPEN + stretch + _CLOSE if i % 2 else self._spelt.sub(f"{_OPEN}\\g<0>{_CLOSE}", stretch)
            for i, stretch in enumerate(stretches)
        )

    def _unmarked(self, text: str) -> list[str]:
        return self._spelt.findall(_MARKED.sub(_OPEN, text))


def _frame(template: Template) -> str:
    """What a template writes around ordinary turns. An added token in it is a control token, special or not."""
    frame = ""
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]):
        try:
            frame += template.render([{"role": role, "content": "."} for role in roles], reply=False)
        except StokerError:
            continue
    return frame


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
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def _hide(text: str) -> str:
    """Blanks stay, for a template that trims."""
    return text.translate({ord(c): "".join(chr(_HIDDEN + b) for b in c.encode()) for c in set(text) if not c.isspace()})


def _show(text: str) -> str:
    return _HIDDEN_RUN.sub(lambda run: bytes(ord(c) - _HIDDEN for c in run[0]).decode(errors="replace"), text)
