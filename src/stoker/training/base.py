"""The model that a run starts from: `--from`."""

import json
import math
import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.config import Table, flatten, merge
from stoker.corpus import Source, local_path
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.interop import as_start, merged, open_model
from stoker.messages import log
from stoker.model import AdapterSettings, ModelSpec, trained_table
from stoker.model.adapters.tokens import untrained_tokens
from stoker.model.kinds import FeedForwardKind, Mixer, pattern
from stoker.model.parameters import GPT2_STD, TOKEN_ROWS
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.extend_vocab import old_pieces
from stoker.training.methods.distill.layers import thinned
from stoker.training.settings import BaseSettings, RunSettings, section

# No weight's shape or meaning rests on these.
_FREE = ("context", "dropout", "window", "rope_", "experts.capacity", "experts.balance_loss", "experts.z_loss")
_SCANNED_TOKENS = 2**22  # at a time
FROZEN_EMBEDDINGS = (
    "An adapter leaves the embeddings frozen, so new tokens could not be learnt. "
    "Extend the vocabulary in a run without one."
)


class Base:
    def __init__(self, model: Source, adapter: AdapterSettings | None = None) -> None:
        """`adapter` is the one that a run will train on it."""
        self.name, self._stored = os.fspath(model), open_model(model, merge=False)
        if adapter is not None and (quantization := self._stored.spec.quantization):
            raise StokerError(
                f"{self.name} is quantised, by {quantization.method} to {quantization.bits} bits, and packed weights "
                "cannot be trained. Start from the model that it was made from, and quantise the result. "
                "To train with a base in 4 bits, give that model --set adapter.kind=qlora."
            )
        own = self._stored.spec.adapter
        if adapter and own == adapter.with_tokens(own.tokens):  # a run may add to the tokens of the adapter
            adapter = own
        self.bundle = merged(self._stored) if adapter is None else as_start(self._stored, model, adapter)
        path = local_path(model)
        self.folder = path.resolve() if path.exists() else None  # None: it is on the hub

    @cached_property
    def identity(self) -> str:
        """Of the model as it is stored, wherever it lies. The bits of a merged LoRA would depend on the CPU."""
        bundle, tokenizer = self._stored, self._stored.tokenizer
        described = [bundle.spec.model_dump(exclude_defaults=True), tokenizer.definition, tokenizer.chat_template]
        described += [bundle.spec.adapter.model_dump(exclude_none=True)] if bundle.spec.adapter else []
        described += filter(None, [bundle.spec.quantization.model_dump(exclude_defaults=True)])
        digest = xxhash.xxh3_128(json.dumps(described, sort_keys=True).encode())
        for name in sorted(bundle.weights):
            digest.update(bundle.weights[name].contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def overlaps(self, out: Path) -> bool:
        """Whether one of the two folders holds the other."""
        own, other = self.folder, out.resolve()
        return own is not None and (own.is_relative_to(other) or other.is_relative_to(own))

    def require_ids(self, data: Dataset, adapter: AdapterSettings, grown: Tokenizer | None = None) -> None:
        """Prepared data may have further tokens, after all of the base's, or of those it has `grown` to."""
        own, other = grown or self.bundle.tokenizer, data.tokenizer
        shared = min(own.vocab_size, max(other.vocab_size, self.bundle.tokenizer.vocab_size))
        if any(own.spelling(token) != other.spelling(token) for token in range(shared)):
            raise StokerError(
                f"{data.folder} was prepared with another tokenizer than that of {self.name}. "
                f"Train on its sources, or prepare them again with --tokenizer {self.name}."
            )
        if adapter and other.vocab_size > own.vocab_size:
            raise StokerError(FROZEN_EMBEDDINGS)

    def with_token_rows(self, settings: RunSettings, *datasets: Dataset | None) -> RunSettings:
        """An adapter also trains the rows of the untrained tokens in its examples, or the model could never stop."""
        if not settings.adapter:
            return settings
        tokenizer, tokens = self.bundle.tokenizer, settings.adapter.tokens
        if tokens is None:
            used = {token for data in datasets if data for token in _added_tokens_in(data)}
            tokens = tuple(untrained_tokens(used, tokenizer, self.bundle.weights))
        if not (tokens := tuple(sorted({*tokens, *(self.bundle.spec.adapter.tokens or ())}))):
            return settings
        names = ", ".join(tokenizer.spelling(token) for token in tokens[:8]) + (", ..." if len(tokens) > 8 else "")
        log.info("The embeddings of these tokens train with the adapter (adapter.tokens): %s", names)
        return settings.changed({"adapter": {"tokens": tokens}})

    def spec_for(self, request: Table) -> Table:
        """The base's spec with the changes that the request may make to it."""
        spec, asked = self.bundle.spec, section(request, "model")
        asked = {key: value for key, value in asked.items() if value is not None}
        own = spec.model_dump()
        fixed = {key: value for key, value in flatten(own).items() if not key.startswith(_FREE)}
        if spec.experts.bias_step and section(asked, "experts").get("bias_step"):  # only 0 would drop the bias
            del fixed["experts.bias_step"]
        for key, value in flatten(asked).items():
            if key in fixed and _spelt(_expanded(key, value)) != _spelt(fixed[key]):
                raise StokerError(
                    f"--from {self.name} has model.{key}={_spelt(fixed[key])}, so it cannot be {value}. "
                    "Leave that setting out, or train from scratch without --from."
                )
        changed = ModelSpec.parse(merge(own | {"init": self._init()}, asked), "model.")
        if changed.context > spec.context and spec.positions == "learned":
            raise StokerError(
                f"{self.name} has learned {spec.context:,} positions and no more, so model.context cannot be "
                f"{changed.context:,}. Only a model with rotary positions can be given a longer context."
            )
        chosen = any(key.startswith("rope_") for key in flatten(asked))
        if changed.context > spec.context and not chosen and spec.positions == "rotary":
            return merge(changed.model_dump(), {"rope_scaling": _stretched(spec, changed.context)})
        return changed.model_dump()

    def _init(self) -> str:
        """An embedding's rate follows its initial size, which a published model's config does not tell."""
        spec = self.bundle.spec
        if spec.init != "fan_in" or spec.tied_head or spec.base_width:
            return spec.init
        size = self.bundle.weights["embedding.weight"][:4096].float().square().mean().sqrt()
        return "gpt2" if size < math.sqrt(GPT2_STD) else spec.init  # halfway to 1, as a ratio


def _added_tokens_in(data: Dataset) -> list[int]:
    """Plain text has no control tokens but those that part its documents."""
    stream, seen = data.train, np.zeros(data.tokenizer.vocab_size, np.bool_)
    if not stream.has_replies:
        return []
    for start in range(0, len(stream), _SCANNED_TOKENS):
        seen[stream.read(start, min(start + _SCANNED_TOKENS, len(stream)))] = True
    return [token["id"] for token in data.tokenizer.parts()["added_tokens"] if seen[token["id"]]]


def _expanded(key: str, value: object) -> object:
    """A pattern of layers, however it is written."""
    if kinds := {"mixers": Mixer, "feed_forwards": FeedForwardKind}.get(key):
        with suppress(ValueError):
            return pattern(value, kinds)
    return value


def _spelt(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def requested_base(table: Table, has_preset: bool, out: Path) -> Base | None:
    """It writes into `table` where the base lies."""
    adapter = AdapterSettings.parse(section(table, "adapter"), "adapter.")
    if (name := BaseSettings.parse(section(table, "base"), "base.").model) is None:
        if adapter:
            raise StokerError(
                "An adapter leaves the model's own weights as they are, so adapter.kind needs --from MODEL."
            )
        return None
    if has_preset:
        raise StokerError(f"--from {name} and --preset each choose the model. Leave one of them out.")
    if adapter and section(table, "data").get("new_tokens"):
        raise StokerError(FROZEN_EMBEDDINGS)
    base = Base(name, adapter)
    if base.overlaps(out):
        raise StokerError(
            f"--from {name} and --out {out} overlap. Choose another --out: the base stays as it is. "
            "To continue a run, repeat the command that started it."
        )
    if base.bundle.spec.quantization.cache_bits == 8:
        log.info("Training leaves out the 8-bit cache of %s. `stoker quantize` gives the result one again.", name)
    table["base"] = table["base"] | {"model": str(base.folder or name)}
    return base


def open_start(settings: RunSettings) -> Bundle | None:
    """The base of a run that is planned."""
    name = settings.base.model
    return None if name is None else thinned(Base(name, settings.adapter).bundle, settings.distill.layers)


def saved_tokenizer(base: Tokenizer, *datasets: Dataset | None) -> Tokenizer:
    """The base's, with the tokens and the template that the data has given it. Each dataset built on the one before."""
    for data in filter(None, datasets):
        if data.train.has_replies or data.tokenizer.vocab_size > base.vocab_size:
            base = data.tokenizer
    return base


def starting_weights(base: Bundle, spec: ModelSpec, tokenizer: Tokenizer) -> Mapping[str, Tensor]:
    """A new token starts as the mean of the tokens that it replaces (Gee et al. 2022), or else of all (Hewitt 2021).

    Its logit is then a mean of theirs, so it takes little probability from the text that the model knows.
    """
    changed, known = dict[str, Tensor](), base.tokenizer.vocab_size
    if spec.positions == "learned" and spec.context < base.spec.context:
        changed["positions.weight"] = base.weights["positions.weight"][: spec.context]
    pieces = old_pieces(base.tokenizer, tokenizer) if tokenizer.vocab_size > known else []
    for name in {"embedding.weight", "head.weight"} & base.weights.keys() if pieces else ():
        old = base.weights[name].float()
        usual = old[:known].mean(0)
        new = torch.stack([old[ids].mean(0) if ids else usual for ids in pieces])
        changed[name] = torch.cat([old[:known], new, old[tokenizer.vocab_size :]])  # it may have spare rows
    if base.spec.adapter and spec.adapter.tokens:
        changed |= _continued_token_rows(base, spec)
    return ChainMap(changed, base.weights) if changed else base.weights  # type: ignore[arg-type]


def _continued_token_rows(base: Bundle, spec: ModelSpec) -> dict[str, Tensor]:
    """The updates that the base's adapter has, and zeros for the tokens that this run adds to it."""
    table, tokens, earlier = trained_table(spec), spec.adapter.tokens or (), base.spec.adapter.tokens
    rows = {name: torch.zeros(table[name].shape) for name in TOKEN_ROWS.values() if name in table}
    for name, updates in rows.items() if earlier else ():
        updates[[tokens.index(token) for token in earlier or ()]] = base.weights[name].float()
    return rows


def _stretched(spec: ModelSpec, context: int) -> Table:
    """Slow the rotations that never came full circle, and leave the fast ones (Grattafiori et al. 2024)."""
    scaling = spec.rope_scaling
    original = spec.context if scaling.factor == 1 else scaling.original_context
    return {"factor": scaling.factor * context / spec.context, "original_context": original}
