"""Decode tokens as they are generated."""

from collections.abc import Sequence

from stoker.tokenizer.codec import Tokenizer

_LONG_RUN = 16  # tokens held back; a character is at most 4


class StreamDecoder:
    """Decodes one token at a time, holding back the bytes of a character that is not complete."""

    __slots__ = ("_held", "_seen", "_settled", "_texts", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        # Some decoders treat the first token specially, so a few earlier ones stay in view.
        self._tokenizer, self._texts, self._seen = tokenizer, tokenizer.whole_texts, list(before[-8:])
        # A run of fallback bytes that begins inside a character would be unreadable to its end.
        while self._seen and 0x80 <= (tokenizer.fallback_byte(self._seen[0]) or 0) < 0xC0:
            del self._seen[0]
        self._held: list[int] = []
        self._settled = bool(self._seen and self._texts[self._seen[-1]])  # past the start, with nothing held back

    def push(self, token: int) -> str:
        if self._settled and (text := self._texts[token]):
            self._seen = [token]
            return text
        self._settled = False
        if self._held and not self._tokenizer.spelling(token):
            return ""  # an id beyond the vocabulary adds nothing
        self._held.append(token)
        if len(self._held) > _LONG_RUN and self._still_invalid(token):
            return ""
        text = self.rest()
        if text.endswith("\ufffd"):
            return ""
        self._seen, self._held, self._settled = self._held, [], bool(text)
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        if not self._held:
            return ""
        return self._tokenizer.decode(self._seen + self._held)[len(self._tokenizer.decode(self._seen)) :]

    def _still_invalid(self, token: int) -> bool:
        """Judged from the end of the run, since decoding all of it for each token would be quadratic."""
        if self._tokenizer.fallback_byte(token) is not None:
            return True  # one bad byte spoils a whole run of these
        return self._tokenizer.decode(self._held[-4:]).endswith("\ufffd")
