"""From the engine's deltas to OpenAI's JSON, whole or as server-sent events.

A whole reply is written from each choice's deltas merged into one, so it cannot differ from the stream.
The JSON around a token is pieced together from strings, which takes a fifth of the time of `json.dumps`.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar

from stoker.engine import Delta
from stoker.server.logprobs import LogprobWriter
from stoker.server.requests import GenerationRequest

_FINISH = {None: "null", "stop": '"stop"', "length": '"length"'}


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, order: GenerationRequest, model: str, logprobs: LogprobWriter) -> None:
        self._order, self._logprobs = order, logprobs
        self._started = [False] * order.choices
        self._generated, self._cached = 0, 0
        kind = self.chunk_kind if order.stream else self.whole_kind
        fields = {"id": self.id_prefix + uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": model}
        self._head = _compact(fields)[:-1] + ',"choices":['
        self._tail = '],"usage":null}' if order.include_usage else "]}"

    def event(self, choice: int, delta: Delta) -> str:
        return f"data: {self._head}{self._choice(choice, delta)}{self._tail}\n\n"

    def last_events(self) -> str:
        usage = f'data: {self._head}],"usage":{self._usage()}}}\n\n' if self._order.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def whole(self, deltas: Iterable[tuple[int, Delta]]) -> str:
        parts: list[list[Delta]] = [[] for _ in range(self._order.choices)]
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
        scores = _compact(self._scores(choice, delta, first)) if self._order.logprobs else "null"
        text = self._text(choice, delta, first)
        return f'{{"index":{choice},{text},"logprobs":{scores},"finish_reason":{_FINISH[delta.finish]}}}'

    def _usage(self) -> str:
        prompts = sum(len(prompt.ids) for prompt in self._order.prompts)
        return _compact(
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
    def _scores(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]: ...


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, order: GenerationRequest, model: str, logprobs: LogprobWriter) -> None:
        super().__init__(order, model, logprobs)
        self._prompts = [prompt for prompt in order.prompts for _ in range(order.n)]
        self._ends = [len(prompt.text) for prompt in self._prompts]

    def _text(self, choice: int, delta: Delta, first: bool) -> str:
        return '"text":' + quoted(self._prompts[choice].text + delta.text if first and self._order.echo else delta.text)

    def _scores(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]:
        prompt, scores = self._prompts[choice], delta.logprobs or []
        *offsets, self._ends[choice] = self._logprobs.offsets(delta.tokens, self._ends[choice])
        if not (first and self._order.echo):
            return self._logprobs.for_completion(scores, offsets, None)
        offsets = self._logprobs.prompt_offsets(prompt.ids, prompt.text) + offsets
        return self._logprobs.for_completion([*(delta.prompt_logprobs or []), *scores], offsets, prompt.ids[0])


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _text(self, choice: int, delta: Delta, first: bool) -> str:
        if not first:
            return f'"delta":{{"content":{quoted(delta.text)}}}'
        member = "delta" if self._order.stream else "message"
        return f'"{member}":{{"role":"assistant","content":{quoted(delta.text)},"refusal":null}}'

    def _scores(self, choice: int, delta: Delta, first: bool) -> dict[str, Any]:
        return self._logprobs.for_chat(delta.logprobs or [])


def _merged(deltas: list[Delta]) -> Delta:
    return replace(
        deltas[0],
        tokens=[token for delta in deltas for token in delta.tokens],
        text="".join(delta.text for delta in deltas),
        logprobs=[score for delta in deltas for score in delta.logprobs or ()],
        finish=deltas[-1].finish,
    )


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
