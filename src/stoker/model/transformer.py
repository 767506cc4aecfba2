"""The decoder-only transformer that training, scoring and generation all run."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from stoker import kernels
from stoker.model.adapters.token_rows import TokenRows
from stoker.model.context import ForwardContext
from stoker.model.experts import MoE
from stoker.model.init import first_values
from stoker.model.latent import LatentAttention
from stoker.model.layers import (
    Add,
    AddNorm,
    Attention,
    Bottleneck,
    Embedding,
    FeedForward,
    Linear,
    Rotation,
    rotation_at,
)
from stoker.model.parameters import frozen_table, layer_of, parameter_table
from stoker.model.recurrent import ChannelMix, DiagonalS4, LinearAttention, Mamba, Mamba2, TimeMix
from stoker.model.spec import ModelSpec
from stoker.model.view import FullSequenceView, SequenceView

_MIXERS: dict[str, Callable[[ModelSpec, int], nn.Module]] = {
    "attention": Attention,
    "latent": LatentAttention,
    "linear": LinearAttention,
    "s4": DiagonalS4,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "rwkv": TimeMix,
}
_FEED_FORWARDS: dict[str, Callable[[ModelSpec, int], nn.Module]] = {
    "dense": lambda spec, _: FeedForward(spec),
    "experts": MoE,
    "rwkv": lambda spec, _: ChannelMix(spec),
}


class Block(nn.Module):
    """A pre-norm block. Its output travels beside the stream, and the next norm adds it in passing."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.mixer_norm = AddNorm(spec, site=2 * layer)
        self.mixer = _MIXERS[spec.mixer_of(layer)](spec, layer)
        self.rotary_size = spec.rotary_size(spec.mixer_of(layer))
        kind, adapted = _FEED_FORWARDS.get(spec.feed_forward_of(layer)), spec.adapter.kind == "bottleneck"
        self.feed_forward_norm = AddNorm(spec, site=2 * layer + 1) if kind else None
        self.feed_forward = kind(spec, layer) if kind else None
        self.mixer_adapter = Bottleneck(spec) if adapted else None
        self.feed_forward_adapter = Bottleneck(spec) if adapted and kind else None

    def forward(
        self,
        x: Tensor | None,
        stream: Tensor | None,
        view: SequenceView,
        rotation: Rotation | None,
        keys: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        x, stream = self.mixer_norm(x, stream, keys)
        x = self.mixer(x, view, rotation, keys)
        x = self.mixer_adapter(x) if self.mixer_adapter else x
        if self.feed_forward is None or self.feed_forward_norm is None:
            return x, stream
        x, stream = self.feed_forward_norm(x, stream, keys)
        x = self.feed_forward(x, view) if isinstance(self.feed_forward, ChannelMix | MoE) else self.feed_forward(x)
        return self.feed_forward_adapter(x) if self.feed_forward_adapter else x, stream


class Transformer(nn.Module):
    """The whole model, or with `layers` one stage of a pipeline, whose parameters keep their names."""

    def __init__(self, spec: ModelSpec, layers: range | None = None) -> None:
        super().__init__()
        self.spec, layers = spec, layers or range(spec.layers)
        first, self.last = layers.start == 0, layers.stop == spec.layers
        self.embedding = Embedding(spec.vocab_size, spec.width) if first or (self.last and spec.tied_head) else None
        self.positions = Embedding(spec.context, spec.width) if first and spec.positions == "learned" else None
        self.embedding_norm = AddNorm(spec, site=0) if first and spec.embedding_norm else None
        self.blocks = nn.ModuleList()
        for layer in layers:
            self.blocks.add_module(str(layer), Block(spec, layer))
        self.norm = (AddNorm if self.last else Add)(spec, site=2 * layers.stop)
        # A tied head is no module at all, so nothing that moves or wraps parameters can untie it.
        self.head = Linear(spec.width, spec.vocab_size, bias=False) if self.last and not spec.tied_head else None
        tokens = spec.adapter.tokens
        self.embedding_rows = TokenRows(tokens, spec.width) if tokens and self.embedding else None
        self.head_rows = TokenRows(tokens, spec.width) if tokens and self.head else None
        frozen = frozen_table(spec)
        for name, weight in self.named_parameters():
            weight.requires_grad_(name not in frozen)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """That of its activations."""
        return next(weight.dtype for weight in self.parameters() if weight.is_floating_point())

    def forward(self, tokens: Tensor, context: ForwardContext | None = None, residual: Tensor | None = None) -> Tensor:
        """From tokens, (batch, length), to the last hidden states, (batch, length, width).

        A stage of a pipeline takes the `residual` that the stage before it returned.
        """
        context, length = context or ForwardContext(), tokens.shape[1]
        positions = context.positions
        if positions is None:
            if self.spec.positions == "learned" and length > self.spec.context:
                raise ValueError(f"{length} tokens do not fit the model's context of {self.spec.context}")
            positions = torch.arange(length, device=tokens.device)
        keys = None
        if context.dropout_seeds is not None and self.spec.dropout:
            keys = context.dropout_seeds[:, None] + positions.int()

        rotations, cache_bits = self._rotations(positions), self.spec.quantization.cache_bits
        views = context.views or [
            FullSequenceView.of(tokens, self.spec.window, context.opens_document, cache_bits, context.router_stats)
        ] * len(self.blocks)

        x = self.embed(tokens, positions) if residual is None else None  # (batch, length, width)
        if x is not None and self.embedding_norm:
            x, _ = self.embedding_norm(None, x, None)
        for block, view in zip(self.blocks, views, strict=True):
            x, residual = block(x, residual, view, rotations.get(block.rotary_size), keys)
        if not self.last:
            return self.norm.add(x, residual, keys)
        hidden, _ = self.norm(x, residual, keys)
        return hidden

    def _rotations(self, positions: Tensor) -> dict[Any, Rotation]:
        """By the size that turns. Without rotary positions, it turns by no angle."""
        spec = self.spec
        return {
            size: rotation_at(positions if spec.positions == "rotary" else torch.zeros_like(positions), spec, size)
            for size in {spec.rotary_size(mixer) for mixer in spec.mixers} - {0}
        }

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.look_up(tokens) if self.positions is None else self.look_up(tokens) + self.positions(positions)

    def look_up(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        x = self.embedding(tokens)
        return x + self.embedding_rows.embed(tokens) if self.embedding_rows else x

    def _head(self) -> tuple[Tensor, TokenRows | None]:
        table, rows = (self.head, self.head_rows) if self.head else (self.embedding, self.embedding_rows)
        assert table is not None
        return table.weight, rows

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For a fused loss: the logits before any cap are the first times the transpose of the second."""
        weight, rows = self._head()
        return rows.widened(hidden, weight) if rows else (hidden, weight)

    def loss(self, hidden: Tensor, targets: Tensor, z_loss: float = 0.0) -> Tensor:
        """The summed cross-entropy. A negative target is not scored."""
        operands = self.head_operands(hidden)
        return kernels.linear_cross_entropy(*operands, targets, cap=self.spec.logit_cap, z_loss=z_loss)

    def summed_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self(tokens), targets)

    def logits(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """In the dtype of `hidden`, unless another is given, which then holds from before the cap."""
        weight, rows = self._head()
        logits, cap = kernels.linear(hidden, weight), self.spec.logit_cap
        if rows:  # generation would otherwise copy the head for each token
            logits = logits + kernels.linear(*rows.factors(hidden, len(weight)))
        logits = logits.to(dtype or logits.dtype)
        return cap * torch.tanh(logits / cap) if cap else logits


class CausalLM(nn.Module):
    """The module that users see, from token ids to logits. Its parameters are `transformer`'s, under the same names."""

    transformer: Transformer

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.__dict__["transformer"] = transformer  # as a child, it would put its own name before every parameter's
        self._modules, self.training = transformer._modules, transformer.training

    @property
    def spec(self) -> ModelSpec:
        return self.transformer.spec

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.dtype

    def forward(self, tokens: Tensor, context: ForwardContext | None = None) -> Tensor:
        """From tokens, (batch, length), to logits, (batch, length, vocabulary)."""
        return self.transformer.logits(self.transformer(tokens, context))


def build(spec: ModelSpec, weights: Mapping[str, Tensor], fp8: Mapping[str, Tensor] | None = None) -> Transformer:
    """A model whose parameters are the given tensors themselves. Nothing is allocated or copied.

    `fp8` has the scales of the weights that training multiplies in FP8.
    """
    with torch.device("meta"):
        model = Transformer(spec)
    return materialise(model, weights, fp8 or {})


def materialise(model: Transformer, weights: Mapping[str, Tensor], fp8: Mapping[str, Tensor]) -> Transformer:
    """Give a model on the meta device those of `weights` and `fp8` that are its own."""
    names = list(model.state_dict())
    model.load_state_dict({name: weights[name] for name in names}, assign=True)
    for rows in filter(None, (model.embedding_rows, model.head_rows)):
        rows.place_ids()
    for name in fp8.keys() & names:
        model.get_submodule(name.removesuffix(".weight")).scales = fp8[name]
    return model


def initial_weights(
    spec: ModelSpec, seed: int, device: torch.device, only: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Fresh fp32 weights, one at a time. Each depends only on the seed, its name and the kind of device."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu")
    for name, info in parameter_table(spec).items():
        if only is not None and name not in only:
            continue
        generator.manual_seed(xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode()))
        weight = torch.full(info.shape, (info.role == "gain") / info.mup_width_mult, device=generator.device)
        if info.start:
            weight.copy_(first_values(info.start, info.shape, (layer_of(name) or 0) / spec.layers))
        elif info.std:
            weight.normal_(0, info.std, generator=generator)
        yield name, weight.to(device)
