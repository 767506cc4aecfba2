"""The kinds of mixer and feed-forward that a layer may have, and the sizes that only some of them need."""

import re
from typing import Any, Literal, get_args

from pydantic import Field

from stoker.config import Section
from stoker.kernels.experts import MOST_EXPERTS, Gating

Mixer = Literal["attention", "latent", "linear", "s4", "mamba", "mamba2", "rwkv"]
FeedForwardKind = Literal["dense", "experts", "rwkv", "none"]
ATTENDING = ("attention", "latent")  # these keep something for each token, and the others a state of one size
_LONGEST = 4096


def pattern(given: Any, kinds: Any) -> Any:
    """A list, or words with commas between them. `mamba*3` stands for three."""
    words = re.findall(r"[^\s,\[\]'\"]+", re.sub(r"\s*\*\s*", "*", given)) if isinstance(given, str) else given
    if not isinstance(words, list | tuple):
        return given
    layers: list[str] = []
    for word in map(str, words):
        kind, star, count = word.partition("*")
        kind = kind.lower().replace("-", "")
        if kind not in get_args(kinds):
            raise ValueError(f"there is no kind '{word}'. Choose from: {', '.join(get_args(kinds))}")
        if star and not (count.isdecimal() and 0 < int(count[:9]) <= _LONGEST - len(layers)):
            raise ValueError(f"'{word}' must count from 1 to {_LONGEST} layers, as in {kind}*3")
        layers += [kind] * int(count or 1)
    return tuple(layers)


class Latent(Section):
    """Multi-head latent attention (DeepSeek-AI 2024). A size left at 0 is derived from the model's."""

    kv_rank: int = Field(0, ge=0)  # of the latent that all heads' keys and values come from
    q_rank: int = Field(0, ge=0)  # of the queries' own latent; 0: they have none
    rope_size: int = Field(0, ge=0, multiple_of=2)  # the rotary part of a query, and of the key that the heads share


class StateSpace(Section):
    """For `s4`, `mamba` and `mamba2`. A size left at 0 is the paper's."""

    modes: int = Field(0, ge=0, le=256)  # the numbers in each channel's state
    expand: int = Field(2, gt=0, le=16)  # Mamba's channels, as a multiple of the width
    taps: int = Field(4, gt=1, le=8)  # of Mamba's convolution
    step_rank: int = Field(0, ge=0)  # of `mamba`'s projection to its step sizes
    groups: int = Field(1, gt=0)  # of `mamba2`'s heads, each of which shares B and C

    def modes_of(self, mixer: str) -> int:
        return self.modes or {"s4": 32, "mamba": 16, "mamba2": 128}[mixer]


class Experts(Section):
    """A mixture of experts. With a `count`, and no `experts` in the pattern, it replaces each dense feed-forward."""

    count: int = Field(0, ge=0, le=MOST_EXPERTS)
    active: int = Field(0, ge=0)  # for each token; 0: two
    hidden: int = Field(0, ge=0)  # of each expert; 0: `model.hidden`
    shared: int = Field(0, ge=0, le=MOST_EXPERTS)  # more experts, which every token uses
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # a token's gates add up to 1, if it has several: a lone gate of 1 would learn nothing
    scale: float = Field(1.0, gt=0)  # of the gates
    capacity: float = Field(0.0, ge=0, le=MOST_EXPERTS)  # in training, times its fair share of a sequence; 0: no limit
    balance_loss: float = Field(0.01, ge=0)
    z_loss: float = Field(0.001, ge=0)
    bias_step: float = Field(0.0, ge=0)  # by which a bias on each score moves against that expert's load; 0: no bias

    @property
    def gating(self) -> Gating:
        return Gating(self.active, self.scores == "sigmoid", self.normalize and self.active > 1, self.scale)
