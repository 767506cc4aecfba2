"""The decoder-only transformer that training, scoring and generation all run."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash
from torch import Tensor, nn

from stoker import kernels
from stoker.model.layers import AddNorm, Attention, Embedding, FeedForward, Linear, Rotation, rotation_at
from stoker.model.parameters import parameter_table
from stoker.model.spec import ModelSpec
from stoker.model.view import SequenceView, WholeSequence


class Block(nn.Module):
    """A pre-norm block. Its output travels beside the stream, and the next norm adds it in passing."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.mixer_norm = AddNorm(spec, site=2 * layer)
        self.mixer = Attention(spec, site=layer)
        self.feed_forward_norm = AddNorm(spec, site=2 * layer + 1)
        self.feed_forward = FeedForward(spec)

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None,
        view: SequenceView,
        rotation: Rotation | None,
        keys: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        x, stream = self.mixer_norm(x, stream, keys)
        x = self.mixer(x, view, rotation, keys)
        x, stream = self.feed_forward_norm(x, stream, keys)
        return self.feed_forward(x), stream


class Transformer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = Embedding(spec.vocab_size, spec.width)
        self.positions = Embedding(spec.context, spec.width) if spec.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(spec, layer) for layer in range(spec.layers))
        self.norm = AddNorm(spec, site=2 * spec.layers)
        # A tied head is no module at all, so nothing that moves or wraps parameters can untie it.
        self.head = None if spec.tied_head else Linear(spec.width, spec.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        views: Sequence[SequenceView] | None = None,
        opens_document: Tensor | None = None,
        dropout_keys: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Returns the logits, (batch, length, vocabulary), or with `targets` the summed loss.

        tokens, targets: (batch, length); a negative target is not scored. positions: (length,) or
        (batch, length), by default from 0. views: one for each layer. opens_document: (batch, length) bool;
        without views, attention stops at each true. dropout_keys: (batch,) int32,
        which fix each row's masks. `last_only` keeps only the last position's logits.
        """
        length = tokens.shape[1]
        if positions is None:
            if self.positions is not None and length > self.spec.context:
                raise ValueError(f"{length} tokens do not fit the model's context of {self.spec.context}")
            positions = torch.arange(length, device=tokens.device)
        keys = None
        if dropout_keys is not None and self.spec.dropout:
            keys = dropout_keys[:, None] + positions.int()

        x, stream, rotation = self.embedding(tokens), None, None  # x: (batch, length, width)
        if self.positions is None:
            rotation = rotation_at(positions, self.spec)
        else:
            x = x + self.positions(positions)
            if self.spec.qk_norm:  # it is part of the rotary kernel, so it turns by no angle
                rotation = rotation_at(torch.zeros_like(positions), self.spec)
        views = views or [WholeSequence.of(tokens, self.spec.window, opens_document)] * len(self.blocks)
        for block, view in zip(self.blocks, views, strict=True):
            x, stream = block(x, stream, view, rotation, keys)
        x, _ = self.norm(x, stream, keys)

        head = (self.embedding if self.head is None else self.head).weight
        if targets is not None:
            return kernels.linear_cross_entropy(x, head, targets)
        return kernels.linear(x[:, -1:] if last_only else x, head)


def build(spec: ModelSpec, weights: Mapping[str, Tensor], fp8: Mapping[str, Tensor] | None = None) -> Transformer:
    """A model whose parameters are the given tensors themselves. Nothing is allocated or copied.

    `fp8` has the scales of the weights that training multiplies in FP8.
    """
    with torch.device("meta"):
        model = Transformer(spec)
    model.load_state_dict(weights, assign=True)
    for name, scales in (fp8 or {}).items():
        model.get_submodule(name.removesuffix(".weight")).scales = scales
    return model


def initial_weights(spec: ModelSpec, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Fresh fp32 weights, one at a time. Each depends only on the seed, its name and the kind of device."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu")
    for name, info in parameter_table(spec).items():
        generator.manual_seed(xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode()))
        weight = torch.full(info.shape, float(info.role == "gain"), device=generator.device)
        if info.std:
            weight.normal_(0, info.std, generator=generator)
        yield name, weight.to(device)
