"""OpenAI's protocol: the shape of an error, and the names and types of the parameters. `Sampling` owns their ranges."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.responses import Response

from stoker.engine.sampling import MAX_LOGPROBS

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE_LENGTH = 600  # characters: a message may quote the request, which may be megabytes long
_ANYTHING = object()
Model = TypeVar("Model", bound=BaseModel)


class ApiError(Exception):
    """An error in the shape that OpenAI's clients parse."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def as_json(self) -> str:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        param = self.param and _shorten(self.param)
        return json.dumps({"error": {"message": _shorten(str(self)), "type": kind, "param": param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.as_json(), self.status, self.headers, "application/json")


def _shorten(text: str) -> str:
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half]} ... {text[-half:]}"


class _Strict(BaseModel):
    """Refuses unknown parameters and values of another type, and takes null for a parameter that was left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unsupported parameters, with the values at which they ask for nothing. Clients send those by default.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kept = {}
        for key, value in values.items():
            harmless = cls.neutral.get(key, ())
            if value is not None and _ANYTHING not in harmless and value not in harmless:
                kept[key] = value
                if key not in cls.model_fields:  # reported alone, since a body can hold a million of them
                    return {key: value}
        return kept


class StreamOptions(_Strict):
    neutral: ClassVar = {"include_obfuscation": [False], "continuous_usage_stats": [False]}
    include_usage: bool = False


class CommonParameters(_Strict):
    """The parameters that completions and chats share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    n: int = 1
    seed: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] = []
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[dict[str, Any], Field(max_length=1024)] = {}
    # OpenAI has none of these three. The names are vLLM's.
    top_k: int | None = None
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    fit_context: bool = False  # Stoker's own: lower max_tokens to what the context has room for

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k")
    @classmethod
    def _no_limit(cls, top_k: int) -> int | None:
        return None if top_k in (0, -1) else top_k

    @field_validator("logit_bias")
    @classmethod
    def _ids_to_numbers(cls, bias: dict[str, Any]) -> dict[str, Any]:
        if not all(key.isascii() and key.isdigit() and type(value) in (int, float) for key, value in bias.items()):
            raise ValueError('expected token ids and numbers, as in {"50256": -100}')
        return bias


class CompletionParameters(CommonParameters):
    neutral: ClassVar = {"user": [_ANYTHING], "min_p": [0], "suffix": [""]}
    prompt: list[Any]  # each a string or a list of ids
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_a_batch(cls, prompt: Any) -> list[Any]:
        batch = prompt if isinstance(prompt, list) and not _are_ids(prompt) else [prompt]
        if not batch or not all(isinstance(one, str) or _are_ids(one) for one in batch):
            raise ValueError("expected a string, a list of token ids, or a list of either, and no empty list")
        return batch


class Message(_Strict):
    neutral: ClassVar = {"tool_calls": [[]], "annotations": [[]], "name": [""]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("type"), str):
                raise ValueError('expected a string, or parts such as {"type": "text", "text": "Hello"}')
            if part["type"] != "text":
                raise ValueError(f"parts of type '{part['type']}' are not supported, only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string under 'text'")
        return "\n".join(part["text"] for part in content)


class ChatParameters(CommonParameters):
    neutral: ClassVar = {
        "user": [_ANYTHING],
        "metadata": [_ANYTHING],
        "safety_identifier": [_ANYTHING],
        "prompt_cache_key": [_ANYTHING],
        "min_p": [0],
        "best_of": [1],
        "echo": [False],
        "store": [False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "reasoning_effort": ["none"],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }
    messages: Annotated[list[Message], Field(min_length=1, max_length=2**14, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0


def validate(kind: type[Model], values: dict[str, Any]) -> Model:
    """Parse `values`, and turn the first problem into an error that names the parameter."""
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        problems = invalid.errors(include_input=False)
    problem = next((found for found in problems if found["type"] == "extra_forbidden"), problems[0])
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        raise unsupported(param)
    if problem["type"] == "missing":
        raise ApiError(400, f"The parameter '{param}' is required.", code="missing_required_parameter", param=param)
    reason = "expected an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    raise invalid_value(param, reason[0].lower() + reason[1:].removesuffix("."))


def unsupported(param: str) -> ApiError:
    return ApiError(400, f"The parameter '{param}' is not supported.", code="unsupported_parameter", param=param)


def invalid_value(param: str, reason: str) -> ApiError:
    return ApiError(400, f"The parameter '{param}' is not valid: {reason}.", code="invalid_value", param=param)


def _are_ids(values: Any) -> bool:
    return isinstance(values, list) and set(map(type, values)) == {int}
