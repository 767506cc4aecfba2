"""The table of a model's parameters, by name, and what follows from it: counts, FLOPs and initial values.

Initialisation, the optimizer, export and sizing read this table instead of inspecting a model, so it survives whatever
wraps or shards the tensors. It is gathered from one block of each kind on the meta device, so it allocates nothing.
"""

import math
from collections.abc import Container, Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import cast

import torch
import xxhash
from torch import Tensor

from stoker.model.plugins import build_seeded
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import GPT2_STD as GPT2_STD
from stoker.model.sublayer import ParameterInfo as ParameterInfo
from stoker.model.sublayer import declared_parameters
from stoker.model.transformer import Block, Transformer

Table = dict[str, ParameterInfo]

# For a table, the adapter's updates to the rows of `adapter.tokens`. A tied head shares the embedding's.
TOKEN_ROWS = {"embedding.weight": "embedding_rows.weight", "head.weight": "head_rows.weight"}
TIED = ("embedding.weight", "embedding_rows.weight")  # what a tied head reads


def parameter_table(spec: ModelSpec) -> Table:
    """The base's parameters in the order of the forward pass, and then the adapter's."""
    layers = spec.layer_specs if spec.unverified else spec.distinct_layers  # a plug-in's shapes may depend on its place
    blocks = [_block_table(spec, layer) for layer in layers]
    table: Table = {}
    for name, info in _outer_table(spec.model_copy(update={"layers": 0})).items():
        if name == "norm.weight":  # the blocks come before the last norm
            for layer_idx in range(spec.layers):
                table |= {f"blocks.{layer_idx}.{key}": each for key, each in blocks[layer_idx % len(blocks)].items()}
        # Under muP (see below), the logits are smaller by the width's factor, which is held in the last norm's gain.
        table[name] = replace(info, mup_width_mult=_mup_width_mult(spec)) if name.startswith("norm.") else info
    if not (spec.adapter or spec.quantization):
        return table
    base = {name: replace(info, frozen=True) for name, info in table.items() if not info.adapter}
    return base | {name: info for name, info in table.items() if info.adapter}


@lru_cache(maxsize=1024)
def _outer_table(without_blocks: ModelSpec) -> Table:
    with torch.device("meta"):
        return declared_parameters(Transformer(without_blocks))


@lru_cache(maxsize=1024)
def _declared_in_block(layer: LayerSpec, kinds: Hashable, layer_idx: int) -> Table:
    """The last two arguments only tell apart what the specs' equality does not."""
    with torch.device("meta"):
        return declared_parameters(Block(layer))


def _block_table(spec: ModelSpec, layer: LayerSpec) -> Table:
    declared = _declared_in_block(layer, cast(Hashable, tuple(layer.kinds)), layer.layer_idx)
    return {
        name: _scaled_matrix(info, spec) if info.role == "matrix" and not info.adapter else info
        for name, info in declared.items()
    }


def _mup_width_mult(spec: ModelSpec) -> float:
    return spec.width / spec.base_width if spec.base_width else 1.0


def _scaled_matrix(info: ParameterInfo, spec: ModelSpec) -> ParameterInfo:
    """A block's matrix with its initial deviation and its factor under muP.

    `gpt2` initialisation follows Radford et al. 2019. `fan_in` keeps activations at unit size, and starts each
    sublayer's output at zero, so that a new block changes nothing.

    Under the maximal update parametrisation, muP (Yang et al. 2022), rates tuned at `model.base_width` suit any width.
    For a model m times as wide, the blocks' matrices take steps 1/m as large under Adam, and the logits are 1/m as
    large. So the forward pass and an export need nothing new, and the head may be tied. Attention keeps its usual
    scale, so a wider model should add heads and keep their size.
    """
    width_mult, writes_residual = _mup_width_mult(spec), info.split == "columns"
    if info.std or info.special_init or info.module_init:
        std = info.std
    elif spec.init == "gpt2":
        std = GPT2_STD / math.sqrt(2 * spec.layers) if writes_residual else GPT2_STD
        std /= width_mult**0.5
    else:
        std = 0.0 if writes_residual else info.shape[1] ** -0.5
    return replace(info, std=std, mup_width_mult=width_mult)


def trained_table(spec: ModelSpec) -> Table:
    return {name: info for name, info in parameter_table(spec).items() if not info.frozen}


def frozen_table(spec: ModelSpec) -> Table:
    return {name: info for name, info in parameter_table(spec).items() if info.frozen}


def layer_of(name: str) -> int | None:
    """The block that a parameter belongs to, if any."""
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def parameter_count(spec: ModelSpec) -> int:
    return sum(info.size for info in parameter_table(spec).values())


def active_count(spec: ModelSpec) -> int:
    """The parameters without the experts that a token does not use."""
    return sum(info.active_size for info in parameter_table(spec).values())


def trained_count(spec: ModelSpec) -> int:
    return sum(info.size for info in trained_table(spec).values())


def flops_per_token(spec: ModelSpec) -> int:
    """Matmul FLOPs to train on a token: 6 for a weight that it uses or 4 if frozen, and a full context's attention."""
    table = parameter_table(spec)
    multiplied = [info for info in table.values() if info.role == "matrix"]
    multiplied.append(table.get("head.weight") or table["embedding.weight"])
    flops = sum((4 if info.frozen else 6) * info.active_size for info in multiplied)
    for layer, count in spec.layer_counts:
        for sublayer in layer.sublayers:
            flops += 3 * count * (sublayer.key_flops * spec.context // 2 + sublayer.state_flops)
    return flops


def initial_weights(
    spec: ModelSpec, seed: int, device: torch.device, only: Container[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Fresh fp32 weights, one at a time. Each depends only on the seed, its name and the kind of device."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu")

    def seed_of(name: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{seed}:{name}".encode())

    @lru_cache(maxsize=1)
    def built_sublayer(layer_idx: int, attribute: str) -> torch.nn.Module:
        layer = spec.layer(layer_idx)
        kind = layer.kinds[0 if attribute == "mixer" else 1]
        return build_seeded(kind, layer, seed_of(f"blocks.{layer_idx}.{attribute}"))

    for name, info in parameter_table(spec).items():
        if only is not None and name not in only:
            continue
        constant = 1 / info.mup_width_mult if info.role == "gain" else 0.0
        weight = torch.full(info.shape, constant, device=generator.device)
        if info.module_init:
            _, layer_idx, attribute, own_name = name.split(".", 3)
            weight.copy_(built_sublayer(int(layer_idx), attribute).get_parameter(own_name).detach())
        elif info.special_init:
            with torch.device("cpu"):
                weight.copy_(info.special_init(info.shape[-1], (layer_of(name) or 0) / spec.layers))
        elif info.std:
            weight.normal_(constant, info.std, generator=generator.manual_seed(seed_of(name)))
        yield name, weight.to(device)
