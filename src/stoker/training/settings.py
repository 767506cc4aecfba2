"""Everything that decides a run, and how the user's layers of settings combine."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from stoker.config import Count, Seconds, Section, Table, merge
from stoker.data import DataSettings
from stoker.hardware import Precision
from stoker.kernels.backend import Backend
from stoker.kernels.fp8 import MULTIPLE
from stoker.model import ModelSpec
from stoker.optim import OptimizerSettings, Schedule

BUDGETS = ("time", "tokens", "steps")

# These say how to run and not what to compute, so they may change when a run continues.
CHANGEABLE = (
    "kernels",
    "train.device",
    "train.precision",
    "train.micro_batch_size",
    "train.cuda_graph",
    "train.profile",
    "eval.every_steps",
    "eval.samples",
    "checkpoint.every_steps",
    "checkpoint.every_time",
)


class TrainSettings(Section):
    time: Seconds | None = None
    tokens: Count | None = None
    steps: Count | None = None
    max_epochs: float | None = Field(None, gt=0)  # ends a time budget early
    batch_size: Count = 32  # sequences in each optimizer step
    micro_batch_size: Count | None = None  # sequences in each forward pass; None: what should fit
    mask_documents: bool = False  # keep attention inside each of the documents that share a sequence
    begin_sequences: bool = False  # start each from the begin token, as scoring and generation do
    seed: int = Field(0, ge=0, lt=2**63)
    device: str = "auto"
    precision: Precision = "auto"
    cuda_graph: bool = True
    profile: bool = False

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(getattr(self, budget) is not None for budget in BUDGETS) > 1:
            raise ValueError("Give only one of --time, --tokens and --steps.")
        return self


class EvalSettings(Section):
    every_steps: Count | None = None  # None: up to 10 times, at a small share of the training's cost
    samples: int = Field(4, ge=0)  # how many to write during the run


class CheckpointSettings(Section):
    every_steps: Count | None = None
    every_time: Seconds = 300.0


class RunSettings(Section):
    model: ModelSpec = ModelSpec()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: Schedule = Schedule()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    kernels: Backend = "auto"

    @model_validator(mode="after")
    def _fits_fp8(self) -> Self:
        spec = self.model
        widths = {"width": spec.width, "hidden": spec.hidden, "heads × model.head_size": spec.qkv_widths[0]}
        widths["kv_heads × 2 × model.head_size"] = 2 * spec.qkv_widths[1]
        for name, width in widths.items():
            if self.train.precision == "fp8" and width % MULTIPLE:
                raise ValueError(f"The precision fp8 needs model.{name} to be a multiple of {MULTIPLE}, not {width}.")
        return self

    @property
    def step_tokens(self) -> int:
        return self.train.batch_size * self.model.context

    def changed(self, values: Mapping[str, Any]) -> "RunSettings":
        return RunSettings.parse(merge(self.model_dump(), values))


def section(table: Mapping[str, Any], name: str) -> Table:
    """A section of a table that has not been validated yet."""
    found = table.get(name)
    return dict(found) if isinstance(found, Mapping) else {}


def stack(layers: Iterable[Mapping[str, Any]]) -> Table:
    """Merge layers, later ones winning. A new choice also drops the settings that served the old one."""
    merged: Table = {}
    for layer in layers:
        if any(section(layer, "train").get(budget) is not None for budget in BUDGETS) and "train" in merged:
            merged["train"] = {key: value for key, value in section(merged, "train").items() if key not in BUDGETS}
        for name, choice, dependants in (
            ("optimizer", "kind", ["lr"]),
            ("data", "tokenizer", ["vocab_size"]),
        ):
            old, new = section(merged, name), section(layer, name)
            if choice in old and choice in new and old[choice] != new[choice]:
                merged[name] = {key: value for key, value in old.items() if key not in dependants}
        merged = merge(merged, layer)
    return merged
