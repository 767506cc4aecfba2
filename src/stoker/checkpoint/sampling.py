"""A model's sampling defaults, which are kept under the keys of `generation_config.json`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.checkpoint.hf_records import GENERATION, Record, read_json
from stoker.errors import StokerError

# What samplers other than transformers' have too.
_COMMON = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_NUMBERS = (
    *_COMMON,
    *("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "min_new_tokens", "max_new_tokens"),
)


def read_sampling(folder: Path) -> Record:
    """What the folder's `generation_config.json` says about decoding. Its token ids belong to the tokenizer."""
    path = folder / GENERATION
    generation = read_json(path, optional=True)
    sampling = {key: generation[key] for key in ("do_sample", *_NUMBERS) if generation.get(key) is not None}
    for key, value in sampling.items():
        if key == "do_sample":
            if not isinstance(value, bool):
                raise StokerError(f"{path} has do_sample={value!r}. Give true or false.")
        elif type(value) not in (int, float) or not math.isfinite(value):
            raise StokerError(f"{path} has {key}={value!r}. Give a number, or leave the key out.")
    return sampling


def sampler_defaults(sampling: Mapping[str, Any]) -> Record:
    """The same defaults for a sampler that has no `do_sample`, and is greedy at a temperature of 0.

    Only a `do_sample` that is spelt out as false asks for that: most base models' files say nothing about sampling.
    """
    defaults = {key: sampling[key] for key in _COMMON if key in sampling}
    if "top_k" in defaults:
        defaults["top_k"] = max(0, int(defaults["top_k"]))  # vLLM spells "no limit" as -1
    if sampling.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
