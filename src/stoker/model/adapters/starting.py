"""The first weights of an adapter for a trained model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, cast

import torch
from torch import Tensor

from stoker import kernels
from stoker.model import AdapterSettings, ForwardContext, ModelSpec, Transformer, initial_weights, trained_table
from stoker.model.transformer import materialise
from stoker.model.view import SequenceView


def new_adapter(
    spec: ModelSpec, base: Mapping[str, Tensor], seed: int, text: Sequence[int], device: torch.device
) -> dict[str, Tensor]:
    """In fp32 on the CPU. A prefix starts as the keys and values of some `text`, since random ones train badly."""
    weights = dict(initial_weights(spec, seed, torch.device("cpu"), trained_table(spec)))
    if spec.adapter.kind == "prefix":
        weights.update(_prefix_of(list(islice(cycle(text), spec.adapter.length)), spec, base, device))
    return weights


class _RecordingView:
    """A sequence view that keeps its layer's keys and values."""

    def attend(self, qkv: Tensor, kv_heads: int, *_: Any, gates: Tensor | None = None) -> Tensor:
        self.prefix = qkv[0, :, -2 * kv_heads :].flatten(1).T.contiguous().cpu()
        return kernels.attend(qkv, kv_heads, gates=gates)


def _prefix_of(
    ids: list[int], spec: ModelSpec, base: Mapping[str, Tensor], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """A layer at a time, because the model may not fit one device. Rotary positions put the text just before 0."""
    plain, tokens = spec.adapted(AdapterSettings()), torch.tensor([ids], device=device)
    positions = torch.arange(len(ids), device=device)
    positions = positions - len(ids) if spec.positions == "rotary" else positions % spec.context
    residual = None
    for layer_idx in range(spec.layers):
        with torch.device("meta"):
            stage = Transformer(plain, range(layer_idx, layer_idx + 1))
        materialise(stage, {name: base[name].to(device, torch.float32) for name, _ in stage.named_parameters()}, {})
        view = _RecordingView()
        with torch.no_grad(), kernels.use("reference"):
            residual = stage.eval()(tokens, ForwardContext(positions, views=[cast(SequenceView, view)]), residual)
        yield f"blocks.{layer_idx}.mixer.prefix", view.prefix
