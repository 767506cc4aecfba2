"""`stoker plan`, `stoker sweep`, `stoker fit` and `stoker trends`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

import stoker
from stoker.cli import options as shared

Config = Annotated[str | None, Option(metavar="FILE.toml", help="Settings, as in train.")]
Chart = Annotated[str | None, Option(metavar="FILE", help="Also draw it, into an .svg or .png file.")]


def _print(result: Any, as_json: bool) -> None:
    from stoker.messages import printable

    print(json.dumps(result.as_json()) if as_json else printable(result.as_text()), flush=True)


def _settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The keywords are settings, with two underscores for the dot."""
    from stoker.config import parse_assignment

    given = {key.replace("__", "."): value for key, value in shared.given(**flags).items()}
    return given | dict(map(parse_assignment, assignments or []))


def plan(
    preset: Annotated[str | None, Option(metavar="NAME", help="The model, as in train.")] = None,
    params: Annotated[str | None, Option(metavar="7B", help="Or its size. By default the best for the budget.")] = None,
    tokens: Annotated[str | None, Option(metavar="2T", help="Budget in tokens.")] = None,
    flops: Annotated[str | None, Option(metavar="1e21", help="Budget in FLOPs.")] = None,
    dollars: Annotated[str | None, Option(metavar="500", help="Budget in rent.")] = None,
    time: Annotated[str | None, Option(metavar="8h", help="Budget in training time.")] = None,
    gpu: Annotated[str, Option(metavar="NAME|local", help="A card, or this machine's, which is measured.")] = "h100",
    gpus: Annotated[
        int | None, Option(min=1, max=2**16, metavar="N", help="By default the fewest that fit and end within 30 days.")
    ] = None,
    price: Annotated[str | None, Option(metavar="DOLLARS", help="The rent of one card for an hour.")] = None,
    data: Annotated[str | None, Option(metavar="DATA|26M", help="Your prepared text, or its tokens.")] = None,
    inference_tokens: Annotated[
        str | None, Option(metavar="1T", help="The tokens that the model will serve, which favour a smaller one.")
    ] = None,
    fit: Annotated[
        str | None, Option(metavar="DIR|RUNS.csv|FIT.json", help="Runs, or a fit, whose law replaces Chinchilla's.")
    ] = None,
    precision: shared.Precision = None,
    config: Config = None,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Say what to train, whether it fits, how long it takes and what it costs."""
    result = stoker.plan(
        preset=preset,
        params=params,
        tokens=tokens,
        flops=flops,
        dollars=dollars,
        time=time,
        gpu=gpu,
        gpus=gpus,
        price=price,
        data=data,
        inference_tokens=inference_tokens,
        fit=fit,
        config=config,
        settings=_settings(assignments, train__precision=precision),
    )
    _print(result, as_json)


def sweep(
    sources: shared.Sources,
    out: Annotated[str, Option(metavar="DIR", help="The sweep's folder.")],
    time: Annotated[str | None, Option(metavar="10m", help="Training time of all runs (10m by default).")] = None,
    flops: Annotated[str | None, Option(metavar="1e15", help="Or the FLOPs of the largest run.")] = None,
    check: Annotated[bool, Option("--check", help="Then predict and train a run of ten times the largest.")] = False,
    lr: Annotated[str | None, Option(metavar="auto|A,B,C", help="Sweep these learning rates instead.")] = None,
    widths: Annotated[str | None, Option(metavar="A,B", help="With --lr: at these widths, under muP.")] = None,
    tokens: Annotated[str | None, Option(metavar="5M", help="With --lr: the tokens of each run.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="With --lr: the model.")] = None,
    val: shared.Val = None,
    seed: shared.Seed = None,
    tokenizer: shared.TokenizerKind = None,
    vocab_size: shared.VocabSize = None,
    text_field: shared.TextField = None,
    field: shared.Fields = None,
    ignore_field: shared.IgnoreFields = None,
    clean: shared.Clean = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    config: Config = None,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Train a ladder of small models on your text, and fit a scaling law to them.

    The same command again continues the sweep.
    """
    from stoker.scaling.sweep import sweep as run_sweep

    settings = _settings(
        assignments,
        data__tokenizer=tokenizer,
        data__vocab_size=vocab_size,
        data__text_field=text_field,
        data__clean=clean,
        train__seed=seed,
        train__device=device,
        train__precision=precision,
        data__field=field,
        data__ignore_field=ignore_field,
    )
    result = run_sweep(
        sources,
        out,
        time=time,
        flops=flops,
        tokens=tokens,
        check=check,
        lr=lr,
        widths=widths,
        preset=preset,
        val=val,
        config=config,
        settings=settings,
    )
    _print(result, as_json)


def _with_roles(columns: dict[str, str | None], fields: list[str] | None) -> dict[str, Any]:
    for assignment in fields or []:
        role, _, name = assignment.partition("=")
        if role not in columns or not name:
            raise stoker.StokerError(
                f"--field needs ROLE=NAME, but got '{assignment}'. The roles are: {', '.join(columns)}."
            )
        columns = columns | {role: name}
    return columns


def fit(
    runs: Annotated[str, Argument(metavar="RUNS.csv|DIR", help="A table with a row for each run, or a sweep.")],
    params_column: Annotated[str | None, Option(metavar="NAME", help="The column of model sizes.")] = None,
    tokens_column: Annotated[str | None, Option(metavar="NAME", help="The column of training tokens.")] = None,
    flops_column: Annotated[str | None, Option(metavar="NAME", help="Or that of FLOPs, as 6 × size × tokens.")] = None,
    loss_column: Annotated[str | None, Option(metavar="NAME", help="The column of losses.")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="Or name a column by role: params, tokens, flops or loss.")
    ] = None,
    ignore_field: shared.IgnoreFields = None,
    drop_worst: Annotated[int, Option(min=0, metavar="N", help="Leave out the N highest losses.")] = 0,
    bootstrap: Annotated[int, Option(min=0, max=10_000, metavar="N", help="Resamples for the intervals.")] = 200,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the resamples.")] = 0,
    chart: Chart = None,
    as_json: shared.Json = False,
) -> None:
    """Fit a scaling law and IsoFLOP curves to some runs."""
    from stoker.outputs import ChartFile
    from stoker.scaling import charts, fitting

    picture = None if chart is None else ChartFile(chart)
    given = {"params": params_column, "tokens": tokens_column, "flops": flops_column, "loss": loss_column}
    columns = {f"{role}_column": name for role, name in _with_roles(given, field).items()}
    result = fitting.fit(
        runs, **columns, ignored=ignore_field or (), drop_worst=drop_worst, bootstrap=bootstrap, seed=seed
    )
    _print(result, as_json)
    if picture:
        charts.draw_fit(result, picture)


def trends(
    table: Annotated[str, Argument(metavar="TABLE.csv", help="Epoch AI's models or hardware, or any dated table.")],
    date_column: Annotated[str | None, Option(metavar="NAME", help="The column of dates.")] = None,
    column: Annotated[list[str] | None, Option(metavar="NAME", help="A column to fit. May be repeated.")] = None,
    field: Annotated[list[str] | None, Option(metavar="date=NAME", help="Or name the column of dates so.")] = None,
    ignore_field: shared.IgnoreFields = None,
    split: Annotated[
        list[int] | None, Option(metavar="YEAR", help="A year that begins an era (2010). May be repeated.")
    ] = None,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=TEXT", help="Only the rows that hold this.")] = None,
    chart: Chart = None,
    as_json: shared.Json = False,
) -> None:
    """Fit the growth of compute, models and hardware over the years."""
    from stoker.outputs import ChartFile
    from stoker.scaling import charts
    from stoker.scaling.trends import trends as fit_trends

    picture = None if chart is None else ChartFile(chart)
    date_column = _with_roles({"date": date_column}, field)["date"]
    result = fit_trends(
        table,
        date_column=date_column,
        columns=column or [],
        splits=split or [],
        where=where or [],
        ignored=ignore_field or (),
    )
    _print(result, as_json)
    if picture:
        charts.draw_trends(result, picture)
