"""What a purchase will take and give, with ranges, notes and assumptions."""

import math
from dataclasses import replace

from stoker.cost_model import memory, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import CARDS, Card
from stoker.messages import count, plural
from stoker.model import ModelSpec, flops_per_token
from stoker.scaling import landmarks
from stoker.scaling.budget import LONGEST, Allocation, BudgetSolver
from stoker.scaling.cost import CostEstimate
from stoker.scaling.forecast import Forecast
from stoker.scaling.law import CHINCHILLA, kaplan_size
from stoker.scaling.prior import ScalingPrior, Text
from stoker.training.settings import section, stack

_WASTEFUL = 0.3
_LIBRARIES = 0.1  # GB by which their workspaces vary, whatever the model


def _spread(card: Card, work: Workload) -> tuple[float, float, str]:
    """The range of a time, as factors, and why."""
    devices = work.parallel.devices
    if novelty := work.spec.novelty:
        rough = "time and memory are rougher than a dense transformer's, and the loss is that of one with as many"
        return 0.7, 1.6, f"With {novelty}, {rough} active parameters."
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
    buyer: BudgetSolver, purchase: Allocation, evidence: ScalingPrior, text: Text, seconds: float | None
) -> Forecast:
    designer, outlook, design, tokens = buyer.designer, buyer.outlook, purchase.design, purchase.tokens
    card, work, parameters = designer.card, design.work, design.active
    spec, devices, bill = work.spec, work.parallel.devices, CostEstimate(work, card, buyer.failure_time)
    step, parts, flops = step_time.step_time(work, card), memory.peak(work), float(tokens * flops_per_token(spec))
    hours, (fast, slow, basis) = tokens / buyer.rate(design) / 3600, _spread(card, work)

    table = stack([design.table, {"train": {"time": f"{seconds:.10g}s"} if seconds else {"tokens": tokens}}])
    if bill.interval < 3600 * hours and "every_time" not in section(table, "checkpoint"):
        table = stack([table, {"checkpoint": {"every_time": f"{bill.interval:.0f}s"}}])
    designer.settings(table, tokens)  # refuses whatever `train` would
    chance = math.log(spec.vocab_size)  # far below its runs, a law can exceed the loss of guessing
    notes = [*purchase.notes, *_notes(buyer, parameters, tokens, chance), *evidence.notes(parameters, tokens)]
    if (lost := 1 - (step.compute + step.update) / sum(step) / bill.stretch) > _WASTEFUL:
        notes.append(f"Messages, waiting and failures take {lost:.0%} of the time. Fewer --gpus may cost less.")
    if not buyer.devices and 3600 * hours > LONGEST:
        notes.append(f"No number of these cards ends this run within {LONGEST // 86400} days.")
    if not (runs := "TPU" not in card.name):
        notes.append("Stoker does not run on TPUs. The figures are those of a trainer as efficient.")

    loss, (low, high) = outlook.loss(parameters, tokens), evidence.loss_range(outlook, parameters, tokens)
    sizes = {"Chinchilla": CHINCHILLA.best_size(flops), "Kaplan": kaplan_size(flops)}
    sizes[evidence.name] = evidence.law.best_size(flops)
    gigabytes, kwh = sum(parts) / 1e9, bill.kwh(hours)
    sure = 0.1 if work.fused and not (work.parallel.distributed or spec.novelty) else 0.2
    if sum(parts) * (1 + sure) > card.memory:
        notes.append("The memory is tight. If it runs out, lower train.micro_batch_size or set train.recompute=full.")
    return Forecast(
        design.parameters,
        tokens,
        flops,
        gigabytes,
        hours,
        bill.dollars(hours),
        kwh,
        min(chance, loss),
        ranges={
            "memory_gb": (gigabytes * (1 - sure), gigabytes * (1 + sure) + _LIBRARIES * work.fused),
            "hours": (hours * fast, hours * slow),
            "dollars": (bill.dollars(hours * fast), bill.dollars(hours * slow)),
            "kwh": (kwh * fast * 0.6, kwh * slow * 1.25),
            "predicted_loss": (0.0 if loss > chance else low, min(high, chance)),
        },
        memory_parts_gb={name: size / 1e9 for name, size in parts._asdict().items()},
        host_memory_gb=memory.state(work)[1] / 1e9,
        laws={name: {"parameters": size, "tokens": flops / (6 * size)} for name, size in sizes.items()},
        model=_described(spec, parameters),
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
        failures=3600 * hours / bill.between_failures,
        checkpoint_seconds=bill.interval,
        command=designer.command(table, text.path) if runs else None,
        notes=[*notes, landmarks.placing(flops)],
        assumptions=[evidence.assumption(), basis, *bill.assumptions()],
    )


def _described(spec: ModelSpec, active: int) -> str:
    kinds = f" ({', '.join(dict.fromkeys(spec.mixers))})" if spec.mixers != ("attention",) else ""
    grouped = f" ({spec.kv_heads} for keys and values)" if spec.kv_heads < spec.heads else ""
    parts = [f"{spec.layers} layers of {spec.width}{kinds}", *[plural(spec.heads, "head") + grouped] * spec.attends]
    if (experts := spec.experts).count:
        parts.append(f"{experts.active} of {experts.count} experts ({count(active)} parameters active)")
    return ", ".join([*parts, f"vocabulary {spec.vocab_size:,}", f"context {spec.context:,}"])


def _notes(buyer: BudgetSolver, parameters: int, tokens: int, chance: float) -> list[str]:
    outlook, notes = buyer.outlook, []
    if (passes := tokens / outlook.unique) > 1:
        fresh = replace(outlook, unique=math.inf).loss(parameters, tokens)
        waste = " Passes beyond about 16 add little, so add text or spend less." if passes > 16 else ""
        instead = f" Fresh text would give a loss of {fresh:.2f}." if fresh < chance else ""
        notes.append(f"The text repeats, in {passes:,.1f} passes.{instead}{waste}")
    elif math.isinf(outlook.unique):
        notes.append(f"It needs {count(tokens)} tokens of different text. If you have fewer, say how many with --data.")
    if outlook.inference:
        usual = replace(outlook, inference=0).size_within(6 * parameters * tokens)
        notes.append(
            f"Inference takes {2 * parameters * outlook.inference:.2e} FLOPs more. "
            f"Without it, the best size for this training would be {count(usual)}."
        )
    return [*notes, *filter(None, [landmarks.better_start(parameters, tokens, outlook.unique)])]
