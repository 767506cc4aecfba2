"""Turns the engine's deltas into OpenAI's JSON, whole or as server-sent events.

A whole response is written from each choice's deltas merged into one, so it cannot differ from the stream.
The JSON around a token is pieced together from strings, which takes a fifth of the time of `json.dumps`.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar, NamedTuple

from stoker.engine import Delta, Logprob
from stoker.server.requests import GenerationRequest
from stoker.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_FINISH_REASON_JSON = {None: "null", "stop": '"stop"', "length": '"length"'}


class _TokenText(NamedTuple):
    text: str
    data: list[int]
    width: int  # the characters that begin in the token


class LogprobWriter:
    """Writes log-probabilities in the shapes that chats and completions have."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_text = cache(self._decode_token)

    def for_chat(self, scores: Sequence[Logprob]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            decoded = self._token_text(token)
            return {"token": decoded.text, "logprob": max(_MIN_LOGPROB, logprob), "bytes": decoded.data}

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scores: Sequence[Logprob], offsets: list[int], first: int | None) -> dict[str, Any]:
        """`first` is the first token of an echoed prompt, which nothing predicts."""
        tokens = [score.token for score in scores]
        token_logprobs: list[float | None] = [max(_MIN_LOGPROB, score.logprob) for score in scores]
        top_logprobs: list[dict[str, float] | None] = [self._alternatives(score) for score in scores]
        if first is not None:
            tokens.insert(0, first)
            token_logprobs.insert(0, None)
            top_logprobs.insert(0, None)
        return {
            "tokens": [self._token_text(token).text for token in tokens],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def offsets(self, tokens: Sequence[int], start: int) -> list[int]:
        """Where each token begins, in characters, and then where the last one ends."""
        return list(accumulate((self._token_text(token).width for token in tokens), initial=start))

    def prompt_offsets(self, ids: Sequence[int], text: str) -> list[int]:
        """Counted back from the end, since a begin token or a space that the tokenizer added is not in the text."""
        *starts, end = self.offsets(ids, 0)
        return [max(0, start + len(text) - end) for start in starts]

    def _alternatives(self, score: Logprob) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            # Two tokens may have the same text.
            found.setdefault(self._token_text(token).text, max(_MIN_LOGPROB, logprob))
        return found

    def _decode_token(self, token: int) -> _TokenText:
        data = self._tokenizer.token_bytes(token)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        width = sum(byte & 0xC0 != 0x80 for byte in data)  # every byte but UTF-8's continuation bytes
        return _TokenText(text, list(data), width)


class ResponseWriter(ABC):
    """Writes the response to one request, and counts its tokens."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def __init__(self, request: GenerationRequest, model: str, logprobs: LogprobWriter) -> None:
        self._request, self._logprobs = request, logprobs
        self._started = [False] * request.choices
        self._generated, self._cached = 0, 0
        kind = self.chunk_object_name if request.stream else self.object_name
        fields = {"id": self.id_prefix + uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": model}
        self._head = _to_json(fields)[:-1] + ',"choices":['
        self._tail = '],"usage":null}' if request.include_usage else "]}"

    def event(self, choice: int, delta: Delta) -> str:
        return f"data: {self._head}{self._choice(choice, delta)}{self._tail}\n\n"

    def last_events(self) -> str:
        usage = f'data: {self._head}],"usage":{self._usage()}}}\n\n' if self._request.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def whole(self, deltas: Iterable[tuple[int, Delta]]) -> str:
        parts: list[list[Delta]] = [[] for _ in range(self._request.choices)]
        for choice, delta in deltas:
            parts[choice].append(delta)
        choices = ",".join(self._choice(choice, _merged(own)) for choice, own in enumerate(parts))
        return f'{self._head}{choices}],"usage":{self._usage()}}}'

    def _choice(self, choice: int, delta: Delta) -> str:
        first = not self._started[choice]
        if first:
            self._started[choice] = True
            if delta.index == 0:  # a prompt counts once, however many samples it has
                self._cached += delta.cached
        self._generated += len(delta.tokens)
        scores = _to_json(self._choice_logprobs(choice, delta, first)) if self._request.logprobs else "null"
        text = self._text(choice, delta, first)
        return f'{{"index":{choice},{text},"logprobs":{scores},"finish_reason":{_FINISH_REASON_JSON[delta.finish]}}}'

    def _usage(self) -> str:
        prompts = sum(len(prompt.ids) for prompt in self._request.prompts)
        return _to_json(
            {
                "prompt_tokens": prompts,
                "completion_tokens": self._generated,
                "total_tokens": prompts + self._generated,
                "prompt_tokens_details": {"cached_tokens": self._cached},
            }
        )

    @abstractmethod
    def _text(self, choice: int, delta: Delta, first: bool) -> str:
        """The member of a choice that holds its text, as JSON."""

    @abstractmethod
    def _choice_logprobs(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]: ...


class CompletionWriter(ResponseWriter):
    id_prefix = "cmpl-"
    object_name = chunk_object_name = "text_completion"

    def __init__(self, request: GenerationRequest, model: str, logprobs: LogprobWriter) -> None:
        super().__init__(request, model, logprobs)
        self._prompts = [prompt for prompt in request.prompts for _ in range(request.n)]
        self._ends = [len(prompt.text) for prompt in self._prompts]

    def _text(self, choice: int, delta: Delta, first: bool) -> str:
        if first and self._request.echo:
            return '"text":' + quoted(self._prompts[choice].text + delta.text)
        return '"text":' + quoted(delta.text)

    def _choice_logprobs(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]:
        prompt, scores = self._prompts[choice], delta.logprobs or []
        *offsets, self._ends[choice] = self._logprobs.offsets(delta.tokens, self._ends[choice])
        if not (first and self._request.echo):
            return self._logprobs.for_completion(scores, offsets, None)
        offsets = self._logprobs.prompt_offsets(prompt.ids, prompt.text) + offsets
        return self._logprobs.for_completion([*(delta.prompt_logprobs or []), *scores], offsets, prompt.ids[0])


class ChatWriter(ResponseWriter):
    id_prefix = "chatcmpl-"
    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def _text(self, choice: int, delta: Delta, first: bool) -> str:
        if not first:
            return f'"delta":{{"content":{quoted(delta.text)}}}'
        member = "delta" if self._request.stream else "message"
        return f'"{member}":{{"role":"assistant","content":{quoted(delta.text)},"refusal":null}}'

    def _choice_logprobs(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]:
        return self._logprobs.for_chat(delta.logprobs or [])


def _merged(deltas: list[Delta]) -> Delta:
    return replace(
        deltas[0],
        tokens=[token for delta in deltas for token in delta.tokens],
        text="".join(delta.text for delta in deltas),
        logprobs=[score for delta in deltas for score in delta.logprobs or ()],
        finish=deltas[-1].finish,
    )


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
