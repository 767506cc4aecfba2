"""From a size and a number of tokens to settings that `train` accepts, laid out on some cards."""

import json
import math
import shlex
from dataclasses import dataclass, replace

from stoker import config
from stoker.config import Table, flatten
from stoker.cost_model import layouts, memory, shapes
from stoker.cost_model.workload import Workload
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.messages import count, plural
from stoker.model import active_count, flops_per_token, parameter_count
from stoker.parallel import ParallelSettings
from stoker.parallel.settings import MAX_DEVICES
from stoker.training.recipe import Recipe
from stoker.training.settings import RunSettings, section, stack
from stoker.training.sizing import workload

_LARGEST_FOR_MUON = 2e9  # the recipe's shapes end below this
_FLAGS = {"train.time": "--time", "train.tokens": "--tokens", "train.steps": "--steps", "parallel.devices": "--devices"}


@dataclass(frozen=True)
class Design:
    """One candidate run: its settings, and the work that the cost model makes of them."""

    table: Table  # what a command has to say beyond its preset
    work: Workload

    @property
    def parameters(self) -> int:
        return parameter_count(self.work.spec)

    @property
    def active(self) -> int:
        """The size that a law goes by: without the experts that a token does not use."""
        return active_count(self.work.spec)


@dataclass(frozen=True)
class Designer:
    """Completes the user's settings into runs of any size, and finds layouts for them on one kind of card."""

    preset: str | None
    asked: Table  # the user's settings, without the budget and the devices
    card: Card
    vocab_size: int | None = None  # of the data, if it is known
    unique_tokens: float = math.inf  # its tokens
    itemsize: int = 2
    fused: bool = True
    sizes_active: bool = True  # a size that it is given counts as a law's does

    @property
    def _fixed(self) -> Table:
        given = section(self.asked, "parallel")
        return {key: value for key, value in ParallelSettings.parse(given, "parallel.") if given.get(key) is not None}

    def settings(self, table: Table, tokens: float) -> RunSettings:
        """As `train` would complete them."""
        table = stack([config.preset(self.preset) if self.preset else {}, table])
        if self.preset:
            return RunSettings.parse(table)
        text = int(self.unique_tokens if math.isfinite(self.unique_tokens) else tokens)
        return Recipe(table).choose(self.card, self.vocab_size or 32768, text)

    def draft(self, size: float | None, tokens: float) -> Design:
        """On one card, whether or not it fits. Without a `size`, the preset and the user's settings give the model."""
        tokens, model = max(1, round(tokens)), section(self.asked, "model")
        table: Table = {"train": {"tokens": tokens}}
        if size:
            vocab = {"vocab_size": self.vocab_size} if self.vocab_size else {}
            table["model"] = shapes.shape(
                min(max(size, shapes.SMALLEST), shapes.LARGEST), vocab | model, self.sizes_active
            )
        alone = {key: value for key, value in self.asked.items() if key != "parallel"}
        settings = self.settings(stack([table, alone]), tokens)
        spec = settings.trained_spec
        if not spec.vocab_size:
            estimate = settings.data.vocab_size or (128 if settings.data.tokenizer == "char" else 32768)
            spec = spec.model_copy(update={"vocab_size": self.vocab_size or estimate})
        if spec.vocab_size < (self.vocab_size or 0):
            raise StokerError(
                f"The data's vocabulary of {self.vocab_size:,} is over model.vocab_size={spec.vocab_size}."
            )
        if not self.preset:
            flops = tokens * flops_per_token(spec)
            if not size:  # the recipe would choose the rest by the budget
                keys = ("vocab_size", "context", "tied_head", "layers", "width", "hidden", "heads", "head_size")
                table["model"] = {key: getattr(spec, key) for key in keys}
            table["train"]["batch_size"] = shapes.batch_for(flops, spec.context)
            if parameter_count(spec) > _LARGEST_FOR_MUON:
                table["optimizer"] = {"kind": "adamw", "lr": shapes.adamw_rate_for(flops)}
            settings = self.settings(stack([table, alone]), tokens)
        return Design(stack([table, self.asked]), workload(settings, self.itemsize, self.fused, spec, self.card))

    def with_layout(self, draft: Design, devices: int, offload: bool = False) -> Design | None:
        """The fastest layout that fits. Unless the user chose the batch, it moves to one that the devices divide."""
        fixed, train = self._fixed | ({"offload": True} if offload else {}), section(self.asked, "train")
        how = {key: getattr(draft.work, key) for key in ("micro_batch_size", "recompute") if train.get(key)}
        wanted = draft.work.batch_size
        multiples = {data * max(1, round(wanted / data)) for data in range(1, devices + 1) if devices % data == 0}
        batches = [wanted] if train.get("batch_size") else sorted(multiples, key=lambda b: abs(math.log(b / wanted)))
        if devices <= wanted and not train.get("batch_size"):
            batches.insert(0, devices * round(wanted / devices))
        for batch in dict.fromkeys(batches):
            if work := layouts.fastest(replace(draft.work, batch_size=batch), self.card, devices, fixed, how):
                chosen = {"micro_batch_size": work.micro_batch_size}
                chosen |= {"batch_size": batch} if batch != wanted else {}
                recompute = {"recompute": work.recompute} if work.recompute != "none" else {}
                defaults = ParallelSettings()
                given = (pair for pair in work.parallel if pair[0] in work.parallel.model_fields_set)
                parallel = {key: value for key, value in given if value != getattr(defaults, key) or key == "chunks"}
                return Design(stack([draft.table, {"train": chosen | recompute, "parallel": parallel}]), work)
        return None

    def refusal(self, draft: Design, devices: int) -> StokerError:
        """Why nothing was found for these devices, and what would work."""
        card, spec, fixed = self.card, draft.work.spec, self._fixed
        if not any(layouts.layouts(draft.work, card, devices, fixed)):
            try:
                self.settings(stack([draft.table, {"parallel": {"devices": devices}}]), draft.table["train"]["tokens"])
            except StokerError as refusal:
                return StokerError(str(refusal).replace("--devices", "--gpus"))
        remedies = []
        more = (2**power for power in range(devices.bit_length(), MAX_DEVICES.bit_length()))
        if enough := next(filter(None, (self.with_layout(draft, each) for each in more)), None):
            remedies.append(
                f"It would fit with --gpus {enough.work.parallel.devices} ({enough.work.parallel.describe()})."
            )
        free = replace(self, preset=None, asked={"model": {"context": spec.context, "vocab_size": spec.vocab_size}})
        if smaller := free.largest(draft.parameters, draft.table["train"]["tokens"] / draft.parameters, devices):
            size = count(min(draft.parameters, smaller.parameters))
            unless = " or your settings" if smaller.parameters > 0.9 * draft.parameters else ""
            remedies.append(f"With --gpus {devices}, about --params {size} would fit without offload{unless}.")
        state = sum(memory.zero_state(draft.parameters, 1, 0, self.itemsize, 4, 4 + draft.work.held.moment_bytes))
        return StokerError(
            f"{count(draft.parameters)} parameters at a context of {spec.context:,} do not fit on "
            f"{devices:,} × {card.name}: "
            f"the weights and the optimizer alone take {state / 1e9:,.0f} GB, and {plural(devices, 'device')} can hold "
            f"{devices * memory.usable(card.memory) / 1e9:,.0f} GB with the activations. "
            + (" ".join(remedies) or "Choose a smaller model or context.")
        )

    def largest(self, size: float, tokens_each: float, devices: int) -> Design | None:
        """The largest model up to `size` that fits, to within a tenth or so."""
        size = min(size, devices * self.card.memory / 14)
        while size >= shapes.SMALLEST:
            if found := self.with_layout(self.draft(size, size * tokens_each), devices):
                return found
            size *= 0.88 if size > self.card.memory / 100 else 0.25
        return None

    def command(self, table: Table, data: str) -> str:
        values, devices = flatten(table), section(table, "parallel").get("devices", 1)
        words = ["stoker", "train", data, "--out", "run", *(["--preset", self.preset] if self.preset else [])]
        if devices > self.card.node:
            del values["parallel.devices"]
            nodes = [f"--nnodes={devices // self.card.node}", f"--nproc-per-node={self.card.node}"]
            words = ["torchrun", *nodes, "--rdzv-backend=c10d", "--rdzv-endpoint=FIRST_NODE:29500", "-m", *words]
        for key, flag in _FLAGS.items():
            words += [flag, str(values.pop(key))] if key in values else []
        for key, value in values.items():
            words += ["--set", f"{key}={'none' if value is None else _as_toml(value)}"]
        return shlex.join(words)


def _as_toml(value: object) -> str:
    """As `--set` reads it back."""
    plain = isinstance(value, str) and config.parse_assignment(f"key={value}")[1] == value
    return str(value) if plain else json.dumps(value, ensure_ascii=False)
