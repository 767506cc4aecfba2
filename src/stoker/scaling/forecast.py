"""What `plan` predicts of a run, with ranges, notes and assumptions, and how it is printed."""

import math
import textwrap
from dataclasses import asdict, dataclass, replace
from typing import Any

from stoker.cost_model import memory, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import CARDS, Card
from stoker.messages import count, plural
from stoker.model import ModelSpec, flops_per_token
from stoker.report.words import duration, energy
from stoker.scaling.budget import MAX_SECONDS, Allocation, BudgetSolver, CostEstimate
from stoker.scaling.laws import CHINCHILLA, compared_with_known_models, kaplan_size, pretrained_alternative
from stoker.scaling.prior import ScalingPrior, TextSize
from stoker.training.settings import section, stack


@dataclass(frozen=True)
class Forecast:
    parameters: int
    tokens: int
    flops: float
    memory_gb: float  # the peak on each device, in 10⁹ bytes
    hours: float
    dollars: float
    kwh: float
    predicted_loss: float
    ranges: dict[str, tuple[float, float]]  # of memory_gb, hours, dollars, kwh and predicted_loss
    memory_parts_gb: dict[str, float]
    host_memory_gb: float  # for each device, with offload
    laws: dict[str, dict[str, float]]  # the parameters and tokens that each would choose for these FLOPs
    model: str
    gpu: str
    gpus: int
    gpu_memory_gb: float
    layout: str
    batch_size: int
    micro_batch_size: int
    recompute: str
    step_seconds: float
    tokens_per_second: float
    utilisation: float  # of the peak FLOP/s, which is that of 16 bits even in FP8
    bubble: float  # shares of a step
    communication: float
    failures: float
    checkpoint_seconds: float  # between saves
    command: str | None  # None on hardware that Stoker does not run on
    notes: list[str]
    assumptions: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_text(self) -> str:
        def ranged(key: str, spell: Any) -> str:
            return "{} ({} to {})".format(*map(spell, (getattr(self, key), *self.ranges[key])))

        def dollars(amount: float) -> str:
            if 0 < self.dollars < 0.1:
                return f"${amount:.4f}"
            return f"${amount:.2f}" if amount < 100 else f"${float(f'{amount:.3g}'):,.0f}"

        gigabytes = ("{:.1f}" if self.memory_gb >= 1 else "{:.3f}").format
        parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in self.memory_parts_gb.items())
        parts += " (the peak is in the optimizer's update)" if not self.memory_parts_gb["activations"] else ""
        host = f"; {self.host_memory_gb:.0f} GB on the host" if self.host_memory_gb else ""
        recompute = f", {self.recompute} recomputation" if self.recompute != "none" else ""
        laws = "; ".join(f"{n}: {count(c['parameters'])} on {count(c['tokens'])} tokens" for n, c in self.laws.items())
        step = f"{self.step_seconds:.3g} s" if self.step_seconds < 100 else duration(self.step_seconds)
        each = self.tokens / self.parameters
        rows = {
            "Model": f"{count(self.parameters)} parameters: {self.model}",
            "Tokens": f"{count(self.tokens)}, or {each:{'.2g' if each < 1 else ',.1f'}} for each parameter",
            "Compute": f"{self.flops:.2e} FLOPs. {laws}",
            "Loss": ranged("predicted_loss", "{:.2f}".format)
            if self.ranges["predicted_loss"][0]
            else f"Unknown: the law does not hold for so small a run. Guessing would give {self.predicted_loss:.2f}",
            "Layout": f"{self.gpus:,} × {self.gpu}{self.layout and ': '}{self.layout}",
            "Batch": f"{plural(self.batch_size, 'sequence')}, {self.micro_batch_size} at a time{recompute}",
            "Memory": f"{ranged('memory_gb', gigabytes)} GB of {self.gpu_memory_gb:.0f}: {parts}{host}",
            "Step": f"{step}, {count(self.tokens_per_second)} tokens/s, {self.utilisation:.0%} of "
            f"the peak FLOP/s; pipeline bubble {self.bubble:.0%}, communication {self.communication:.0%}",
            "Time": ranged("hours", lambda hours: duration(3600 * hours)),
            "Cost": ranged("dollars", dollars),
            "Energy": ranged("kwh", lambda kwh: energy(3.6e6 * kwh) if kwh < 999_000 else f"{kwh / 1e6:,.1f} GWh"),
            "Failures": f"{self.failures:,.2f} expected; the best time between saves is "
            + duration(self.checkpoint_seconds),
        }

        def wrapped(text: str, first: str) -> str:
            indent = " " * len(first)
            prose, *commands = text.split("\n")
            filled = textwrap.fill(prose, 110, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
            return "\n".join([filled, *(indent + command for command in commands)])

        blocks = ["\n".join(wrapped(text, f"{name:<10}") for name, text in rows.items())]
        blocks += [self.command] if self.command else []
        blocks.append("\n".join(wrapped(note, "- ") for note in self.notes))
        blocks.append("\n".join(["Assumptions:", *(wrapped(text, "- ") for text in self.assumptions)]))
        return "\n\n".join(blocks)


_WASTEFUL = 0.3
_LIBRARIES = 0.1  # GB by which their workspaces vary, whatever the model


def _time_range(card: Card, work: Workload) -> tuple[float, float, str]:
    """The range of a time, as factors, and why."""
    devices = work.parallel.devices
    if unusual := work.spec.lacks("calibrated"):
        rough = "time and memory are rougher than a dense transformer's, and the loss is that of one with as many"
        return 0.7, 1.6, f"With {unusual}, {rough} active parameters."
    if devices == 1 and (card.name == CARDS["h100"].name or card.pace != 1):
        measured = (
            f" Here a small model's step took {card.pace:.2f} times what that predicts." if card.pace != 1 else ""
        )
        fast, slow = (0.85, 1.15) if card.name == CARDS["h100"].name else (0.7, 1.4)
        return fast, slow, f"The step's time is by a model of each kernel, fitted to Stoker on an H100.{measured}"
    basis = "published runs of other trainers" if devices > 1 else "the data sheet"
    return (
        0.85,
        1.4,
        f"The step's time is by a model of each kernel and {basis}. It has not been checked on this hardware.",
    )


def forecast(
    solver: BudgetSolver, allocation: Allocation, prior: ScalingPrior, text: TextSize, seconds: float | None
) -> Forecast:
    designer, adjusted_law = solver.designer, solver.adjusted_law
    design, tokens = allocation.design, allocation.tokens
    card, work, parameters = designer.card, design.work, design.active
    spec, devices = work.spec, work.parallel.devices
    cost = CostEstimate(work, card, solver.failure_time)
    step = step_time.step_time(work, card)
    parts = memory.peak(work)
    flops = float(tokens * flops_per_token(spec))
    hours = tokens / solver.rate(design) / 3600
    fast, slow, basis = _time_range(card, work)

    table = stack([design.table, {"train": {"time": f"{seconds:.10g}s"} if seconds else {"tokens": tokens}}])
    if cost.interval < 3600 * hours and "every_time" not in section(table, "checkpoint"):
        table = stack([table, {"checkpoint": {"every_time": f"{cost.interval:.0f}s"}}])
    designer.settings(table, tokens)  # refuses whatever `train` would
    chance = math.log(spec.vocab_size)  # far below its runs, a law can exceed the loss of guessing
    notes = [*allocation.notes, *_notes(solver, parameters, tokens, chance), *prior.notes(parameters, tokens)]
    if (lost := 1 - (step.compute + step.update) / sum(step) / cost.overhead_factor) > _WASTEFUL:
        notes.append(f"Messages, waiting and failures take {lost:.0%} of the time. Fewer --gpus may cost less.")
    if not solver.devices and 3600 * hours > MAX_SECONDS:
        notes.append(f"No number of these cards ends this run within {MAX_SECONDS // 86400} days.")
    is_supported = "TPU" not in card.name
    if not is_supported:
        notes.append("Stoker does not run on TPUs. The figures are those of a trainer as efficient.")

    loss, (low, high) = adjusted_law.loss(parameters, tokens), prior.loss_range(adjusted_law, parameters, tokens)
    sizes = {"Chinchilla": CHINCHILLA.best_size(flops), "Kaplan": kaplan_size(flops)}
    sizes[prior.name] = prior.law.best_size(flops)
    gigabytes, kwh = sum(parts) / 1e9, cost.kwh(hours)
    margin = 0.1 if work.fused and not (work.parallel.distributed or spec.lacks("calibrated")) else 0.2
    if sum(parts) * (1 + margin) > card.memory:
        notes.append("The memory is tight. If it runs out, lower train.micro_batch_size or set train.recompute=full.")
    return Forecast(
        design.parameters,
        tokens,
        flops,
        gigabytes,
        hours,
        cost.dollars(hours),
        kwh,
        min(chance, loss),
        ranges={
            "memory_gb": (gigabytes * (1 - margin), gigabytes * (1 + margin) + (_LIBRARIES if work.fused else 0)),
            "hours": (hours * fast, hours * slow),
            "dollars": (cost.dollars(hours * fast), cost.dollars(hours * slow)),
            "kwh": (kwh * fast * 0.6, kwh * slow * 1.25),
            "predicted_loss": (0.0 if loss > chance else low, min(high, chance)),
        },
        memory_parts_gb={name: size / 1e9 for name, size in parts._asdict().items()},
        host_memory_gb=memory.state(work)[1] / 1e9,
        laws={name: {"parameters": size, "tokens": flops / (6 * size)} for name, size in sizes.items()},
        model=_describe_model(spec, parameters),
        gpu=card.name,
        gpus=devices,
        gpu_memory_gb=card.memory / 1e9,
        layout=work.parallel.describe(),
        batch_size=work.batch_size,
        micro_batch_size=work.micro_batch_size,
        recompute=work.recompute,
        step_seconds=sum(step),
        tokens_per_second=work.step_tokens / sum(step),
        utilisation=work.step_tokens * flops_per_token(spec) / (sum(step) * devices * card.flops),
        bubble=step.bubble / sum(step),
        communication=step.communication / sum(step),
        failures=3600 * hours / cost.between_failures,
        checkpoint_seconds=cost.interval,
        command=designer.command(table, text.path) if is_supported else None,
        notes=[*notes, compared_with_known_models(flops)],
        assumptions=[prior.assumption(), basis, *cost.assumptions()],
    )


def _describe_model(spec: ModelSpec, active: int) -> str:
    kinds = f" ({', '.join(dict.fromkeys(spec.mixers))})" if spec.mixers != ("attention",) else ""
    grouped = f" ({spec.kv_heads} for keys and values)" if spec.kv_heads < spec.heads else ""
    parts = [f"{spec.layers} layers of {spec.width}{kinds}"]
    if spec.attends:
        parts.append(plural(spec.heads, "head") + grouped)
    if (experts := spec.experts).count:
        parts.append(f"{experts.active} of {experts.count} experts ({count(active)} parameters active)")
    return ", ".join([*parts, f"vocabulary {spec.vocab_size:,}", f"context {spec.context:,}"])


def _notes(solver: BudgetSolver, parameters: int, tokens: int, chance: float) -> list[str]:
    adjusted_law, notes = solver.adjusted_law, []
    if (passes := tokens / adjusted_law.unique_tokens) > 1:
        fresh = replace(adjusted_law, unique_tokens=math.inf).loss(parameters, tokens)
        waste = " Passes beyond about 16 add little, so add text or spend less." if passes > 16 else ""
        instead = f" Fresh text would give a loss of {fresh:.2f}." if fresh < chance else ""
        notes.append(f"The text repeats, in {passes:,.1f} passes.{instead}{waste}")
    elif math.isinf(adjusted_law.unique_tokens):
        notes.append(f"It needs {count(tokens)} tokens of different text. If you have fewer, say how many with --data.")
    if adjusted_law.inference:
        usual = replace(adjusted_law, inference=0).size_within(6 * parameters * tokens)
        notes.append(
            f"Inference takes {2 * parameters * adjusted_law.inference:.2e} FLOPs more. "
            f"Without it, the best size for this training would be {count(usual)}."
        )
    if alternative := pretrained_alternative(parameters, tokens, adjusted_law.unique_tokens):
        notes.append(alternative)
    return notes
