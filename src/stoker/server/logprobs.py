"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from stoker.engine import Logprob
from stoker.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class _Spelling(NamedTuple):
    text: str
    data: list[int]
    width: int  # the characters that begin in the token


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spell = cache(self._spelling)

    def for_chat(self, scores: Sequence[Logprob]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelling = self._spell(token)
            return {"token": spelling.text, "logprob": max(_FLOOR, logprob), "bytes": spelling.data}

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scores: Sequence[Logprob], offsets: list[int], first: int | None) -> dict[str, Any]:
        """`first` is the first token of an echoed prompt, which nothing predicts."""
        unscored = [] if first is None else [None]
        tokens = ([] if first is None else [first]) + [score.token for score in scores]
        return {
            "tokens": [self._spell(token).text for token in tokens],
            "token_logprobs": [*unscored, *(max(_FLOOR, score.logprob) for score in scores)],
            "top_logprobs": [*unscored, *map(self._alternatives, scores)],
            "text_offset": offsets,
        }

    def offsets(self, tokens: Sequence[int], start: int) -> list[int]:
        """Where each token begins, in characters, and then where the last one ends."""
        return list(accumulate((self._spell(token).width for token in tokens), initial=start))

    def prompt_offsets(self, ids: Sequence[int], text: str) -> list[int]:
        """Counted back from the end, since a begin token or a space that the tokenizer added is not in the text."""
        *starts, end = self.offsets(ids, 0)
        return [max(0, start + len(text) - end) for start in starts]

    def _alternatives(self, score: Logprob) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            found.setdefault(self._spell(token).text, max(_FLOOR, logprob))  # two tokens may share a spelling
        return found

    def _spelling(self, token: int) -> _Spelling:
        data = self._tokenizer.token_bytes(token)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return _Spelling(text, list(data), sum(byte & 0xC0 != 0x80 for byte in data))
