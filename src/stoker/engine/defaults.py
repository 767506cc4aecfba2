"""A model's own sampling defaults, from its `generation_config.json`, and how a request's options go over them."""

from collections.abc import Mapping
from typing import Any

from stoker.checkpoint.sampling import sampler_defaults
from stoker.engine.sampling import Sampling
from stoker.errors import StokerError
from stoker.messages import log

# Keys that the engine lacks, with the value at which each asks for nothing. Without beams, no length is penalised.
_NEUTRAL = {"num_beams": 1, "typical_p": 1}
_WITHOUT_EFFECT = ("do_sample", "length_penalty")
_NONE_IS_NO_LIMIT = ("max_tokens", "top_k")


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
