"""The maximal update parametrisation, muP (Yang et al. 2022): rates tuned at `model.base_width` suit any width.

For a model m times as wide, the blocks' matrices take steps 1/m as large under Adam, and the logits are 1/m as large.
That factor is held in the last norm's gain, so the forward pass and an export need nothing new, and the head may be
tied. At the base width nothing changes. Attention keeps its usual scale, so add heads and keep their size.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from stoker.model.spec import ModelSpec

if TYPE_CHECKING:
    from stoker.model.parameters import ParameterInfo


def widened(table: "dict[str, ParameterInfo]", spec: ModelSpec) -> "dict[str, ParameterInfo]":
    if not spec.base_width:
        return table
    times = spec.width / spec.base_width

    def scaled(name: str, info: "ParameterInfo") -> "ParameterInfo":
        if info.role == "matrix":  # `fan_in` already starts a wider one smaller
            return replace(info, mup_width_mult=times, std=info.std / times**0.5 if spec.init == "gpt2" else info.std)
        return replace(info, mup_width_mult=times) if name.startswith("norm.") else info

    return {name: scaled(name, info) for name, info in table.items()}
