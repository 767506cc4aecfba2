"""A packed matrix as the tensors of the compressed-tensors format, and back. No level changes on the way.

The format's levels and zero points are signed. In a 32-bit word each has half its range added, and the first is in the
lowest bits. Zero points are packed down the columns.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.errors import StokerError
from stoker.interop.compressed.scheme import Scheme, unreadable
from stoker.interop.shards import FLOATS, Shards
from stoker.messages import log
from stoker.quant import Grid

_SUFFIXES = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "input_scale", "input_zero_point")


def their_tensors(key: str, data: Tensor, columns: int, scheme: Scheme) -> Iterator[tuple[str, Tensor]]:
    """`key` is the matrix's name in a model that is not quantised."""
    levels, (scales, zeros) = scheme.packing.parts(data, columns)
    if not scheme.packed:
        yield from {key: levels, f"{key}_scale": scales.bfloat16()}.items()
        return
    bits, group = scheme.weights.num_bits, scheme.weights.group_size or columns
    ours = torch.arange(0, columns, group) // scheme.packing.group
    yield f"{key}_packed", _into_words(levels if bits == 4 else levels.view(torch.uint8) ^ 128, bits)
    yield f"{key}_shape", torch.tensor(levels.shape)
    yield f"{key}_scale", scales[:, ours].bfloat16()
    if not scheme.weights.symmetric:
        yield f"{key}_zero_point", _into_words(zeros[:, ours].to(torch.uint8).T, bits).T


def _into_words(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    return (
        (codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]).flatten().view(torch.int32).view(len(codes), -1)
    )


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Signed, as floats."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    codes = data if bits == 8 else torch.stack([data & 15, data >> 4], 2).flatten(1)
    return codes[:, :count].float() - 2 ** (bits - 1)


class PackedShards(Shards):
    """It shows each quantised matrix under its usual name, in Stoker's packed format, once that has been required."""

    def __init__(self, folder: Path, name: str, scheme: Scheme) -> None:
        super().__init__(folder, name)
        self._scheme, self._columns = scheme, dict[str, int]()
        if scheme.inputs and (scheme.inputs.sharing != "token" or not scheme.inputs.symmetric):
            log.warning("Stoker rounds the activations of %s in its own way, with a scale for each token.", name)
        if scheme.rounds_cache:
            log.warning("Stoker does not use the scales that %s has for its keys and values.", name)
        scales = (self[key] for key in self._files if key.endswith(".weight_scale"))
        if any(not torch.equal(each.bfloat16().to(each.dtype), each) for each in scales):
            log.warning("Stoker keeps scales in bf16, which moves each weight of %s by up to 0.4%%.", name)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._files if not key.endswith((*_SUFFIXES, ".k_scale", ".v_scale")))

    def require(self, key: str, shape: tuple[int, ...]) -> None:
        module = key.removesuffix(".weight")
        is_matrix, is_quantised = ".layers." in key and len(shape) == 2, f"{key}_scale" in self
        if is_quantised and not is_matrix:
            raise unreadable(self._source, f"even in {module}, and Stoker packs only the blocks' matrices")
        if is_matrix and not is_quantised and key in self:
            raise unreadable(self._source, f"but not in {module}, and Stoker packs all the blocks' matrices alike")
        if not is_matrix:
            return super().require(key, shape)
        (rows, columns), weights = shape, self._scheme.weights
        per_word = 32 // weights.num_bits
        if self._scheme.packed:
            self._require(f"{key}_packed", (rows, -(-columns // per_word)), ["I32"])
        else:
            self._require(key, shape, ["I8" if weights.type == "int" else "F8_E4M3"])
        groups = -(-columns // (weights.group_size or 1)) if weights.sharing == "group" else 1
        grid = (1,) if weights.sharing == "tensor" else (rows, groups)
        self._require(f"{key}_scale", grid, FLOATS)
        if not weights.symmetric and self._packs_zeros:
            self._require(f"{key}_zero_point", (-(-rows // per_word), groups), ["I32"])
        elif not weights.symmetric:
            self._require(f"{key}_zero_point", grid, ["I8"])
        self._check_undeclared(key, rows)
        self._columns[key] = columns
        return None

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
        return self._scheme.packed and self._scheme.weights.sharing != "tensor"

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._columns:
            return super().__getitem__(key)
        stored, weights, packing = super().__getitem__, self._scheme.weights, self._scheme.packing
        columns, bits = self._columns[key], weights.num_bits
        levels = _from_words(stored(f"{key}_packed"), bits, columns) if self._scheme.packed else stored(key).float()
        layout, rows = packing.layout(columns), len(levels)
        theirs = torch.arange(layout.groups) * layout.group // (weights.group_size or 1) * (weights.sharing == "group")

        def regrouped(part: Tensor) -> Tensor:
            return torch.atleast_2d(part).expand(rows, -1)[:, theirs].float()

        zeros = torch.zeros(1) if weights.symmetric else stored(f"{key}_zero_point")
        if not weights.symmetric:
            zeros = regrouped(_from_words(zeros.T, bits, rows).T if self._packs_zeros else zeros)
        # On a grid of whole numbers, so that the levels stay as they are whatever the scales.
        unit, middle = torch.ones(rows, layout.groups), 8 * (bits == 4)
        data = packing.pack(levels, grid=Grid(unit, middle * unit))
        _, scales, rest = layout.sections(data)
        scales.copy_(regrouped(stored(f"{key}_scale")))
        if bits == 4:
            rest.copy_(zeros + middle)
        return data
