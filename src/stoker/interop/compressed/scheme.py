"""A model's quantisation as the `quantization_config` of its config.json, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from stoker.checkpoint.hf_records import Record
from stoker.errors import StokerError
from stoker.model import ModelSpec
from stoker.quant import Packing, Quantization
from stoker.quant.packing import SMALLEST_GROUP

_FORMAT = "compressed-tensors"
_METHOD = "stoker_method"  # the format tells how weights are stored, and not how they were found
_PACKED = "pack-quantized"
_UNPACKED = {"int": "int-quantized", "float": "float-quantized"}
_LARGEST_GROUP = 128  # of vLLM's Marlin kernel
_STAND_INS = {"nf4": "gptq or awq", "llm-int8": "smoothquant"}


class Rounding(BaseModel):
    """Of weights or of inputs. The names and the defaults are the format's."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | Literal["local"] = False
    actorder: str | bool | None = None

    @property
    def sharing(self) -> str:
        """What shares a scale."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")


class _Group(BaseModel):
    weights: Rounding
    input_activations: Rounding | None = None
    output_activations: Rounding | None = None
    format: str | None = None


class _Config(BaseModel):
    config_groups: dict[str, _Group]
    format: str = "dense"
    quantization_status: str = "initialized"
    kv_cache_scheme: Rounding | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Scheme:
    """How a folder holds the matrices of a model that Stoker runs with `quantization`."""

    quantization: Quantization
    weights: Rounding
    inputs: Rounding | None
    packed: bool  # whether the levels are side by side in 32-bit words
    rounds_cache: bool = False

    @property
    def packing(self) -> Packing:
        assert self.quantization.packing
        return self.quantization.packing

    def as_config(self) -> Record:
        layout = _PACKED if self.packed else _UNPACKED[self.weights.type]
        group = _Group(weights=self.weights, input_activations=self.inputs, format=layout)
        return {
            _METHOD: self.quantization.method,
            "quantization_config": {
                "quant_method": _FORMAT,
                "format": layout,
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"]} | group.model_dump()},
                "ignore": ["lm_head"],
            },
        }


def scheme_for(spec: ModelSpec) -> Scheme | None:
    """The format has no short groups. So groups are cut until they divide every width, and the parts share a scale."""
    quantization, packing = spec.quantization, spec.quantization.packing
    if packing is None:
        return None
    if better := _STAND_INS.get(quantization.method):
        raise _unwritable(
            f"it has no {quantization.method}", f"Quantise the original with --method {better}, or use --format gguf"
        )
    if spec.positions == "learned":
        raise _unwritable("it cannot quantise GPT-2's Conv1D layers", "Use --format gguf, or export the original")
    if quantization.activations:
        kind = "float" if packing.code == "fp8" else "int"
        inputs = Rounding(type=kind, strategy="token", dynamic=True)
        return Scheme(quantization, Rounding(type=kind, strategy="channel"), inputs, packed=False)
    widths = (spec.width, spec.qkv_widths[0], spec.hidden)
    if odd := [width for width in widths if width % SMALLEST_GROUP]:
        raise _unwritable(
            f"its groups must divide each matrix, and {odd[0]} columns are no multiple of {SMALLEST_GROUP}",
            "Quantise the original with --method smoothquant or fp8, which have no groups",
        )
    group, symmetric = math.gcd(packing.group, _LARGEST_GROUP, *widths), packing.symmetric or packing.code == "int8"
    weights = Rounding(num_bits=quantization.bits, symmetric=symmetric, strategy="group", group_size=group)
    return Scheme(quantization, weights, None, packed=True)


def _unwritable(reason: str, remedy: str) -> StokerError:
    return StokerError(f"The compressed-tensors format cannot hold this model: {reason}. {remedy}.")


def scheme_in(config: Mapping[str, Any], name: str) -> Scheme | None:
    """None for a model that is not quantised."""
    if not (record := config.get("quantization_config")):
        return None
    if (method := record.get("quant_method") if isinstance(record, dict) else None) != _FORMAT:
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
        group = min(weights.group_size or 0, 1024) if weights.sharing == "group" else 0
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


def _rounding_obstacle(weights: Rounding, inputs: Rounding | None) -> str | None:
    code, group = (weights.type, weights.num_bits), weights.group_size or 0
    if code not in (("int", 4), ("int", 8), ("float", 8)):
        return f"{weights.num_bits}-bit weights of the type '{weights.type}'"
    if weights.sharing not in ("group", "channel", "tensor"):
        return f"a scale for each '{weights.sharing}'"
    if weights.sharing == "group" and (group < SMALLEST_GROUP or group.bit_count() != 1):
        return f"groups of {group}"
    if weights.actorder in ("group", "dynamic", True):
        return "groups of columns that are not neighbours (actorder)"
    if weights.num_bits == 8 and not weights.symmetric:
        return "zero points for 8-bit weights"
    if inputs is None:
        return "FP8 weights beside 16-bit activations" if weights.type == "float" else None
    if (inputs.type, inputs.num_bits) != code or weights.num_bits != 8 or weights.sharing == "group":
        return "rounded activations beside weights of another type or in groups"
    return None


def unreadable(name: str, how: str) -> StokerError:
    return StokerError(f"{name} is quantised, {how}. Give the model that it was made from.")
