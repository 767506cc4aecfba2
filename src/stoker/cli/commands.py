"""The commands."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Option

import stoker
from stoker.cli import options as shared
from stoker.cli.evaluate import evaluate, harness
from stoker.cli.export import export
from stoker.cli.inference import chat, generate
from stoker.cli.planning import fit, plan, sweep, trends
from stoker.cli.quantize import quantize
from stoker.cli.serve import serve
from stoker.cli.train import demo, prepare, train
from stoker.registry import load_plugins

app = typer.Typer(
    help="From a folder of text to a trained language model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help takes longer to import than everything else here
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run folder, or several to compare.")],
    out: Annotated[str | None, Option(metavar="PAGE.html", help="By default, in the first run's folder.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Write one HTML page that shows what happened in a run, finished or not."""
    from stoker.corpus import local_path
    from stoker.report import write_report

    page = str(write_report([local_path(run) for run in runs], local_path(out) if out else None))
    print(json.dumps({"path": page}) if as_json else page)


def show(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Prepared data, or a run that holds some.")],
    dropped: Annotated[bool, Option("--dropped", help="The dropped documents instead, each with the reason.")] = False,
    card: Annotated[bool, Option("--card", help="The data card instead.")] = False,
) -> None:
    """Print the documents that were kept, as JSON Lines."""
    from stoker.data import show as listing

    sys.stdout.buffer.writelines(listing(data, dropped, card))
    sys.stdout.buffer.flush()


def bench(
    workload: Annotated[
        str,
        typer.Argument(
            help="A step of a preset, such as gpt2-124m; or attention, matmul, memory, scan, generate or quantized."
        ),
    ],
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="For generate: a model, or a preset (llama-1b). For quantized: a preset (llama-8b).",
        ),
    ] = None,
    peer: Annotated[
        list[str] | None, Option(metavar="NAME", help="Time only this peer, such as liger. May be repeated.")
    ] = None,
    peers: Annotated[bool, Option(help="Also time other implementations.")] = True,
    chart: Annotated[str | None, Option(metavar="FILE", help="Draw the roofline into an .svg or .png file.")] = None,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="S", help="How long to time each workload.")] = 10.0,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Time Stoker beside its peers and the card's limits."""
    from stoker.bench import Chart, bench
    from stoker.config import nest, parse_assignment

    if peer and not peers:
        raise stoker.StokerError("Give only one of --peer and --no-peers.")
    drawing = Chart(chart) if chart is not None else None
    overrides = nest(dict(map(parse_assignment, assignments or [])))
    report = bench(workload, overrides, (peer or None) if peers else [], seconds, bool(drawing), model)
    print(json.dumps(report.as_json()) if as_json else report.as_table(), flush=True)
    if drawing:
        drawing.write(report)


def doctor(as_json: shared.Json = False) -> None:
    """Show what is installed, which kernels will run, and why not."""
    found = stoker.doctor()
    if as_json:
        print(json.dumps(asdict(found)))
        return
    tables = [
        {"stoker": stoker.__version__, "python": found.python}
        | {name: version or "not installed" for name, version in found.packages.items()},
        {"device": f"{found.device}, {found.memory_gib} GiB", "precision": found.precision}
        | {"CUDA graph": "yes" if found.cuda_graph else "no"},
        found.kernels,
    ]
    blocks = ["\n".join(f"{name:<28}{value}" for name, value in table.items()) for table in tables]
    print("\n\n".join([*blocks, "\n".join(found.notes)]).rstrip())


def _add_command(name: str, command: Callable[..., None]) -> None:
    """Every command takes --plugin, and runs those files first."""

    @functools.wraps(command)
    def run(*, plugins: list[str] | None, **arguments: Any) -> None:
        load_plugins(plugins or [])
        command(**arguments)

    own = inspect.signature(command)
    plugins = inspect.Parameter("plugins", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=shared.Plugins)
    run.__signature__ = own.replace(parameters=[*own.parameters.values(), plugins])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {"plugins": shared.Plugins}
    passes_flags_on = command is harness
    settings = {"allow_extra_args": passes_flags_on, "ignore_unknown_options": passes_flags_on}
    app.command(name, context_settings=settings)(run)


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "train": train,
    "prepare": prepare,
    "report": report,
    "show": show,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "eval": evaluate,
    "harness": harness,
    "export": export,
    "quantize": quantize,
    "plan": plan,
    "sweep": sweep,
    "fit": fit,
    "trends": trends,
    "bench": bench,
    "doctor": doctor,
}
for _name, _command in _COMMANDS.items():
    _add_command(_name, _command)
