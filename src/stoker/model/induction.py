"""Initial weights that already hold an induction circuit (Olsson et al. 2022), so a new model copies from its context.

A short run otherwise spends much of its time, by luck of the seed, before it finds that circuit. Two heads make it:

- The first head of layer 0 attends to the position before, and writes a code of that token into the residual stream.
- The first head of layer 1 compares the current token with those codes, so it finds the places that follow earlier
  copies of it. It passes on the tokens there, which the head reads.

Attending by position alone needs a constant query and key. Without biases, these come from channel 0, in which all
embeddings start alike. Training is free to change all of it, and the model stays an ordinary one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.model.layers.rope import rope_cos_sin
from stoker.model.parameters import ParameterInfo, parameter_table
from stoker.model.spec import ModelSpec

_CONSTANT_SHARE = 0.3  # the square of channel 0, over the sum of the others' squares
_CONSTANT_GAIN = 3.0  # on it in the first norm, where weight decay does not reach
_PREVIOUS_LOGIT, _MATCH_LOGIT = 24.0, 14.0  # of attention, on the position that each head looks for


def why_no_induction_heads(spec: ModelSpec) -> str | None:
    """What the model lacks for them, if anything."""
    if spec.layers < 2 or not all("qk_norm" in _mixer_names(spec, layer) for layer in (0, 1)):
        return "attention with model.qk_norm in the first two layers"
    if not all(layer.rotary and 32 <= layer.head_size < spec.width for layer in map(spec.layer, (0, 1))):
        return "rotary positions, and heads of at least 32 that are narrower than the model"
    if spec.layer(0).head_size != spec.layer(1).head_size:
        return "one head size in the first two layers"
    return None


def _mixer_names(spec: ModelSpec, layer: int) -> set[str]:
    prefix = f"blocks.{layer}.mixer."
    return {name.removeprefix(prefix) for name in parameter_table(spec) if name.startswith(prefix)}


class InductionCircuit:
    """Writes its part into each freshly initialised weight. `embedding_std` is the size of the residual stream."""

    def __init__(self, spec: ModelSpec, seed: int, embedding_std: float) -> None:
        self._spec, self._embedding_std = spec, embedding_std
        self._size = size = spec.layer(0).head_size
        self._constant = math.sqrt(_CONSTANT_SHARE * spec.width)
        generator = torch.Generator().manual_seed(seed)

        def orthonormal_rows() -> Tensor:
            """(head size, width), without channel 0."""
            random = torch.randn(spec.width - 1, size, generator=generator, device="cpu")
            return F.pad(torch.linalg.qr(random).Q.T, (1, 0))

        self._token_code, self._previous_code = orthonormal_rows().chunk(2)
        self._copied = orthonormal_rows()
        # Element i of a head turns with element i + size / 2, and the first pairs turn fastest.
        half = size // 2
        self._fast = torch.arange(max(3, half * 3 // 16))
        self._slow = torch.cat([torch.arange(half - half // 2, half), torch.arange(size - half // 2, size)])

    def write_into(self, name: str, info: ParameterInfo, weight: Tensor) -> None:
        if info.role == "matrix" and info.split == "rows" and info.shape[1] == self._spec.width:
            weight[:, 0] = 0  # the constant would swamp what it reads of the token
        half, written = self._size // 2, 2 * self._embedding_std
        match name:
            case "embedding.weight":
                weight[:, 0] = self._constant * self._embedding_std
            case "blocks.0.mixer_norm.weight":
                weight[0] = _CONSTANT_GAIN
            case "blocks.0.mixer.qkv.weight":
                self._attend_to_previous(*weight.split(info.segments))
            case "blocks.0.mixer.qk_norm":
                weight[:, torch.cat([self._fast, self._fast + half])] = self._gain_for(_PREVIOUS_LOGIT)
            case "blocks.0.mixer.out.weight":
                weight[:, :half] = written * self._previous_code.T
            case "blocks.1.mixer.qkv.weight":
                self._attend_to_matches(*weight.split(info.segments))
            case "blocks.1.mixer.qk_norm":
                weight[:, self._slow] = self._gain_for(_MATCH_LOGIT)
            case "blocks.1.mixer.out.weight":
                weight[:, : self._size] = written * self._copied.T
            case "norm.weight":
                weight[0] = 0

    def _gain_for(self, logit: float) -> float:
        """A query and a key that QK-norm has made alike give a logit of √(head size) times the square of the gain."""
        return math.sqrt(logit / math.sqrt(self._size))

    def _attend_to_previous(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """The key is the query turned on by one position, in the pairs that turn fast enough to show it."""
        layer, half, count = self._spec.layer(0), self._size // 2, len(self._fast)
        cos, sin = rope_cos_sin(torch.tensor(1, device=q.device), self._size, layer.rope_base, layer.rope_scaling)
        scale = 3 * math.sqrt(self._size / count) / (self._constant * _CONSTANT_GAIN)  # 3 times the random part
        q[:count, 0] = scale
        k[:count, 0] = scale * cos[:count]
        k[half : half + count, 0] = scale * sin[:count]
        v[:half] = self._token_code

    def _attend_to_matches(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """The codes meet in the pairs that hardly turn, so that distance does not matter."""
        q[: self._size] *= 0.2
        k[: self._size] *= 0.2
        q[self._slow] = 1.5 * self._token_code[: len(self._slow)].to(q.device)
        k[self._slow] = self._previous_code[: len(self._slow)].to(k.device)
        v[: self._size] = self._copied
