"""`stoker plan`: what to train, whether it fits, how long it takes and what it costs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stoker import config as layers
from stoker import hardware
from stoker.config import Table
from stoker.corpus import Source, local_path
from stoker.cost_model import shapes
from stoker.errors import StokerError
from stoker.hardware.cards import Card, card_named
from stoker.kernels.backend import wants_triton
from stoker.parallel import ParallelSettings
from stoker.scaling.amounts import amount
from stoker.scaling.budget import FAILURE_TIME, Budget, BudgetSolver
from stoker.scaling.calibration import measured_card
from stoker.scaling.design import Designer
from stoker.scaling.forecast import Forecast, forecast
from stoker.scaling.laws import AdjustedLaw
from stoker.scaling.prior import ScalingPrior, TextSize
from stoker.scaling.runs import require_pretraining
from stoker.training.budget import MANY_EPOCHS
from stoker.training.recipe import Recipe
from stoker.training.settings import BUDGETS, CheckpointSettings, TrainSettings, section, stack

Amount = str | float | None


def plan(
    *,
    preset: str | None = None,
    params: Amount = None,
    tokens: Amount = None,
    flops: Amount = None,
    dollars: Amount = None,
    time: Amount = None,
    gpu: str = "h100",
    gpus: int | None = None,
    price: Amount = None,
    data: Source | float | None = None,
    inference_tokens: Amount = None,
    fit: Source | None = None,
    config: Source | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Forecast:
    """Plan a run from a model (`preset` or `params`), a budget (`tokens`, `flops`, `dollars` or `time`), or both.

    `gpu` is a card's name, or 'local' to measure this machine's. `price` is one card's dollars an hour. `data` is
    prepared data or its number of tokens, which may have to repeat. `inference_tokens` is how many the model will read
    and write in its life. `fit` is a sweep, a table of runs or a fit's JSON, whose law replaces Chinchilla's.
    `config` and `settings` are as in `train`: the plan keeps whatever they fix.
    """
    prior = ScalingPrior(fit)
    from_file = layers.read_toml(local_path(config)) if config else {}
    asked = stack([{} if preset else prior.shared, from_file, layers.nest(settings or {})])
    require_pretraining(asked, "plan")
    has_model = bool(preset or params is not None or {"layers", "width"} <= section(asked, "model").keys())
    if preset and params is not None:
        raise StokerError("Give only one of --preset and --params.")
    size = None if params is None else amount("--params", params, shapes.SMALLEST, shapes.LARGEST)
    given = {"--tokens": tokens, "--flops": flops, "--dollars": dollars, "--time": time}
    if len(named := [flag for flag, value in given.items() if value is not None]) > 1:
        raise StokerError(f"{' and '.join(named)} are each a budget. Give only one.")
    train = section(stack([layers.preset(preset) if preset else {}, asked]), "train")
    train = {key: value for key, value in train.items() if not (named and key in BUDGETS)}
    train_settings = TrainSettings.parse(train | ({} if time is None else {"time": time}), "train.")
    parallel = section(asked, "parallel") | ({} if gpus is None else {"devices": gpus})
    devices = ParallelSettings.parse(parallel, "parallel.").devices if parallel.get("devices") is not None else None
    devices = devices or (1 if train_settings.time or gpu.lower() == "local" else None)

    text = TextSize.of(prior.data if data is None else data)
    designer = _designer(preset, _without_budget(asked), gpu, price, train_settings, text)
    designer, card = replace(designer, sizes_active=size is None), designer.card
    if devices and devices > card.node and devices % card.node:
        raise StokerError(f"--gpus {devices} is not whole nodes of {card.node}. Give {devices - devices % card.node}.")
    budget = _budget(tokens, flops, dollars, card)
    if train_settings.steps and not has_model:
        raise StokerError("train.steps is no budget for a model that is yet to be chosen. Give --tokens.")
    if train_settings.steps:
        budget = Budget(train_settings.steps * designer.draft(size, 20 * (size or 1e8)).work.step_tokens)
    elif train_settings.epochs:
        if math.isinf(text.tokens):
            raise StokerError("train.epochs counts passes over the data, so it needs --data. Or give --tokens.")
        budget = Budget(train_settings.epochs * text.tokens)
    elif train_settings.tokens or train_settings.time:
        budget = Budget(train_settings.tokens, None, train_settings.time and train_settings.time * (devices or 1))
    if not (has_model or any(vars(budget).values())):
        raise StokerError(
            "Give a model (--preset or --params), a budget (--tokens, --flops, --dollars or --time), or both."
        )

    checkpoint = section(asked, "checkpoint")
    failure_time = CheckpointSettings.parse({"failure_time": FAILURE_TIME} | checkpoint, "checkpoint.").failure_time
    inference = amount("--inference-tokens", inference_tokens or 0, 0, 1e24, or_zero=True)
    solver = BudgetSolver(designer, AdjustedLaw(prior.law, text.tokens, inference), budget, devices, failure_time)
    allocation = solver.for_model(size) if has_model else solver.optimal()
    seconds = train_settings.time
    if not budget.tokens and allocation.tokens > (enough := MANY_EPOCHS * text.tokens):
        solver, seconds = replace(solver, budget=Budget(enough)), None
        allocation = solver.for_model(size) if has_model else solver.optimal()
        left = ", so it leaves some of the budget" if any(vars(budget).values()) else ""
        allocation.notes.append(f"The plan stops at {MANY_EPOCHS} passes over the text{left}.")
    if train_settings.time and devices == 1 and not (has_model or prior.fit):
        allocation.notes.append(_recipes_choice(designer, train_settings.time))
    return forecast(solver, allocation, prior, text, seconds)


def _budget(tokens: Amount, flops: Amount, dollars: Amount, card: Card) -> Budget:
    if dollars is not None and not card.price:
        raise StokerError(f"--dollars needs a price above 0 for {card.name}. Give --price, in dollars an hour.")
    return Budget(
        None if tokens is None else amount("--tokens", tokens, 1, 1e18),
        None if flops is None else amount("--flops", flops, 1, 1e32),
        None if dollars is None else 3600 * amount("--dollars", dollars, 0, 1e12) / card.price,
    )


def _recipes_choice(designer: Designer, seconds: float) -> str:
    recipe, card = Recipe({"train": {"time": seconds}}), designer.card
    vocab_size = designer.vocab_size or recipe.vocab_limit(card)
    spec = recipe.choose(card, vocab_size, int(min(designer.unique_tokens, 1e15))).model
    return (
        f"`stoker train --time` alone would choose about {spec.layers} layers of {spec.width}, from sizes that were "
        "tuned for runs of up to a few minutes on a GPU. For such runs, prefer it."
    )


def _without_budget(asked: Table) -> Table:
    taken = {"parallel.devices", *(f"train.{budget}" for budget in BUDGETS)}
    return layers.nest({key: value for key, value in layers.flatten(asked).items() if key not in taken})


def _designer(
    preset: str | None, asked: Table, gpu: str, price: Amount, train: TrainSettings, text: TextSize
) -> Designer:
    if gpu.lower() == "local":
        device = hardware.pick_device(train.device)
        dtype = hardware.pick_dtype(train.precision, device)
        card, itemsize, fused = measured_card(device, dtype), dtype.itemsize, wants_triton(device)
    else:
        card, itemsize, fused = card_named(gpu), 2, True
        if train.precision == "fp32":
            raise StokerError("The listed rates are for 16 and 8 bits. To plan for fp32, measure it with --gpu local.")
        if train.precision == "fp8" and not card.fp8:
            raise StokerError(f"{card.name} has no FP8 arithmetic. Use the precision auto.")
    card = card if price is None else replace(card, price=amount("--price", price, 0, 1e6, or_zero=True))
    return Designer(preset, asked, card, text.vocab_size, text.tokens, itemsize, fused)
