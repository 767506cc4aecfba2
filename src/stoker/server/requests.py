"""From a request's body to work that the engine has agreed to. This runs off the event loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stoker.engine import ContextError, Engine, Sampling
from stoker.errors import StokerError
from stoker.server.body import parse_object
from stoker.server.errors import ApiError
from stoker.server.protocol import ChatParameters, Common, CompletionParameters, invalid_value, unsupported, validate

_DEFAULT_TOKENS = 16  # OpenAI's, for completions
_MOST_LOGPROBS = 2**22  # in one reply, which is held in memory until it is read
_SAMPLING = {"max_tokens", "temperature", "top_k", "top_p", "seed", "n", "stop", "logit_bias"}
_SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    sampling: Sampling
    text: str = ""  # for echo and for the offsets of tokens


@dataclass(frozen=True)
class GenerationRequest:
    """Sample j of prompt i is choice i * n + j of the reply."""

    prompts: list[Prompt]
    n: int
    logprobs: bool
    stream: bool
    include_usage: bool
    echo: bool = False

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


class RequestParser:
    """Takes orders. `name` is the only model that may be asked for, and `capacity` the most choices."""

    def __init__(self, engine: Engine, name: str | None, capacity: int) -> None:
        self._engine, self._name, self._capacity = engine, name, capacity

    def completion(self, body: bytes) -> GenerationRequest:
        asked = validate(CompletionParameters, parse_object(body))
        sampling = self._sampling(asked, len(asked.prompt), logprobs=asked.logprobs)
        if asked.best_of not in (1, asked.n):
            raise unsupported("best_of")
        scores = asked.logprobs is not None
        prompts = []
        with _blaming("prompt"):
            for given in asked.prompt:
                self._refuse_if_huge(given)
                ids = self._engine.encode(given)
                most = _DEFAULT_TOKENS if asked.max_tokens is None else asked.max_tokens
                if asked.max_tokens is None or asked.fit_context:
                    most = self._fitted(most, ids)
                own = sampling.model_copy(update={"max_tokens": most, "prompt_logprobs": asked.echo and scores})
                self._engine.check(ids, own)
                if not isinstance(given, str):
                    given = self._engine.tokenizer.decode(given) if asked.echo or scores else ""
                prompts.append(Prompt(ids, own, given))
        return self._order(asked, prompts, asked.echo)

    def chat(self, body: bytes) -> GenerationRequest:
        asked = validate(ChatParameters, parse_object(body))
        if asked.top_logprobs and not asked.logprobs:
            raise invalid_value("top_logprobs", "it needs 'logprobs' to be true")
        if asked.max_tokens and asked.max_completion_tokens not in (None, asked.max_tokens):
            raise invalid_value("max_tokens", "it differs from 'max_completion_tokens', so give only one")
        tokenizer = self._engine.tokenizer
        sampling = self._sampling(
            asked,
            prompts=1,
            max_tokens=asked.max_completion_tokens or asked.max_tokens,
            logprobs=asked.top_logprobs if asked.logprobs else None,
        )
        sampling = sampling.model_copy(update={"stop": (*sampling.stop, *tokenizer.chat_stops)})
        messages = [{"role": one.role, "content": one.content} for one in asked.messages]
        with _blaming("messages"):
            self._refuse_if_huge("".join(message.content for message in asked.messages))
            ids = tokenizer.encode_chat(messages)
            if asked.fit_context and sampling.max_tokens:
                sampling = sampling.model_copy(update={"max_tokens": self._fitted(sampling.max_tokens, ids)})
            self._engine.check(ids, sampling)
        return self._order(asked, [Prompt(ids, sampling)])

    def _fitted(self, max_tokens: int, ids: list[int]) -> int:
        """A prompt that leaves no room is still asked for a token, so that it is refused."""
        return min(max_tokens, max(1, self._engine.context - len(ids)))

    def _sampling(self, asked: Common, prompts: int, **more: Any) -> Sampling:
        if self._name and asked.model not in (None, "", self._name):
            raise unknown_model(str(asked.model), self._name)
        given = asked.model_dump(include=_SAMPLING, exclude_unset=True) | {"ignore_end": asked.ignore_eos} | more
        sampling = validate(Sampling, self._engine.sampling_defaults | given)
        if max(sampling.logit_bias, default=0) >= (size := self._engine.tokenizer.vocab_size):
            raise invalid_value("logit_bias", f"token ids must be below {size}")
        if prompts * asked.n > self._capacity:  # waiting would not help, so this is no 429
            reason = f"it asks for {prompts * asked.n:,} choices, and the server holds {self._capacity:,} (--max-queue)"
            raise invalid_value("prompt" if prompts > 1 else "n", reason)
        return sampling

    def _order(self, asked: Common, prompts: list[Prompt], echo: bool = False) -> GenerationRequest:
        alternatives = prompts[0].sampling.logprobs
        if alternatives is not None:
            limits = [(len(prompt.ids), prompt.sampling.max_tokens) for prompt in prompts]
            tokens = sum(echo * size + (self._engine.context - size if most is None else most) for size, most in limits)
            if tokens * asked.n * (alternatives + 1) > _MOST_LOGPROBS:
                reason = f"a reply holds at most {_MOST_LOGPROBS:,} of them, so lower it, 'n' or 'max_tokens'"
                raise invalid_value("logprobs", reason)
        return GenerationRequest(
            prompts, asked.n, alternatives is not None, asked.stream, asked.stream_options.include_usage, echo
        )

    def _refuse_if_huge(self, prompt: str | list[int]) -> None:
        """Tokenising holds the GIL, so a text that is far too long is judged by its beginning."""
        context = self._engine.context
        size = 16 * context
        while isinstance(prompt, str) and size < len(prompt):
            if len(self._engine.tokenizer.encode(prompt[:size])) > 2 * context:
                raise ContextError(f"The prompt is far longer than the context of {context:,} tokens. Shorten it.")
            size *= 2


def unknown_model(asked: str, served: str) -> ApiError:
    message = f"The model '{asked}' does not exist. This server has '{served}'."
    return ApiError(404, message, code="model_not_found", param="model")


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
        raise ApiError(400, str(error), code=code, param=param) from None
