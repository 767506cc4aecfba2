"""The decoder-only transformer that training, scoring and generation all run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import kernels
from stoker.errors import StokerError
from stoker.model.adapters.layers import Bottleneck, LoRALinear, TokenRows
from stoker.model.context import ForwardContext, LayerContext
from stoker.model.layers.ngrams import NgramEmbedding
from stoker.model.layers.norm import Add, AddNorm
from stoker.model.layers.rope import Rope
from stoker.model.linear import Fp8Linear, Linear, PackedLinear
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import GPT2_STD, Sublayer, declaration, parameter
from stoker.model.view import FullSequenceView, SequenceView


class Block(nn.Module):
    """A pre-norm block: `x += mixer(norm(x))`, and then `x += feed_forward(norm(x))`.

    A sublayer's output travels beside the residual stream, and the next norm adds the two in the same pass over memory.
    So a block takes and returns both. Its `x` is None if there is nothing left to add to the residual, as at the start
    of a pipeline's later stage. The first block's `x` is the embedding, and its residual is None.
    """

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        # A salt numbers the model's additions to the residual, so that each has dropout masks of its own.
        self.mixer_norm = AddNorm(spec, salt=2 * spec.layer_idx)
        self.mixer = _swap_linears(spec.mixer_class(spec), spec)
        self.feed_forward_norm = self.feed_forward = self.mixer_adapter = self.feed_forward_adapter = None
        if spec.feed_forward_class is not None:
            self.feed_forward_norm = AddNorm(spec, salt=2 * spec.layer_idx + 1)
            self.feed_forward = _swap_linears(spec.feed_forward_class(spec), spec)
        if spec.adapter.kind == "bottleneck":
            self.mixer_adapter = Bottleneck(spec.width, spec.adapter.rank)
            self.feed_forward_adapter = Bottleneck(spec.width, spec.adapter.rank) if spec.feed_forward else None
        self.embedding_share = parameter("bias", spec.width) if spec.embedding_skips else None

        size = self.mixer.rope_size
        self.rope = Rope(size, spec.rope_base, spec.rope_scaling, spec.rotary) if size else None
        self.state_shapes = dict(self.mixer.state_shapes)
        if self.feed_forward is not None:
            if shared := self.state_shapes.keys() & self.feed_forward.state_shapes.keys():
                raise StokerError(f"{spec.mixer} and {spec.feed_forward} both name a state {min(shared)}. Rename one.")
            self.state_shapes.update(self.feed_forward.state_shapes)

    def forward(self, x: Tensor | None, residual: Tensor | None, context: LayerContext) -> tuple[Tensor, Tensor]:
        x, residual = self.mixer_norm(x, residual, context.dropout_seeds)
        x = self.mixer(x, context)
        if self.mixer_adapter is not None:
            x = self.mixer_adapter(x)
        if self.feed_forward is not None and self.feed_forward_norm is not None:
            x, residual = self.feed_forward_norm(x, residual, context.dropout_seeds)
            x = self.feed_forward(x, context)
            if self.feed_forward_adapter is not None:
                x = self.feed_forward_adapter(x)
        if self.embedding_share is not None:
            assert context.embedding is not None
            residual = kernels.add_scaled(residual, context.embedding, self.embedding_share)
        return x, residual


def _swap_linears(sublayer: Sublayer, spec: LayerSpec) -> Sublayer:
    """Give it packed or LoRA layers in place of its plain ones, if the spec is quantised or has such an adapter."""
    packing = spec.quantization.packing or spec.adapter.packing
    if not (packing or spec.adapter.low_rank):
        return sublayer
    for name, linear in list(sublayer.named_modules()):
        if not isinstance(linear, Linear):
            continue
        if packing:
            linear = PackedLinear(linear, packing, spec.quantization.activations)
        if spec.adapter.spans(declaration(linear.weight).info):
            linear = LoRALinear(linear, spec.adapter)
        sublayer.set_submodule(name, linear)
    return sublayer


class _Blocks(nn.ModuleList):
    """Each block's name is its layer's number in the whole model."""

    def __iter__(self) -> Iterator[Block]:
        return cast(Iterator[Block], super().__iter__())


class Transformer(nn.Module):
    """The whole model, or with `layers` one stage of a pipeline, whose parameters keep their names."""

    def __init__(self, spec: ModelSpec, layers: range | None = None) -> None:
        super().__init__()
        self.spec, layers = spec, layers or range(spec.layers)
        first, self.last = layers.start == 0, layers.stop == spec.layers
        # An embedding that is also the head has to start small, or the first logits are huge.
        embedding_std = GPT2_STD if spec.init == "gpt2" or spec.tied_head else 1.0
        self.embedding = self.positions = self.embedding_ngrams = self.head = None
        # `split` is for tensor parallelism: each rank has some of the "rows", or only the "first" rank has the table.
        if first or (self.last and spec.tied_head):
            self.embedding = Embedding(spec.vocab_size, spec.width, embedding_std, split="rows")
        if first and spec.positions == "learned":
            self.positions = Embedding(spec.context, spec.width, embedding_std, split="first")
        if first and spec.ngram_rows:
            self.embedding_ngrams = NgramEmbedding(spec, embedding_std)
        self.embedding_norm = AddNorm(spec, salt=0) if first and spec.embedding_norm else None

        self.blocks = _Blocks()
        for layer_idx in layers:
            self.blocks.add_module(str(layer_idx), Block(spec.layer(layer_idx)))

        self.norm = AddNorm(spec, salt=2 * layers.stop) if self.last else Add(spec, salt=2 * layers.stop)
        # A tied head is no module at all, so nothing that moves or wraps parameters can untie it.
        if self.last and not spec.tied_head:
            head_std = GPT2_STD if spec.init == "gpt2" else 0.001
            self.head = Linear(spec.width, spec.vocab_size, role="head", std=head_std)
        self.head_ops = HeadOps(spec.logit_cap)

        self.embedding_rows = TokenRows(spec.adapter, spec.width) if spec.adapter.tokens and self.embedding else None
        self.head_rows = TokenRows(spec.adapter, spec.width) if spec.adapter.tokens and self.head else None
        if spec.adapter or spec.quantization:
            for weight in self.parameters():
                weight.requires_grad_(declaration(weight).info.adapter)

    def forward(self, tokens: Tensor, context: ForwardContext | None = None, residual: Tensor | None = None) -> Tensor:
        """From tokens, (batch, length), to the last hidden states, (batch, length, width).

        A stage of a pipeline takes the `residual` that the stage before it returned.
        """
        context = context or ForwardContext()
        positions = self._first_positions(tokens) if context.positions is None else context.positions
        views = context.views or self.full_views(tokens, context.opens_document, context.max_window)
        ropes = {rope: rope.at(positions) for rope in {block.rope for block in self.blocks if block.rope}}
        dropout_seeds = None
        if context.dropout_seeds is not None and (self.spec.dropout or self.spec.attention_dropout):
            dropout_seeds = context.dropout_seeds[:, None] + positions.int()

        x = None
        if residual is None:
            ngrams = self.embedding_ngrams(tokens, views[0], context) if self.embedding_ngrams else None
            x = self.embed(tokens, positions, ngrams)
            if self.embedding_norm is not None:
                x, _ = self.embedding_norm(None, x, None)
        embedding = x if self.spec.embedding_skips else None
        for block, view in zip(self.blocks, views, strict=True):
            rope = ropes[block.rope] if block.rope else None
            layer_context = LayerContext(
                view, positions, rope, dropout_seeds, context.router_stats, block.state_shapes, tokens, embedding
            )
            x, residual = block(x, residual, layer_context)
        if not self.last:
            return self.norm.add(x, residual, dropout_seeds)
        hidden, _ = self.norm(x, residual, dropout_seeds)
        return hidden

    def _first_positions(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if self.spec.positions == "learned" and length > self.spec.context:
            raise ValueError(f"{length} tokens do not fit the model's context of {self.spec.context}")
        return torch.arange(length, device=tokens.device)

    def full_views(
        self, tokens: Tensor, opens_document: Tensor | None = None, max_window: int = 0
    ) -> list[SequenceView]:
        """Each block's view of whole rows. Blocks with the same window share one."""
        windows = [block.spec.window for block in self.blocks]
        if max_window:
            windows = [min(window or max_window, max_window) for window in windows]
        cache_bits = self.spec.quantization.cache_bits
        views = {window: FullSequenceView.of(tokens, window, opens_document, cache_bits) for window in set(windows)}
        return [views[window] for window in windows]

    def embed(self, tokens: Tensor, positions: Tensor, ngrams: Tensor | None) -> Tensor:
        x = self.look_up(tokens) if ngrams is None else self.look_up(tokens) + ngrams
        return x if self.positions is None else x + self.positions(positions)

    def look_up(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        x = self.embedding(tokens)
        return x if self.embedding_rows is None else x + self.embedding_rows.embed(tokens)

    def _head_weight(self) -> tuple[Tensor, TokenRows | None]:
        """The head's matrix, and an adapter's updates to some of its rows."""
        if self.head is not None:
            return self.head.weight, self.head_rows
        assert self.embedding is not None
        return self.embedding.weight, self.embedding_rows

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For a fused loss: the logits before any cap are the first times the transpose of the second."""
        weight, rows = self._head_weight()
        return (hidden, weight) if rows is None else rows.widened(hidden, weight)

    def loss(self, hidden: Tensor, targets: Tensor, z_loss: float = 0.0) -> Tensor:
        """The summed cross-entropy. A negative target is not scored."""
        hidden, weight = self.head_operands(hidden)
        return self.head_ops.loss(hidden, weight, targets, z_loss)

    def summed_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self(tokens), targets)

    def logits(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """In the dtype of `hidden`, unless another is given, which then holds from before the cap."""
        weight, rows = self._head_weight()
        logits = self.head_ops.logits(hidden, weight)
        if rows is not None:  # generation would otherwise copy the head for each token
            logits = logits + self.head_ops.logits(*rows.factors(hidden, len(weight)))
        logits, cap = logits.to(dtype or logits.dtype), self.spec.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """That of its activations."""
        return next(weight.dtype for weight in self.parameters() if weight.is_floating_point())


class Embedding(nn.Module):
    def __init__(self, count: int, width: int, std: float, split: str) -> None:
        super().__init__()
        self.weight = parameter("embedding", count, width, std=std, split=split)

    def forward(self, tokens: Tensor) -> Tensor:
        return kernels.embed(tokens, self.weight)


class HeadOps(nn.Module):
    """The loss and the logits from a head's matrix, which it is given. Tensor parallelism puts its own in its place."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def loss(self, hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float) -> Tensor:
        return kernels.linear_cross_entropy(hidden, weight, targets, cap=self.cap, z_loss=z_loss)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Before the cap."""
        if hidden.is_cuda and weight.requires_grad and torch.is_grad_enabled():
            # Stoker's kernel may finish the gradient on a side stream, which is a race if the head is used twice.
            return F.linear(hidden, weight.to(hidden.dtype))
        return kernels.linear(hidden, weight)


class CausalLM(nn.Module):
    """The module that users see, from token ids to logits. Its parameters are `transformer`'s, under the same names."""

    transformer: Transformer

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.__dict__["transformer"] = transformer  # as a child, it would put its own name before every parameter's
        self._modules, self.training = transformer._modules, transformer.training
        self.used_with_grad = False  # if so, its owner may be changing its weights at any time

    def forward(self, tokens: Tensor, context: ForwardContext | None = None) -> Tensor:
        """From tokens, (batch, length), to logits, (batch, length, vocabulary)."""
        self.used_with_grad |= torch.is_grad_enabled()
        return self.transformer.logits(self.transformer(tokens, context))

    def train(self, mode: bool = True) -> Self:
        self.training = self.transformer.train(mode).training
        return self

    @property
    def spec(self) -> ModelSpec:
        return self.transformer.spec

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def dtype(self) -> torch.dtype:
        return self.transformer.dtype


def build(spec: ModelSpec, weights: Mapping[str, Tensor], fp8: Mapping[str, Tensor] | None = None) -> Transformer:
    """A model whose parameters are the given tensors themselves. Nothing is allocated or copied.

    `fp8` has the scales of the weights that training multiplies in FP8.
    """
    with torch.device("meta"):
        model = Transformer(spec)
    return materialise(model, weights, fp8 or {})


def materialise(model: Transformer, weights: Mapping[str, Tensor], fp8: Mapping[str, Tensor]) -> Transformer:
    """Give a model on the meta device those of `weights` and `fp8` that are its own, and make its constants."""
    names = list(model.state_dict())
    model.load_state_dict({name: weights[name] for name in names}, assign=True)
    device = model.device
    for module in model.modules():
        if isinstance(module, Sublayer | TokenRows):
            module.place_buffers(device)
    for name in fp8.keys() & names:
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, Linear):
            Fp8Linear.convert(owner, fp8[name])
    return model


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a while, and leave the model in the mode that it had."""
    was_training = model.training
    if was_training:
        model.eval()
    try:
        yield
    finally:
        if was_training:
            model.train()
