"""`stoker sweep`: many small runs on the user's text, for a scaling law or for a learning rate."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from stoker import config as layers
from stoker import hardware
from stoker.config import Table
from stoker.corpus import Source, Sources, local_path
from stoker.data.inputs import listed, only_prepared
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.kernels.backend import wants_triton
from stoker.messages import log
from stoker.parallel.context import world_size
from stoker.report.words import duration
from stoker.scaling import ladder, rates
from stoker.scaling.amounts import amount
from stoker.scaling.calibration import measured_card, retimed
from stoker.scaling.design import Designer
from stoker.scaling.runs import NEEDS_VALIDATION, SweepFolder, require_pretraining
from stoker.training.data_source import text_tokens
from stoker.training.settings import BUDGETS, TrainSettings, section, stack

DEFAULT_TIME = "10m"
MOST_RUNS = 200


def sweep(
    sources: Sources,
    out: Source,
    *,
    time: str | float | None = None,
    flops: str | float | None = None,
    tokens: str | float | None = None,
    check: bool = False,
    lr: str | Sequence[float] | None = None,
    widths: str | Sequence[int] | None = None,
    preset: str | None = None,
    val: Sources | None = None,
    config: Source | None = None,
    settings: Mapping[str, Any] | None = None,
) -> ladder.Ladder | rates.Rates:
    """Train a ladder of models and fit a law to it, or with `lr` one model at several rates. A second call continues.

    `time` is that of all runs' steps, and `flops` those of the largest run. `check` then trains a run of ten times
    those. `lr` is some rates, or 'auto'. `widths`, `tokens` and `preset` are for its runs.
    """
    asked = stack([layers.read_toml(local_path(config)) if config else {}, layers.nest(settings or {})])
    _check(asked, time, flops, tokens, check, lr, widths, preset)
    sources, val = listed(sources), listed(val)
    if section(asked, "data").get("val_fraction") in (0, "0") and not val:
        raise StokerError(f"{NEEDS_VALIDATION} Leave out data.val_fraction=0, or give --val.")
    timed = {} if flops is not None or tokens is not None else {"time": DEFAULT_TIME if time is None else time}
    train = TrainSettings.parse(section(asked, "train") | timed, "train.")
    device = hardware.pick_device(train.device)
    dtype = hardware.pick_dtype(train.precision, device)
    most = None if flops is None else amount("--flops", flops, 1e6, 1e24)
    length = None if tokens is None else amount("--tokens", tokens, 1, 1e14)
    tried = [] if lr in (None, "auto") else _numbers("--lr", lr, 3)
    wide = [] if widths is None else [round(width) for width in _numbers("--widths", widths, 1)]
    if (len(tried) or len(rates.USUAL)) * len(wide or [0]) > MOST_RUNS:
        raise StokerError(f"A sweep has at most {MOST_RUNS} runs. Give fewer rates or widths.")

    @cache
    def card() -> Card:
        return measured_card(device, dtype) if train.time else hardware.nominal_card(device, dtype)

    def design(designer: Designer) -> list[Table]:
        if lr is None:
            return ladder.design(replace(designer, card=card()), most, train.time)
        return rates.design(replace(designer, card=card()), tried, wide, most, train.time, length)

    request = {"--time": train.time, "--flops": most, "--tokens": length, "--lr": tried or lr, "--widths": wide}
    runs = SweepFolder(local_path(out), asked, request | {"--preset": preset})
    # The recipe would give these only to some sizes, which would put a step in the curves.
    left_off = {"model": {"dropout": 0.0}, "train": {"induction_heads": False, "sampled_softmax": False}}
    common = stack([{} if preset else left_off, asked])
    common.pop("data", None)
    nominal = hardware.nominal_card(device, dtype)
    blank = Designer(preset, common, nominal, itemsize=dtype.itemsize, fused=wants_triton(device))

    def vocab_size(tokens: float) -> int:
        first = design(replace(blank, unique_tokens=tokens))[0]
        return int(first["vocab_size"]) if lr is None else rates.vocab_size(first)

    with runs.claim():
        named = layers.preset(preset) if preset else {}
        for_data = section(asked if only_prepared(sources, val) else stack([named, asked]), "data")
        data = runs.data(sources, val, for_data, vocab_size)
        designer = replace(blank, vocab_size=data.tokenizer.vocab_size, unique_tokens=text_tokens(data))
        if "runs" not in runs.design:
            designed = design(designer)
            if train.time:
                designed = ladder.within(retimed(designed, designer, device), train.time, None if lr else designer)
            if lr is None:
                ladder.check_ladder(designed, designer)
            model = {} if preset else {key: designed[0][key] for key in ("vocab_size", "context")}
            chosen = {key: value for key, value in asked.items() if key in ("model", "optimizer", "schedule")}
            runs.store(shared=stack([{"model": model}, chosen]), runs=designed)
        designer = replace(designer, asked=stack([runs.design["shared"], common]))
        left = [run["seconds"] for run in runs.design["runs"] if run["name"] not in runs.design["losses"]]
        log.info(
            "Runs to train: %d of %d, in about %s of steps.", len(left), len(runs.design["runs"]), duration(sum(left))
        )
        return ladder.run_ladder(runs, designer, check) if lr is None else rates.search(runs, preset)


def _check(
    asked: Table, time: Any, flops: Any, tokens: Any, check: bool, lr: Any, widths: Any, preset: str | None
) -> None:
    require_pretraining(asked, "sweep")
    if sum(budget is not None for budget in (time, flops, tokens)) > 1:
        raise StokerError("Give only one of --time, --flops and --tokens.")
    if section(asked, "parallel") or world_size():
        raise StokerError("A sweep's models are small, so each trains on one device. Leave out the parallel settings.")
    if section(asked, "train").keys() & set(BUDGETS):
        raise StokerError("A sweep sets the budget of each run. Give it --time or --flops.")
    for flag, value in (("--widths", widths), ("--tokens", tokens), ("--preset", preset)):
        if value and lr is None:
            raise StokerError(f"{flag} is for a sweep of rates. Add --lr auto, or leave it out.")
    if lr is None and {"layers", "width"} <= section(asked, "model").keys():
        raise StokerError("A ladder chooses its own sizes. Leave out model.layers or model.width.")
    if lr is not None and (check or "lr" in section(asked, "optimizer")):
        raise StokerError("--lr sweeps the rate, so it takes neither --check nor optimizer.lr.")


def _numbers(flag: str, given: str | Sequence[float] | None, fewest: int) -> list[float]:
    items = re.split(r"[,;\s]+", given.strip(", ")) if isinstance(given, str) else given or []
    if len(found := sorted({amount(flag, item, 0, 32768) for item in items})) < fewest:
        raise StokerError(f"{flag} needs at least {fewest} different values, with commas between them.")
    return found
