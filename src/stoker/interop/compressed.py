"""Quantised Hugging Face folders in the compressed-tensors format, which transformers and vLLM read.

A `Scheme` is the `quantization_config` of config.json. No level changes between Stoker's packed matrices and the
format's tensors. The format's levels and zero points are signed. In a 32-bit word each has half its range added, and
the first is in the lowest bits. Zero points are packed down the columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ValidationError
from torch import Tensor

from stoker.errors import StokerError
from stoker.interop.families import Config, Family
from stoker.interop.shards import FLOATS, Shards
from stoker.messages import log
from stoker.model import ModelSpec, parameter_table
from stoker.quant import Grid, Packing, Quantization
from stoker.quant.packing import SMALLEST_GROUP
from stoker.tokenizer.huggingface import Record

_FORMAT = "compressed-tensors"
_METHOD = "stoker_method"  # the format tells how weights are stored, and not how they were found
_PACKED = "pack-quantized"
_UNPACKED = {"int": "int-quantized", "float": "float-quantized"}
_LARGEST_GROUP = 128  # of vLLM's Marlin kernel
_ALTERNATIVES = {"nf4": "gptq or awq", "llm-int8": "smoothquant"}  # for the methods that the format lacks
_SUFFIXES = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "input_scale", "input_zero_point")


class QuantizationArgs(BaseModel):
    """How weights or inputs are quantised. The names and the defaults are the format's."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | Literal["local"] = False
    actorder: str | bool | None = None

    @property
    def granularity(self) -> str:
        """What shares a scale."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")


class _Group(BaseModel):
    weights: QuantizationArgs
    input_activations: QuantizationArgs | None = None
    output_activations: QuantizationArgs | None = None
    format: str | None = None


class _Config(BaseModel):
    config_groups: dict[str, _Group]
    format: str = "dense"
    quantization_status: str = "initialized"
    kv_cache_scheme: QuantizationArgs | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Scheme:
    """How a folder holds the matrices of a model that Stoker runs with `quantization`."""

    quantization: Quantization
    weights: QuantizationArgs
    inputs: QuantizationArgs | None
    packed: bool  # whether the levels are side by side in 32-bit words
    rounds_cache: bool = False

    @property
    def packing(self) -> Packing:
        assert self.quantization.packing
        return self.quantization.packing

    def as_config(self, head: str) -> Record:
        """The keys for config.json. `head` is the module of the head, which is not quantised."""
        layout = _PACKED if self.packed else _UNPACKED[self.weights.type]
        group = _Group(weights=self.weights, input_activations=self.inputs, format=layout)
        return {
            _METHOD: self.quantization.method,
            "quantization_config": {
                "quant_method": _FORMAT,
                "format": layout,
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"]} | group.model_dump()},
                "ignore": [head],
            },
        }


def scheme_for(spec: ModelSpec, family: Family) -> Scheme | None:
    """The format has no short groups. So groups are cut until they divide every width, and the parts share a scale."""
    quantization, packing = spec.quantization, spec.quantization.packing
    if packing is None:
        return None
    if better := _ALTERNATIVES.get(quantization.method):
        raise _unwritable(
            f"it has no {quantization.method}", f"Quantise the original with --method {better}, or use --format gguf"
        )
    if family.conv1d:
        raise _unwritable(
            f"it cannot quantise the Conv1D layers of {family.architecture}",
            "Use --format gguf, or export the original",
        )
    if quantization.activations:
        kind = "float" if packing.code == "fp8" else "int"
        inputs = QuantizationArgs(type=kind, strategy="token", dynamic=True)
        return Scheme(quantization, QuantizationArgs(type=kind, strategy="channel"), inputs, packed=False)
    widths = [info.shape[1] for info in parameter_table(spec).values() if info.packing]
    if odd := [width for width in widths if width % SMALLEST_GROUP]:
        raise _unwritable(
            f"its groups must divide each matrix, and {odd[0]} columns are no multiple of {SMALLEST_GROUP}",
            "Quantise the original with --method smoothquant or fp8, which have no groups",
        )
    group = math.gcd(packing.group, _LARGEST_GROUP, *widths)
    symmetric = packing.symmetric or packing.code == "int8"
    weights = QuantizationArgs(num_bits=quantization.bits, symmetric=symmetric, strategy="group", group_size=group)
    return Scheme(quantization, weights, None, packed=True)


def _unwritable(reason: str, remedy: str) -> StokerError:
    return StokerError(f"The compressed-tensors format cannot hold this model: {reason}. {remedy}.")


def scheme_in(config: Config, name: str) -> Scheme | None:
    """None for a model that is not quantised."""
    if not (record := config.get("quantization_config")):
        return None
    method = record.get("quant_method") if isinstance(record, dict) else None
    if method != _FORMAT:
        raise unreadable(name, f"in the format of {method or 'another library'}, and Stoker reads only {_FORMAT}")
    try:
        theirs = _Config.model_validate(record)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise unreadable(name, f"and its quantization_config has no valid '{key}'") from None
    groups = [
        each.model_copy(update={"format": each.format or theirs.format}) for each in theirs.config_groups.values()
    ]
    if not groups or any(group != groups[0] for group in groups):
        raise unreadable(name, "but not in one way for all its matrices")
    if obstacle := _obstacle(theirs, groups[0]) or _rounding_obstacle(groups[0].weights, groups[0].input_activations):
        raise unreadable(name, f"with {obstacle}, which Stoker's packed format does not hold")
    weights, inputs = groups[0].weights, groups[0].input_activations
    settings: Record = {"method": "fp8" if weights.type == "float" else "smoothquant"}
    if inputs is None:  # a scale for a whole row is repeated for each group
        method = config[_METHOD] if config.get(_METHOD) in ("gptq", "awq") else "rtn"
        group = min(weights.group_size or 0, 1024) if weights.granularity == "group" else 0
        settings = {"method": method, "bits": weights.num_bits, "group": group}
        settings["symmetric"] = weights.symmetric and weights.num_bits == 4
    packed = groups[0].format == _PACKED
    return Scheme(Quantization.parse(settings), weights, inputs, packed, theirs.kv_cache_scheme is not None)


def _obstacle(config: _Config, group: _Group) -> str | None:
    if config.transform_config:
        return "rotated weights (transform_config)"
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        return "sparse weights (sparsity_config)"
    if config.quantization_status not in ("compressed", "frozen"):  # older releases left compressed weights "frozen"
        return f"weights of the status '{config.quantization_status}'"
    if group.format not in (_PACKED, "naive-quantized", *_UNPACKED.values()):
        return f"the layout '{group.format}'"
    return "rounded outputs" if group.output_activations else None


def _rounding_obstacle(weights: QuantizationArgs, inputs: QuantizationArgs | None) -> str | None:
    code, group = (weights.type, weights.num_bits), weights.group_size or 0
    if code not in (("int", 4), ("int", 8), ("float", 8)):
        return f"{weights.num_bits}-bit weights of the type '{weights.type}'"
    if weights.granularity not in ("group", "channel", "tensor"):
        return f"a scale for each '{weights.granularity}'"
    if weights.granularity == "group" and (group < SMALLEST_GROUP or group.bit_count() != 1):
        return f"groups of {group}"
    if weights.actorder in ("group", "dynamic", True):
        return "groups of columns that are not neighbours (actorder)"
    if weights.num_bits == 8 and not weights.symmetric:
        return "zero points for 8-bit weights"
    if inputs is None:
        return "FP8 weights beside 16-bit activations" if weights.type == "float" else None
    if (inputs.type, inputs.num_bits) != code or weights.num_bits != 8 or weights.granularity == "group":
        return "rounded activations beside weights of another type or in groups"
    return None


def unreadable(name: str, how: str) -> StokerError:
    return StokerError(f"{name} is quantised, {how}. Give the model that it was made from.")


def compressed_tensors(key: str, data: Tensor, columns: int, scheme: Scheme) -> Iterator[tuple[str, Tensor]]:
    """`key` is the matrix's name in a model that is not quantised."""
    levels, (scales, zeros) = scheme.packing.parts(data, columns)
    if not scheme.packed:
        yield key, levels
        yield f"{key}_scale", scales.bfloat16()
        return
    bits, group = scheme.weights.num_bits, scheme.weights.group_size or columns
    own_groups = torch.arange(0, columns, group) // scheme.packing.group  # the one that holds each of the format's
    yield f"{key}_packed", _into_words(levels if bits == 4 else levels.view(torch.uint8) ^ 128, bits)
    yield f"{key}_shape", torch.tensor(levels.shape)
    yield f"{key}_scale", scales[:, own_groups].bfloat16()
    if not scheme.weights.symmetric:
        yield f"{key}_zero_point", _into_words(zeros[:, own_groups].to(torch.uint8).T, bits).T


def _into_words(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    data = codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]
    return data.flatten().view(torch.int32).view(len(codes), -1)


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` signed levels of each row, as floats."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    codes = data if bits == 8 else torch.stack([data & 15, data >> 4], 2).flatten(1)
    return codes[:, :count].float() - 2 ** (bits - 1)


class PackedShards(Shards):
    """It shows each quantised matrix under its usual name, in Stoker's packed format, once that has been required."""

    def __init__(self, folder: Path, name: str, scheme: Scheme) -> None:
        super().__init__(folder, name)
        self._scheme, self._columns = scheme, dict[str, int]()
        if scheme.inputs and (scheme.inputs.granularity != "token" or not scheme.inputs.symmetric):
            log.warning("Stoker rounds the activations of %s in its own way, with a scale for each token.", name)
        if scheme.rounds_cache:
            log.warning("Stoker does not use the scales that %s has for its keys and values.", name)
        scales = (self[key] for key in self._files if key.endswith(".weight_scale"))
        if any(not torch.equal(each.bfloat16().to(each.dtype), each) for each in scales):
            log.warning("Stoker keeps scales in bf16, which moves each weight of %s by up to 0.4%%.", name)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._files if not key.endswith((*_SUFFIXES, ".k_scale", ".v_scale")))

    def require(self, key: str, shape: tuple[int, ...], packed: bool = False) -> None:
        module = key.removesuffix(".weight")
        is_quantised = f"{key}_scale" in self
        if is_quantised and not packed:
            raise unreadable(self._source, f"even in {module}, and Stoker packs only the blocks' matrices")
        if packed and not is_quantised and key in self:
            raise unreadable(self._source, f"but not in {module}, and Stoker packs all the blocks' matrices alike")
        if not packed:
            super().require(key, shape)
            return
        (rows, columns), weights = shape, self._scheme.weights
        per_word = 32 // weights.num_bits
        if self._scheme.packed:
            self._require(f"{key}_packed", (rows, math.ceil(columns / per_word)), ["I32"])
        else:
            self._require(key, shape, ["I8" if weights.type == "int" else "F8_E4M3"])
        groups = math.ceil(columns / (weights.group_size or 1)) if weights.granularity == "group" else 1
        grid = (1,) if weights.granularity == "tensor" else (rows, groups)
        self._require(f"{key}_scale", grid, FLOATS)
        if not weights.symmetric and self._packs_zeros:
            self._require(f"{key}_zero_point", (math.ceil(rows / per_word), groups), ["I32"])
        elif not weights.symmetric:
            self._require(f"{key}_zero_point", grid, ["I8"])
        self._check_undeclared(key, rows)
        self._columns[key] = columns

    def _check_undeclared(self, key: str, rows: int) -> None:
        """Tensors that config.json gives no use for, and that would change the weights."""
        if (order := f"{key}_g_idx") in self and (self[order].diff() < 0).any():
            raise unreadable(self._source, f"with groups of columns that are not neighbours ('{order}')")
        if self._scheme.weights.symmetric and (name := f"{key}_zero_point") in self:
            zeros, bits = self[name], self._scheme.weights.num_bits
            is_packed = zeros.dtype == torch.int32 and zeros.dim() == 2
            if (_from_words(zeros.T, bits, rows) if is_packed else zeros.float()).any():
                raise StokerError(
                    f"{self._source} has zero points in '{name}', but its config.json calls the weights symmetric. "
                    'Set "symmetric": false there.'
                )

    @property
    def _packs_zeros(self) -> bool:
        return self._scheme.packed and self._scheme.weights.granularity != "tensor"

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._columns:
            return super().__getitem__(key)
        stored, weights, packing = super().__getitem__, self._scheme.weights, self._scheme.packing
        columns, bits = self._columns[key], weights.num_bits
        levels = _from_words(stored(f"{key}_packed"), bits, columns) if self._scheme.packed else stored(key).float()
        layout, rows = packing.layout(columns), len(levels)
        stored_groups = torch.zeros(layout.groups, dtype=torch.long)  # the format's group that holds each of Stoker's
        if weights.granularity == "group":
            stored_groups = torch.arange(layout.groups) * layout.group // (weights.group_size or 1)

        def regrouped(part: Tensor) -> Tensor:
            return torch.atleast_2d(part).expand(rows, -1)[:, stored_groups].float()

        zeros = torch.zeros(1)
        if not weights.symmetric:
            zeros = stored(f"{key}_zero_point")
            zeros = regrouped(_from_words(zeros.T, bits, rows).T if self._packs_zeros else zeros)
        # Packed on a grid of whole numbers, so that the levels stay as they are whatever the scales.
        unit, middle = torch.ones(rows, layout.groups), 8 if bits == 4 else 0
        data = packing.pack(levels, grid=Grid(unit, middle * unit))
        _, scales, zero_points = layout.sections(data)
        scales.copy_(regrouped(stored(f"{key}_scale")))
        if bits == 4:
            zero_points.copy_(zeros + middle)
        return data
