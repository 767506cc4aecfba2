"""Turns a request's body into prompts that the engine has accepted. The parsing runs off the event loop."""

import asyncio
import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from stoker.engine import ContextError, Engine, Sampling
from stoker.errors import StokerError
from stoker.server.protocol import (
    ApiError,
    ChatParameters,
    CommonParameters,
    CompletionParameters,
    invalid_value,
    unsupported,
    validate,
)
from stoker.server.settings import ServerSettings

_DEFAULT_TOKENS = 16  # OpenAI's, for completions
_MAX_LOGPROBS = 2**22  # in one response, which is held in memory until it is read
_SAMPLING = {"max_tokens", "temperature", "top_k", "top_p", "seed", "n", "stop", "logit_bias"}
_SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    sampling: Sampling
    text: str = ""  # for echo and for the offsets of tokens


@dataclass(frozen=True)
class GenerationRequest:
    """A checked request for text. Sample j of prompt i is choice i * n + j of the response."""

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
    """Parses and checks requests. `name` is the only model that may be requested, and `capacity` the most choices."""

    def __init__(self, engine: Engine, name: str | None, capacity: int) -> None:
        self._engine, self._name, self._capacity = engine, name, capacity

    def completion(self, body: bytes) -> GenerationRequest:
        params = validate(CompletionParameters, _parse_object(body))
        sampling = self._sampling(params, len(params.prompt), logprobs=params.logprobs)
        if params.best_of not in (1, params.n):
            raise unsupported("best_of")
        with_logprobs = params.logprobs is not None
        prompts = []
        with _errors_about("prompt"):
            for prompt in params.prompt:
                self._refuse_if_huge(prompt)
                ids = self._engine.encode(prompt)
                max_tokens = _DEFAULT_TOKENS if params.max_tokens is None else params.max_tokens
                if params.max_tokens is None or params.fit_context:
                    max_tokens = self._fit_context(max_tokens, ids)
                changes = {"max_tokens": max_tokens, "prompt_logprobs": params.echo and with_logprobs}
                prompt_sampling = sampling.model_copy(update=changes)
                self._engine.check(ids, prompt_sampling)
                text = ""
                if isinstance(prompt, str):
                    text = prompt
                elif params.echo or with_logprobs:
                    text = self._engine.tokenizer.decode(prompt)
                prompts.append(Prompt(ids, prompt_sampling, text))
        return self._request(params, prompts, params.echo)

    def chat(self, body: bytes) -> GenerationRequest:
        params = validate(ChatParameters, _parse_object(body))
        if params.top_logprobs and not params.logprobs:
            raise invalid_value("top_logprobs", "it needs 'logprobs' to be true")
        if params.max_tokens and params.max_completion_tokens not in (None, params.max_tokens):
            raise invalid_value("max_tokens", "it differs from 'max_completion_tokens', so give only one")
        tokenizer = self._engine.tokenizer
        sampling = self._sampling(
            params,
            prompts=1,
            max_tokens=params.max_completion_tokens or params.max_tokens,
            logprobs=params.top_logprobs if params.logprobs else None,
        )
        sampling = sampling.model_copy(update={"stop": (*sampling.stop, *tokenizer.chat_stops)})
        messages = [{"role": message.role, "content": message.content} for message in params.messages]
        with _errors_about("messages"):
            self._refuse_if_huge("".join(message.content for message in params.messages))
            ids = tokenizer.encode_chat(messages)
            if params.fit_context and sampling.max_tokens:
                sampling = sampling.model_copy(update={"max_tokens": self._fit_context(sampling.max_tokens, ids)})
            self._engine.check(ids, sampling)
        return self._request(params, [Prompt(ids, sampling)])

    def _fit_context(self, max_tokens: int, ids: list[int]) -> int:
        """A prompt that leaves no room is still given one token, so that it is refused."""
        return min(max_tokens, max(1, self._engine.context - len(ids)))

    def _sampling(self, params: CommonParameters, prompts: int, **overrides: Any) -> Sampling:
        if self._name and params.model not in (None, "", self._name):
            raise unknown_model(str(params.model), self._name)
        given = params.model_dump(include=_SAMPLING, exclude_unset=True) | {"ignore_end": params.ignore_eos} | overrides
        sampling = validate(Sampling, self._engine.sampling_defaults | given)
        vocab_size = self._engine.tokenizer.vocab_size
        if max(sampling.logit_bias, default=0) >= vocab_size:
            raise invalid_value("logit_bias", f"token ids must be below {vocab_size}")
        if prompts * params.n > self._capacity:  # waiting would not help, so this is no 429
            reason = (
                f"it asks for {prompts * params.n:,} choices, and the server holds {self._capacity:,} (--max-queue)"
            )
            raise invalid_value("prompt" if prompts > 1 else "n", reason)
        return sampling

    def _request(self, params: CommonParameters, prompts: list[Prompt], echo: bool = False) -> GenerationRequest:
        alternatives = prompts[0].sampling.logprobs
        if alternatives is not None:
            tokens = 0
            for prompt in prompts:
                max_tokens = prompt.sampling.max_tokens
                tokens += self._engine.context - len(prompt.ids) if max_tokens is None else max_tokens
                if echo:
                    tokens += len(prompt.ids)
            if tokens * params.n * (alternatives + 1) > _MAX_LOGPROBS:
                reason = f"a reply holds at most {_MAX_LOGPROBS:,} of them, so lower it, 'n' or 'max_tokens'"
                raise invalid_value("logprobs", reason)
        return GenerationRequest(
            prompts, params.n, alternatives is not None, params.stream, params.stream_options.include_usage, echo
        )

    def _refuse_if_huge(self, prompt: str | list[int]) -> None:
        """Tokenising holds the GIL, so a text that is far too long is judged by its beginning."""
        context = self._engine.context
        size = 16 * context
        while isinstance(prompt, str) and size < len(prompt):
            if len(self._engine.tokenizer.encode(prompt[:size])) > 2 * context:
                raise ContextError(f"The prompt is far longer than the context of {context:,} tokens. Shorten it.")
            size *= 2


def unknown_model(requested: str, served: str) -> ApiError:
    message = f"The model '{requested}' does not exist. This server has '{served}'."
    return ApiError(404, message, code="model_not_found", param="model")


@contextmanager
def _errors_about(param: str) -> Iterator[None]:
    """Report the engine's refusals as errors in the parameter `param`."""
    try:
        yield
    except StokerError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
        raise ApiError(400, str(error), code=code, param=param) from None


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    """Read a request's body, within the limits on its size and time."""
    message = f"The body is larger than this server's limit of {settings.max_body:,} bytes (--max-body)."
    too_large = ApiError(413, message, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > settings.max_body:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported. Send plain JSON.", code="unsupported_encoding")
    body = bytearray()
    try:
        async with asyncio.timeout(settings.patience):
            async for chunk in request.stream():
                body += chunk
                if len(body) > settings.max_body:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        message = "The body did not arrive in full."
        raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    return bytes(body)


def _parse_object(body: bytes) -> dict[str, Any]:
    """Unlike the standard library's parser, this one refuses NaN, lone surrogates and deep nesting."""
    if body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ApiError(400, "The body starts with a byte-order mark. Send UTF-8 without one.", code="invalid_json")
    try:
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return parsed
