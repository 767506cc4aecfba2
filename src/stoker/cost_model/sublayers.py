"""What each kind of mixer and feed-forward holds and does for a token, beside its norm."""

from collections import Counter
from functools import lru_cache

from stoker.model import ModelSpec, ParameterInfo, parameter_table

# Bytes that a copy could move in the time of one channel's scan and convolutions, forward and backward. They are
# from `stoker bench scan` on an H100, at the papers' numbers of modes.
_SCAN_BYTES = {"linear": 34, "s4": 117, "mamba": 146, "mamba2": 81, "rwkv": 69}


@lru_cache(maxsize=512)
def layer_shares(spec: ModelSpec) -> dict[tuple[str, str], float]:
    """The share of the layers that has each pair of a mixer and a feed-forward."""
    pairs = Counter((spec.mixer_of(layer), spec.feed_forward_of(layer)) for layer in range(spec.layers))
    return {pair: count / spec.layers for pair, count in pairs.items()}


@lru_cache(maxsize=512)
def matrices(spec: ModelSpec, sublayer: str, kind: str) -> list[ParameterInfo]:
    """`sublayer` is 'mixer' or 'feed_forward'."""
    kind_of = spec.mixer_of if sublayer == "mixer" else spec.feed_forward_of
    prefix = f"blocks.{next(layer for layer in range(spec.layers) if kind_of(layer) == kind)}.{sublayer}."
    return [info for name, info in parameter_table(spec).items() if name.startswith(prefix) and info.role == "matrix"]


def _channels(spec: ModelSpec, mixer: str) -> int:
    return matrices(spec, "mixer", mixer)[-1].shape[1]


def kept_by_mixer(spec: ModelSpec, mixer: str) -> int:
    """Elements that the backward pass needs, for any kind but plain attention."""
    channels = _channels(spec, mixer)
    if mixer == "latent":
        latent = spec.latent
        return 2 * (latent.kv_rank + latent.q_rank) + 5 * channels + (4 * latent.rope_size + 2) * spec.heads
    if mixer == "mamba":
        return 5 * channels + spec.step_rank + 2 * spec.ssm.modes_of(mixer)
    if mixer == "mamba2":
        _, *convolved, heads = spec.input_widths(mixer)
        return (6 + (spec.ssm.groups > 1)) * channels + 2 * sum(convolved) + 8 * heads
    return {"linear": 7, "s4": 5, "rwkv": 8}[mixer] * channels


def kept_by_feed_forward(spec: ModelSpec, kind: str) -> int:
    """Likewise, for experts and for RWKV's."""
    if kind == "rwkv":
        return 4 * spec.width + sum(spec.up_widths) + spec.hidden
    experts = spec.experts
    one = sum(spec.expert(1).up_widths) + experts.hidden
    routes = 2 * experts.count + 14 * experts.active  # scores, choices and gates, which are wider than an element
    return experts.active * (2 * spec.width + one) + experts.shared * one + routes


def scan_bytes(spec: ModelSpec, mixer: str) -> float:
    if mixer not in _SCAN_BYTES:
        return 0
    ssm, usual = spec.ssm, spec.ssm.model_copy(update={"modes": 0})
    modes = ssm.modes_of(mixer) / usual.modes_of(mixer) if mixer in ("s4", "mamba", "mamba2") else 1
    return _SCAN_BYTES[mixer] * _channels(spec, mixer) * (1 + modes) / 2
