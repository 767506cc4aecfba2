"""What a request asks of its tokens, and how that goes over a model's own defaults from `generation_config.json`."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

import xxhash
from pydantic import Field, field_validator

from stoker.checkpoint.bundle import sampler_defaults
from stoker.config import Section
from stoker.errors import StokerError
from stoker.messages import log
from stoker.tokenizer import Tokenizer

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 128, 32, 256, 20

# Keys that the engine lacks, with the value at which each asks for nothing. Without beams, no length is penalised.
_NEUTRAL = {"num_beams": 1, "typical_p": 1}
_WITHOUT_EFFECT = ("do_sample", "length_penalty")
_NONE_IS_NO_LIMIT = ("max_tokens", "top_k")


class Sampling(Section):
    """They act in this order: repetition penalty, the other penalties and the bias, temperature, top-k, top-p."""

    max_tokens: int | None = Field(None, ge=0)  # None: to the end of the context
    temperature: float = Field(1.0, ge=0, le=1e6)  # 0: always the likeliest token
    top_k: int | None = Field(None, ge=0)  # None or 0: no limit
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int = Field(1, gt=0, le=MAX_CHOICES)  # completions of the prompt
    stop: tuple[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)], ...] = Field((), max_length=MAX_STOPS)
    presence_penalty: float = Field(0.0, ge=-2, le=2)  # off the logit of a token that the completion already has
    frequency_penalty: float = Field(0.0, ge=-2, le=2)  # off it for each time
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)  # of Keskar et al. 2019, which counts the prompt too
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field({})
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # report each token's, and this many alternatives
    prompt_logprobs: bool = False
    ignore_end: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    def end_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        return frozenset() if self.ignore_end else tokenizer.stop_ids

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and bool(self.top_k or self.top_p < 1)

    @property
    def processes_logits(self) -> bool:
        """Whether more than a temperature stands between the logits and the draw."""
        return self.penalises or self.truncates or bool(self.logit_bias)


def child_seed(seed: int | None, *labels: int) -> int:
    """A seed for a part of the work, unrelated to those of the other parts. Without a seed, a random one."""
    return secrets.randbits(63) if seed is None else xxhash.xxh3_64_intdigest(repr((seed, *labels)).encode()) >> 1


def usable_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are valid fields of `Sampling`. A warning names the others."""
    usable, unusable = {}, []
    for key, value in (dict(generation_config) | sampler_defaults(generation_config)).items():
        if key in _WITHOUT_EFFECT:
            continue
        if key not in Sampling.model_fields and value == _NEUTRAL.get(key, 0):
            continue
        try:
            Sampling.parse({key: value})
        except StokerError:
            unusable.append(f"{key}={value}")
        else:
            usable[key] = value
    if unusable:
        log.warning("The model has sampling defaults that Stoker does not apply: %s.", ", ".join(unusable))
    return usable


def with_defaults(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> Sampling:
    """An option that is None counts as not given, except where None means that there is no limit."""
    left_out = {key for key in defaults if options.get(key) is None and key not in _NONE_IS_NO_LIMIT}
    return Sampling.parse(dict(defaults) | {key: value for key, value in options.items() if key not in left_out})
