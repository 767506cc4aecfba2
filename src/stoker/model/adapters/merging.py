"""A model with a LoRA as a plain one, and what tells one base from another."""

from collections.abc import Iterator, Mapping

import torch
import xxhash
from torch import Tensor

from stoker.kernels import Frozen
from stoker.kernels.lora import expand_reference
from stoker.model import AdapterSettings, ModelSpec, frozen_table, layer_of, parameter_table
from stoker.model.parameters import TOKEN_ROWS


class Merged(Mapping[str, Tensor]):
    """The weights of the plain `spec`, each made when it is asked for. They are fp32, which keeps a small update.

    A bottleneck or a prefix cannot be merged, so `spec` keeps it, and only the rows of its tokens go into the tables.
    With `base_only`, the weights are those that a LoRA was trained on, in their own dtype.
    """

    def __init__(self, adapted: ModelSpec, weights: Mapping[str, Tensor], base_only: bool = False) -> None:
        self._adapter, self._weights, self._base_only = adapted.adapter, weights, base_only
        if self._adapter.low_rank:
            self.spec, self._table = adapted.adapted(AdapterSettings()), frozen_table(adapted)
        else:
            self.spec = adapted.adapted(self._adapter.with_tokens(None))
            self._table = parameter_table(self.spec)
        self._dtype = weights["norm.weight"].dtype if base_only else torch.float32

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __getitem__(self, name: str) -> Tensor:
        if name in TOKEN_ROWS and self._adapter.tokens and not self._base_only:
            updates = self._weights[TOKEN_ROWS[name]].float()
            return self._weights[name].float().index_add(0, torch.tensor(self._adapter.tokens), updates)
        if not self._adapter.low_rank:
            return self._weights[name]
        if self._table[name].role != "matrix":
            return self._weights[name].to(self._dtype)
        return expand_reference(self.frozen(name), self._dtype)

    def frozen(self, name: str) -> Frozen:
        """A block's matrix with its update."""
        info, module = self._table[name], name.removesuffix(".weight")
        spans = () if self._base_only else self._adapter.spans(info)
        a, b = (self._weights[f"{module}.lora_{factor}"] if spans else None for factor in "ab")
        layout = info.packing.layout(info.shape[1]) if info.packing else None
        return Frozen(self._weights[name], a, b, spans, self._adapter.scale, layout)


def fingerprint(spec: ModelSpec, weights: Mapping[str, Tensor]) -> str:
    """Of a few of a plain model's weights, which training or merging a LoRA changes. Saving it in bf16 does not."""
    digest = xxhash.xxh3_128()
    matrices = (name for name, info in parameter_table(spec).items() if info.role == "matrix" and not info.adapter)
    last = [name for name in matrices if layer_of(name) == spec.layers - 1]
    for name in ("embedding.weight", *last, "norm.weight"):
        digest.update(weights[name].to("cpu", torch.bfloat16).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
