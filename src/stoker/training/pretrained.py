"""Runs that start from a trained model, `--from`: the base, the default settings for it, and the first weights."""

import json
import math
import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from stoker import hardware
from stoker.checkpoint.atomic import DamageError, remove
from stoker.checkpoint.bundle import (
    Bundle,
    Origin,
    base_bytes,
    base_dtypes,
    has_base,
    load_bundle,
    open_base,
    relink_base,
    write_base,
    write_bundle,
)
from stoker.checkpoint.manager import require_space
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table, flatten, merge
from stoker.corpus import Source, local_path
from stoker.data import Dataset
from stoker.data.packing import Examples
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.interop import InMemoryModel, Model, merged, open_model
from stoker.interop.loading import before_saving
from stoker.messages import log
from stoker.model import AdapterSettings, ModelSpec, parameter_count, trained_table
from stoker.model.adapters.merging import fingerprint
from stoker.model.adapters.tokens import untrained_tokens
from stoker.model.parameters import GPT2_STD, TOKEN_ROWS
from stoker.model.spec import EXTRAS, parse_pattern
from stoker.optim import rule_of
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.extend_vocab import old_pieces
from stoker.training.budget import MANY_TUNING_EPOCHS
from stoker.training.data_source import text_tokens
from stoker.training.settings import BaseSettings, RunSettings, section, stack
from stoker.training.sizing import tokens_in

# A run may change these, since no weight's shape or meaning rests on them.
_FREE = (
    "context",
    "dropout",
    "attention_dropout",
    "window",
    "rope_",
    "experts.capacity",
    "experts.balance_loss",
    "experts.z_loss",
)
# A dump has these only if they are set, and they may be spelt many ways.
_COMPARED_WHEN_PARSED = ("per_layer", "options", *EXTRAS, "ngram_order")
_SCANNED_TOKENS = 2**22  # at a time
_FROZEN_EMBEDDINGS = (
    "An adapter leaves the embeddings frozen, so new tokens could not be learnt. "
    "Extend the vocabulary in a run without one."
)


class Base:
    """A trained model that a run starts from or learns from."""

    def __init__(self, model: Source, adapter: AdapterSettings | None = None) -> None:
        """`adapter` is the one that a run will train on it."""
        self.name, self._stored = os.fspath(model), open_model(model, merge=False)
        if adapter is not None and (quantization := self._stored.spec.quantization):
            raise StokerError(
                f"{self.name} is quantised, by {quantization.method} to {quantization.bits} bits, and packed weights "
                "cannot be trained. Start from the model that it was made from, and quantise the result. "
                "To train with a base in 4 bits, give that model --set adapter.kind=qlora."
            )
        self.bundle = merged(self._stored) if adapter is None else self._to_train(adapter)
        path = local_path(model)
        self.folder = path.resolve() if path.exists() else None  # None: it is on the hub, or still in memory

    def _to_train(self, adapter: AdapterSettings) -> Bundle:
        """If the model has that same adapter, it is continued, and a run may add to its tokens. Any other is merged."""
        own = self._stored.spec.adapter
        if own == adapter.with_tokens(own.tokens):
            return self._stored
        if own and not own.low_rank:
            raise StokerError(
                f"{self.name} has a {own.kind} adapter, which cannot be merged. Continue it with {own.flags()}."
            )
        return merged(self._stored)

    @cached_property
    def identity(self) -> str:
        """A checksum of the model as it is stored, wherever it lies. A merged LoRA's bits would depend on the CPU."""
        return _checksum(self._stored)

    def overlaps(self, out: Path) -> bool:
        """Whether one of the two folders holds the other. A run's own copy of a model from memory does not count."""
        own, run = self.folder, RunFolder(out.resolve())
        if own is None or own in (run.start, run.teacher):
            return False
        return own.is_relative_to(run.path) or run.path.is_relative_to(own)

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
            raise StokerError(_FROZEN_EMBEDDINGS)

    def with_token_rows(self, settings: RunSettings, *datasets: Dataset | None) -> RunSettings:
        """An adapter also trains the rows of the untrained tokens in its examples, or the model could never stop."""
        if not settings.adapter:
            return settings
        tokenizer, tokens = self.bundle.tokenizer, settings.adapter.tokens
        if tokens is None:
            used = {token for data in datasets if data for token in _added_tokens_in(data)}
            tokens = tuple(untrained_tokens(used, tokenizer, self.bundle.weights))
        tokens = tuple(sorted({*tokens, *(self.bundle.spec.adapter.tokens or ())}))
        if not tokens:
            return settings
        names = ", ".join(tokenizer.spelling(token) for token in tokens[:8]) + (", ..." if len(tokens) > 8 else "")
        log.info("The embeddings of these tokens train with the adapter (adapter.tokens): %s", names)
        return settings.changed({"adapter": {"tokens": tokens}})

    def spec_for(self, request: Table) -> Table:
        """The base's spec with the changes that the request may make to it."""
        spec, asked = self.bundle.spec, section(request, "model")
        asked = {key: value for key, value in asked.items() if value is not None}
        own = spec.model_dump()
        fixed = {key: value for key, value in flatten(own).items() if not key.startswith(_FREE + _COMPARED_WHEN_PARSED)}
        if spec.experts.bias_step and section(asked, "experts").get("bias_step"):  # only 0 would drop the bias
            del fixed["experts.bias_step"]
        for key, value in flatten(asked).items():
            if key in fixed and _as_text(_expanded(key, value)) != _as_text(fixed[key]):
                raise StokerError(
                    f"--from {self.name} has model.{key}={_as_text(fixed[key])}, so it cannot be {value}. "
                    "Leave that setting out, or train from scratch without --from."
                )
        changed = ModelSpec.parse(merge(own | {"init": self._init()}, asked), "model.")
        for key in _COMPARED_WHEN_PARSED:
            if getattr(changed, key) != getattr(spec, key):
                raise StokerError(
                    f"--from {self.name} has its own model.{key}, which a run cannot change. "
                    "Leave that setting out, or train from scratch without --from."
                )
        if changed.context > spec.context and spec.positions == "learned":
            raise StokerError(
                f"{self.name} has learned {spec.context:,} positions and no more, so model.context cannot be "
                f"{changed.context:,}. Only a model with rotary positions can be given a longer context."
            )
        chosen = any(key.startswith("rope_") for key in flatten(asked))
        if changed.context > spec.context and not chosen and spec.positions == "rotary":
            return merge(changed.model_dump(), {"rope_scaling": _rope_scaling_for(spec, changed.context)})
        return changed.model_dump()

    def _init(self) -> str:
        """An embedding's rate follows its initial size, which a published model's config does not tell."""
        spec = self.bundle.spec
        if spec.init != "fan_in" or spec.tied_head or spec.base_width:
            return spec.init
        size = self.bundle.weights["embedding.weight"][:4096].float().square().mean().sqrt()
        return "gpt2" if size < math.sqrt(GPT2_STD) else spec.init  # halfway to 1, as a ratio


def _checksum(bundle: Bundle) -> str:
    spec, tokenizer = bundle.spec, bundle.tokenizer
    described = [spec.model_dump(exclude_defaults=True), tokenizer.definition, tokenizer.chat_template]
    if spec.adapter:
        described.append(spec.adapter.model_dump(exclude_none=True))
    if quantization := spec.quantization.model_dump(exclude_defaults=True):
        described.append(quantization)
    digest = xxhash.xxh3_128(json.dumps(described, sort_keys=True).encode())
    for name in sorted(bundle.weights):
        digest.update(bundle.weights[name].contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _added_tokens_in(data: Dataset) -> list[int]:
    """Plain text has no control tokens but those that part its documents."""
    tokens, seen = data.train, np.zeros(data.tokenizer.vocab_size, np.bool_)
    if not tokens.has_replies:
        return []
    for start in range(0, len(tokens), _SCANNED_TOKENS):
        seen[tokens.read(start, min(start + _SCANNED_TOKENS, len(tokens)))] = True
    return [token["id"] for token in data.tokenizer.parts()["added_tokens"] if seen[token["id"]]]


def _expanded(key: str, value: object) -> object:
    """A pattern of layers, however it is written."""
    if key in ("mixers", "feed_forwards"):
        with suppress(ValueError):
            return parse_pattern(value, key)
    return value


def _as_text(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _rope_scaling_for(spec: ModelSpec, context: int) -> Table:
    """Slow the rotations that never came full circle, and leave the fast ones (Grattafiori et al. 2024)."""
    scaling = spec.rope_scaling
    original = spec.context if scaling.factor == 1 else scaling.original_context
    return {"factor": scaling.factor * context / spec.context, "original_context": original}


def requested_base(table: Table, has_preset: bool, out: Path) -> Base | None:
    """The base that the settings in `table` name, if any. Its full path is written back into `table`."""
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
        raise StokerError(_FROZEN_EMBEDDINGS)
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


class InMemoryModels:
    """A base or a teacher that was given as a loaded model, perhaps one that the user has trained further.

    The run keeps a copy of each, and names that in its settings. So other ranks and later jobs open it as they would
    any folder, and a call with other weights is refused as any other base is.
    """

    def __init__(self, run: RunFolder, base: Model | None, teacher: Model | None) -> None:
        self._run = RunFolder(run.path.resolve())
        self._unsaved: dict[Path, Bundle] = {}
        self.base = self._path_of(base, self._run.start)
        self.teacher = self._path_of(teacher, self._run.teacher)

    def _path_of(self, model: Model | None, copy: Path) -> Source | None:
        if not isinstance(model, InMemoryModel):
            return model
        self._unsaved[copy] = model.to_bundle()
        return copy

    def readable(self) -> AbstractContextManager[None]:
        """Inside it, the copies' paths open before they are written, so that a refused call changes nothing."""
        return before_saving(self._unsaved)

    def save(self) -> None:
        """Write the copies that are missing or damaged. The run's lock must be held, and its request accepted."""
        for path, bundle in self._unsaved.items():
            with suppress(DamageError):
                if _checksum(load_bundle(path)) == _checksum(bundle):
                    continue
            remove(path)
            require_space(self._run.path, sum(weight.nbytes for weight in bundle.weights.values()))
            write_bundle(bundle, path)
            flag = "--from" if path == self._run.start else "--teacher"
            log.info("The loaded model is kept in the run. To continue without it in memory, give %s %s.", flag, path)
        self._unsaved.clear()


class _Sizes(NamedTuple):
    context: int
    example_context: int  # the most, for the longest example
    step_tokens: int  # the most, on each device
    validation: float  # its bytes times the model's parameters, at most


_EPOCHS = (3, MANY_TUNING_EPOCHS)  # that end a time budget: usually, and for a text too small to give enough steps
_ON_GPU, _ELSEWHERE = _Sizes(2048, 8192, 2**15, 1e16), _Sizes(256, 2048, 2**11, 3e12)
_LEAST_STEP_TOKENS = 2**9
_LEAST_STEPS = 100  # a batch shrinks until the run has this many
_LEAST_VALIDATION = 10_000  # bytes
_RATE_TIMES_WIDTH = 0.1  # AdamW's best rate falls as the width grows (Yang et al. 2022)
_ADAPTER_RATES = {"lora": 5e-4, "qlora": 5e-4, "bottleneck": 3e-4, "prefix": 2e-2}


class Continuation:
    """The user's `request` on top of the defaults for continuing `base`. Making one validates the request.

    As in `recipe`, nothing here is measured on the machine.
    """

    def __init__(self, base: Base, request: Table) -> None:
        self._request, self._spec = request, base.spec_for(request)
        self._longer = self._spec["context"] > base.bundle.spec.context
        for key, flag in (("tokenizer", "--tokenizer"), ("vocab_size", "--vocab-size")):
            if section(request, "data").get(key) not in (None, base.name):
                raise StokerError(
                    f"--from {base.name} brings its own tokenizer, so {flag} cannot be given. "
                    "--new-tokens N adds to its vocabulary."
                )
        on_gpu = hardware.pick_device(str(section(request, "train").get("device") or "auto")).type == "cuda"
        self._sizes = _ON_GPU if on_gpu else _ELSEWHERE
        affordable = int(self._sizes.validation / parameter_count(base.bundle.spec))
        self._val_bytes = min(1_000_000, max(_LEAST_VALIDATION, round(affordable, -3)))
        self.any = self._settings(self._spec["context"], 1, self._spec["vocab_size"])

    def _settings(self, context: int, rows: int, vocab_size: int, epochs: int = _EPOCHS[0]) -> RunSettings:
        """`rows` is the batch of each replica."""
        parallel = ParallelSettings.parse(section(self._request, "parallel"), "parallel.")
        adapter = str(section(self._request, "adapter").get("kind"))
        rate = _ADAPTER_RATES.get(adapter, _RATE_TIMES_WIDTH / self._spec["width"])
        kind = section(self._request, "optimizer").get("kind") or "adamw"
        optimizer = {"kind": kind, "adamw_lr": float(f"{rate:.2g}")}
        if factor := rule_of(kind).finetune_lr_factor:  # a torch.optim class keeps its own default rate and decay
            # This weight decay and the warm-up below are those of Gururangan et al. 2020.
            optimizer |= {"weight_decay": 0.01, "lr": float(f"{rate * factor:.2g}")}
        defaults = {
            "data": {"val_max_bytes": self._val_bytes},
            "train": {
                "context": context,
                "batch_size": parallel.data * max(parallel.pipeline, rows),
                "max_epochs": epochs,
                # GPT-2 leans on the token at position 0, which a mask would hide from all later documents.
                "mask_documents": self._spec["positions"] != "learned",
                "begin_sequences": True,
            },
            "optimizer": optimizer,
            "schedule": {"warmup": 0.06, "cooldown": 0.7},
            "eval": {"samples": 1},
        }
        return RunSettings.parse(stack([defaults, self._request, {"model": self._spec | {"vocab_size": vocab_size}}]))

    def choose(self, machine: Card, vocab_size: int, data: Dataset) -> RunSettings:
        train, parallel, context = self.any.train, self.any.parallel, self._context(data)
        text = text_tokens(data)
        epochs = min(_EPOCHS[1], max(_EPOCHS[0], _LEAST_STEPS * _LEAST_STEP_TOKENS // text))
        tokens = float(train.tokens or epochs * text)
        if train.epochs:
            tokens = train.epochs * len(data.train)
        if train.time:
            spec = self.any.model.model_copy(update={"context": context})
            tokens = min(tokens, tokens_in(train.time, self.any, spec, machine))
        step_tokens = min(self._sizes.step_tokens, max(_LEAST_STEP_TOKENS, tokens / _LEAST_STEPS) / parallel.data)
        rows = max(1, round(step_tokens / context))
        return self._settings(context, rows, max(vocab_size, self._spec["vocab_size"]), epochs)

    def _context(self, data: Dataset) -> int:
        """A longer context is there to be trained. Otherwise it is what the longest example needs, or the usual one."""
        if self._longer or section(self._request, "train").get("context"):
            return self.any.context
        context = min(self._spec["context"], self._sizes.context)
        if data.train.has_replies:
            longest = max(side.longest_example() for side in (data.train, data.val))
            needed = min(self._sizes.example_context, 128 * math.ceil(longest / 128))
            # Documents among the examples ask for the usual context, as far as they can fill it.
            documents = Examples(data.train, context)
            longest_piece = int((documents.stops - documents.starts - 1)[documents.is_text].max(initial=0))
            return min(self._spec["context"], max(needed, 128 * math.ceil(longest_piece / 128), _ELSEWHERE.context))
        while context >= len(data.train) and context % (2 * self.any.parallel.tensor) == 0 and context > 16:
            context //= 2
        return context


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
    value_tables = [name for name in base.weights if name.endswith(".mixer.value_table")]
    for name in ("embedding.weight", "head.weight", *value_tables):
        if not pieces or name not in base.weights:
            continue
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
    if earlier:
        for name, updates in rows.items():
            updates[[tokens.index(token) for token in earlier]] = base.weights[name].float()
    return rows


def with_stored_base(
    run: RunFolder, settings: RunSettings, start: Mapping[str, Tensor], device: torch.device, dist: DistContext
) -> Mapping[str, Tensor]:
    """An adapter's `start`, with its frozen weights read from the run, so that every job and rank has the same bits.

    The run keeps them so that it opens without the model that it came from.
    """
    if not settings.checkpoint.save:
        return start
    if dist.is_main and not has_base(run):
        _store_base(run, settings, start, device)
        relink_base(run)
    dist.barrier()
    return ChainMap(open_base(run).trusted(), start)  # type: ignore[arg-type]


def repair_base(run: RunFolder, settings: RunSettings, device: torch.device, start: Bundle) -> None:
    """Call it before judging an adapter's checkpoints, since damage to the one file that they share spoils them all."""
    if not (settings.adapter and run.folders()):
        return
    if not has_base(run):
        log.warning("%s is missing or damaged. Writing it again from %s.", run.base, settings.base.model)
        _store_base(run, settings, starting_weights(start, settings.model, start.tokenizer), device)
    relink_base(run)


def _store_base(run: RunFolder, settings: RunSettings, start: Mapping[str, Tensor], device: torch.device) -> None:
    spec, name = settings.model, settings.base.model or ""
    if next(iter(trained_table(spec))) in start:  # it continues an adapter, whose base is then this run's too
        origin = open_model(name, merge=False).origin or Origin("", "")
    else:
        origin = Origin(name, fingerprint(spec, start))
    dtypes = base_dtypes(spec, start)
    require_space(run.path, base_bytes(spec, dtypes))
    write_base(run, spec, start, dtypes, origin, device)
