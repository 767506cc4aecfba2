"""The settings that are used to continue a model. As in `recipe`, nothing here is measured."""

from typing import NamedTuple

from stoker import hardware
from stoker.config import Table
from stoker.data import Dataset
from stoker.data.packing import Examples
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.model import parameter_count
from stoker.parallel import ParallelSettings
from stoker.training.base import Base
from stoker.training.data_source import text_tokens
from stoker.training.epochs import MANY_TUNING_EPOCHS
from stoker.training.settings import RunSettings, section, stack
from stoker.training.sizing import tokens_in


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
_OTHER_RATES = {"muon": 5, "lamb": 20, "shampoo": 2}  # times AdamW's


class Continuation:
    """The user's `request` on top of the defaults for `base`. Making one validates the request."""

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
        kind, adapter = (str(section(self._request, name).get("kind")) for name in ("optimizer", "adapter"))
        rate = _ADAPTER_RATES.get(adapter, _RATE_TIMES_WIDTH / self._spec["width"])
        rates = {"lr": rate * _OTHER_RATES.get(kind, 1), "adamw_lr": rate}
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
            # The warm-up and the weight decay are those of Gururangan et al. 2020.
            "optimizer": {"kind": kind if kind in _OTHER_RATES else "adamw", "weight_decay": 0.01}
            | {key: float(f"{value:.2g}") for key, value in rates.items()},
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
            needed = min(self._sizes.example_context, -(-longest // 128) * 128)
            # Documents among the examples ask for the usual context, as far as they can fill it.
            documents = Examples(data.train, context)
            longest_piece = int((documents.stops - documents.starts - 1)[documents.is_text].max(initial=0))
            return min(self._spec["context"], max(needed, -(-longest_piece // 128) * 128, _ELSEWHERE.context))
        while context >= len(data.train) and context % (2 * self.any.parallel.tensor) == 0 and context > 16:
            context //= 2
        return context
