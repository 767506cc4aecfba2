"""A LoRA in peft's format, on its base.

Stoker's LoRA has one rank and one scale, in every layer. Zeros stand in where peft's has less, and B takes up any
other scale. What it has outside the blocks' matrices, such as a trained head, goes into the base.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.checkpoint.bundle import Bundle, Origin
from stoker.checkpoint.hf_records import read_json
from stoker.checkpoint.hf_tokenizer import SETTINGS, read_model_tokenizer, read_template, vocabulary_files
from stoker.checkpoint.sampling import read_sampling
from stoker.errors import StokerError
from stoker.interop.families import family_of
from stoker.interop.peft_config import ADAPTER_CONFIG, MERGE_IT, LoraConfig
from stoker.interop.shards import opened
from stoker.interop.weights import their_names
from stoker.model import AdapterSettings, ModelSpec, parameter_table
from stoker.model.adapters.merging import fingerprint
from stoker.model.adapters.settings import TARGETS

ADAPTER_WEIGHTS, ORIGIN, INCLUDED_BASE = "adapter_model.safetensors", "stoker_base.json", "base"
PREFIX = "base_model.model."  # of every tensor's name
TOKEN_ROWS_KEY = "token_adapter.trainable_tokens_delta"  # despite the name, the rows take the place of the base's


def read_folder(folder: Path, name: str, config: LoraConfig, base: Bundle, base_name: str) -> Bundle:
    if novelty := base.spec.novelty:
        raise StokerError(f"{name} is a LoRA, which Stoker puts only on dense transformers. {base_name} has {novelty}.")
    tensors, origin = _Tensors(folder, name, config, base_name), Origin(base_name, fingerprint(base.spec, base.weights))
    if read_json(folder / ORIGIN, optional=True).get("fingerprint", origin.fingerprint) != origin.fingerprint:
        raise tensors.another_base(f"its weights differ. To use the two together anyway, delete {folder / ORIGIN}")
    updates = {key: update for key, update in _updates(base.spec, tensors) if update}
    spec, changed = _outside(base, tensors)
    tensors.require_all_used()
    known = None if changed else origin  # or else the base is no longer the one of that name
    if updates:
        rank = max(len(a) for a, _ in updates.values())
        targets = {target for _, _, target in updates}
        try:
            adapter = AdapterSettings.parse({"kind": "lora", "rank": rank, "targets": sorted(targets)})
        except StokerError as error:
            raise StokerError(f"{name} cannot be loaded. {error}") from None
        spec = spec.adapted(adapter.model_copy(update={"alpha": float(f"{config.scale() * rank:.12g}")}))
        changed |= _factors(spec, updates)
    tokenizer = base.tokenizer
    if vocabulary_files(folder):  # training may have added tokens or a chat template
        ids = {"bos_token_id": tokenizer.begin_id, "eos_token_id": [tokenizer.end_id, *sorted(tokenizer.stop_ids)]}
        tokenizer = read_model_tokenizer(folder, name, ids | {"model_type": family_of(spec)}, spec.vocab_size)
    elif template := read_template(folder, read_json(folder / SETTINGS, optional=True)):
        tokenizer = tokenizer.changed(chat_template=template)
    if tokenizer.vocab_size > spec.vocab_size:
        raise tensors.another_base("its embedding has too few rows for the base's tokens")
    layers: list[Any] = [changed, base.weights]
    sampling = read_sampling(folder) or base.sampling
    return replace(base, spec=spec, weights=ChainMap(*layers), tokenizer=tokenizer, origin=known, sampling=sampling)


class _Tensors:
    """The adapter's file, from which each tensor is taken once."""

    def __init__(self, folder: Path, name: str, config: LoraConfig, base_name: str) -> None:
        self._config, self._name, self._base_name, self._file = config, name, base_name, folder / ADAPTER_CONFIG
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise StokerError(f"{name} has no {ADAPTER_WEIGHTS}. Stoker reads weights only as safetensors.")
        with opened(folder / ADAPTER_WEIGHTS) as stored:
            used = (key for key in stored.keys() if ".original_module." not in key)  # noqa: SIM118
            wrapper = re.compile(r"\.((token_adapter\.)?base_layer|modules_to_save)\.")
            keys = {key: wrapper.sub(".", key.removeprefix(PREFIX)) for key in used}
            self.left = {short: stored.get_tensor(key).float() for key, short in keys.items()}
        self.wrapped = {short for key, short in keys.items() if ".base_layer." in key}  # the base's own, and no copies
        if not self.left:
            raise StokerError(f"{folder / ADAPTER_WEIGHTS} holds no tensors.")

    def another_base(self, how: str) -> StokerError:
        return StokerError(
            f"{self._name} is an adapter for another base than {self._base_name}: {how}. "
            f"Its base is named by base_model_name_or_path in {self._file}."
        )

    def in_block(self, module: str, layer: int, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
        update, listed = self.update(module, shape), self._config.adapts(module, layer)
        if listed and not update:
            raise self.another_base(f"it has no update for the base's {module}, which is among its target_modules")
        if update and listed is False:
            raise StokerError(f"{self._name} has an update for {module}, which {self._file} leaves out of its targets.")
        return update

    def update(self, module: str, shape: tuple[int, ...], key: str = "lora_{}.weight") -> tuple[Tensor, Tensor] | None:
        """A, and B times its scale, if the module of this shape, (outputs, inputs), has them."""
        a, b = (self.left.pop(f"{module}.{key.format(side)}", None) for side in "AB")
        if a is None and b is None:
            return None
        if a is None or b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1] or not len(a):
            raise StokerError(f"In {self._name}, the two factors of {module} are incomplete or do not fit each other.")
        if (len(b), a.shape[1]) != shape:
            raise self.another_base(f"it has {module} as {(len(b), a.shape[1])}, and the base has it as {shape}")
        if len(a) != (rank := self._config.rank(module)):
            raise StokerError(f"In {self._name}, {module} has the rank {len(a)}, and {self._file} says {rank:g}.")
        return a, b * self._config.scale(module)

    def with_token_rows(self, module: str, table: Tensor) -> Tensor:
        """`table`, with the rows that the adapter has for `module`."""
        rows, tokens = self.left.pop(f"{module}.{TOKEN_ROWS_KEY}"), self._config.tokens_of(module)
        if not tokens or rows.shape != (len(tokens), table.shape[1]) or max(tokens) >= len(table):
            raise self.another_base(f"its rows of {module} do not fit the base and its trainable_token_indices")
        return table.index_copy(0, torch.tensor(tokens), rows)

    def require_all_used(self) -> None:
        if key := next(iter(self.left), None):
            if ".lora_" in key:
                raise self.another_base(f"the base has no {key.partition('.lora_')[0]}")
            raise StokerError(f"{self._name} replaces {key}, where Stoker takes only a low-rank update. {MERGE_IT}")


_Place = tuple[int, str, str]  # a layer, a matrix and a target


def _updates(spec: ModelSpec, tensors: _Tensors) -> Iterator[tuple[_Place, tuple[Tensor, Tensor] | None]]:
    table = parameter_table(spec)
    for layer in range(spec.layers):
        for matrix, targets in TARGETS.items():
            info = table[name := f"blocks.{layer}.{matrix}.weight"]
            modules = [key.removesuffix(".weight") for key in their_names(name, spec)]
            places = [(layer, matrix, target) for target in targets[-len(info.segments) :]]
            if len(modules) == len(places):
                for place, module, rows in zip(places, modules, info.segments, strict=True):
                    yield place, tensors.in_block(module, layer, (rows, info.shape[1]))
            elif fused := tensors.in_block(modules[0], layer, info.shape):  # GPT-2's Q, K and V share their A
                yield from zip(places, ((fused[0], b) for b in fused[1].split(info.segments)), strict=True)


def _factors(spec: ModelSpec, updates: Mapping[_Place, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    table, adapter, factors = parameter_table(spec), spec.adapter, {}
    for layer in range(spec.layers):
        for matrix, targets in TARGETS.items():
            info, pairs = table[f"blocks.{layer}.{matrix}.weight"], []
            for target, rows in zip(targets[-len(info.segments) :], info.segments, strict=True):
                if target in adapter.targets:
                    a, b = updates.get((layer, matrix, target), (torch.zeros(0, info.shape[1]), torch.zeros(rows, 0)))
                    short = adapter.rank - len(a)
                    pairs.append((F.pad(a, (0, 0, 0, short)), F.pad(b, (0, short)) / adapter.scale))
            for side, parts in zip("ab", zip(*pairs, strict=True), strict=False):
                factors[f"blocks.{layer}.{matrix}.lora_{side}"] = torch.cat(parts)
    return factors


def _outside(base: Bundle, tensors: _Tensors) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The embeddings, the head, norms and biases that the adapter replaces or updates, and the spec that they need."""
    spec, changed = base.spec, dict[str, Tensor]()
    untied = spec.model_copy(update={"tied_head": False})
    ends = [their_names(name, untied)[0] for name in ("embedding.weight", "head.weight")]
    for key, other in (ends, ends[::-1]) if spec.tied_head else ():
        if key in tensors.wrapped:
            tensors.left.setdefault(other, tensors.left[key])
    for name, info in parameter_table(untied).items():
        keys = their_names(name, untied)
        if info.role == "matrix" or not any(key in tensors.left for key in keys):
            continue
        if len(keys) == 1:
            changed[name] = tensors.left.pop(keys[0])
        else:  # it may replace only some of a fused tensor
            own = zip(keys, base.weights[name].float().split(info.segments), strict=True)
            changed[name] = torch.cat([tensors.left.pop(key, part).flatten() for key, part in own])
        resized = keys[0] in ends and changed[name].shape[1:] == info.shape[1:]
        if not resized and changed[name].numel() != info.size:
            raise tensors.another_base(f"{keys[0]} has another shape")
        changed[name] = changed[name].view(-1, *info.shape[1:])

    def current(name: str) -> Tensor:
        tied = name == "head.weight" and spec.tied_head
        return changed[name] if name in changed else base.weights["embedding.weight" if tied else name].float()

    embedding_module, head_module = (key.removesuffix(".weight") for key in ends)
    if f"{embedding_module}.{TOKEN_ROWS_KEY}" in tensors.left:
        shared = spec.tied_head and torch.equal(current("embedding.weight"), current("head.weight"))
        changed["embedding.weight"] = tensors.with_token_rows(embedding_module, current("embedding.weight"))
        if shared:
            changed["head.weight"] = changed["embedding.weight"]
    if f"{head_module}.{TOKEN_ROWS_KEY}" in tensors.left:
        changed["head.weight"] = tensors.with_token_rows(head_module, current("head.weight"))
    for name, info in parameter_table(untied).items():
        module = their_names(name, untied)[0].removesuffix(".weight")
        if info.role in ("embedding", "head") and any(key.startswith(f"{module}.lora_") for key in tensors.left):
            weight = current(name) if info.role == "head" else current(name).T
            key = "lora_{}.weight" if info.role == "head" else "lora_embedding_{}"
            if update := tensors.update(module, tuple(weight.shape), key):
                weight = weight + update[1] @ update[0]
                changed[name] = weight if info.role == "head" else weight.T.contiguous()
    if changed.keys() & {"embedding.weight", "head.weight"}:
        embedding, head = current("embedding.weight"), current("head.weight")
        if embedding.shape != head.shape:
            raise tensors.another_base("their vocabularies have different sizes")
        tied = spec.tied_head and torch.equal(embedding, head)
        spec = spec.model_copy(update={"vocab_size": len(head), "tied_head": tied})
        changed = {name: weight for name, weight in changed.items() if name != "head.weight"}
        changed |= {} if tied else {"head.weight": head}
    return spec, changed
