"""The commands."""

import json
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

import stoker
from stoker.cli import options as shared
from stoker.cli.inference import chat, generate, write_out
from stoker.cli.serve import serve
from stoker.messages import count, log, plural

if TYPE_CHECKING:
    from stoker.training import TrainResult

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


def _refuse_expanded(sources: list[str]) -> None:
    """The shell turns `--val held/*.txt` into one validation file, followed by what look like sources."""
    for flag, after in zip(sys.argv, sys.argv[2:], strict=False):
        if len(sources) > 1 and flag in ("--val", "--quality", "--exclude") and after in sources:
            raise stoker.StokerError(
                f"{flag} takes one source, and the paths after it would be trained on. "
                f"Quote the glob or repeat {flag}, and put the training sources before it."
            )


def _summary(result: "TrainResult") -> str:
    return (
        f"Trained {result.parameters:,} parameters on {count(result.tokens)} tokens in {result.train_seconds:.1f} s "
        f"({count(result.tokens_per_second)} tokens/s).\n"
        f"Validation loss {result.val_loss:.4f}, {result.val_bits_per_byte:.4f} bits per byte, "
        f"at step {result.best_step} of {result.steps}.\n"
        f"Write with it: stoker generate {shlex.quote(result.path)}"
    )


@app.command()
def demo(
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder. By default a new stoker-demo.")] = None,
    time: Annotated[str | None, Option(metavar="40s", help="How long to train.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Train on a small text and write a sample, in about a minute."""
    from stoker.cli.demo import run_demo

    result, model = run_demo(out, time)
    if as_json:
        print(json.dumps(asdict(result) | {"sample": model.generate(seed=0)}))
    else:
        log.info("%s\n", _summary(result))
        write_out(model.stream(seed=0))


@app.command()
def train(
    sources: shared.Sources,
    out: Annotated[str, Option(metavar="RUN", help="The run folder.")],
    preset: Annotated[
        str | None, Option(metavar="NAME", help="tiny, shakespeare, gpt2-124m, llama-1b or llama-8b.")
    ] = None,
    time: Annotated[str | None, Option(metavar="10m", help="Budget in training time (5m by default).")] = None,
    tokens: Annotated[str | None, Option(metavar="2B", help="Budget in tokens.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Budget in optimizer steps.")] = None,
    val: shared.Val = None,
    seed: shared.Seed = None,
    devices: Annotated[int | None, Option(metavar="N", help="Train on this many GPUs of this machine.")] = None,
    tokenizer: shared.TokenizerKind = None,
    vocab_size: shared.VocabSize = None,
    text_field: shared.TextField = None,
    clean: shared.Clean = None,
    language: shared.Language = None,
    repeats: shared.Repeats = None,
    quality: shared.Quality = None,
    exclude: shared.Exclude = None,
    workers: shared.Workers = None,
    cluster: shared.Cluster = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    profile: Annotated[bool, Option("--profile", help="First show where a step's time goes.")] = False,
    config: Annotated[str | None, Option(metavar="FILE.toml", help="Settings that override the preset.")] = None,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Train a model on your text.

    Without --preset, Stoker sizes the model for the budget. The same command again continues the run.
    """
    from stoker.config import parse_assignment

    _refuse_expanded(sources)
    how = {"train.device": device, "train.precision": precision, "kernels": kernels, "train.profile": profile or None}
    result = stoker.train(
        sources,
        out,
        preset=preset,
        time=time,
        tokens=tokens,
        steps=steps,
        val=val,
        seed=seed,
        devices=devices,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        text_field=text_field,
        clean=clean,
        language=language,
        repeats=repeats,
        quality=quality,
        exclude=exclude,
        workers=workers,
        cluster=cluster,
        config=config,
        settings=shared.given(**how) | dict(map(parse_assignment, assignments or [])),
    )
    from stoker.parallel.ranks import is_first

    if is_first():
        print(json.dumps(asdict(result)) if as_json else _summary(result))


@app.command()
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


@app.command()
def prepare(
    sources: shared.Sources,
    out: Annotated[str, Option(metavar="DATA", help="The folder to write.")],
    val: shared.Val = None,
    tokenizer: shared.TokenizerKind = None,
    vocab_size: shared.VocabSize = None,
    text_field: shared.TextField = None,
    clean: shared.Clean = None,
    language: shared.Language = None,
    repeats: shared.Repeats = None,
    quality: shared.Quality = None,
    exclude: shared.Exclude = None,
    workers: shared.Workers = None,
    cluster: shared.Cluster = None,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Clean, deduplicate and tokenize text, for several runs to share.

    The same command again continues an interrupted job.
    """
    from stoker.config import parse_assignment

    _refuse_expanded(sources)
    result = stoker.prepare(
        sources,
        out,
        val=val,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        text_field=text_field,
        clean=clean,
        language=language,
        repeats=repeats,
        quality=quality,
        exclude=exclude,
        workers=workers,
        cluster=cluster,
        settings=dict(map(parse_assignment, assignments or [])),
    )
    summary = (
        f"{result.path} holds {plural(result.documents_kept, 'document')} as {result.tokens:,} tokens, "
        f"{result.val_tokens:,} of them for validation, in a vocabulary of {result.vocab_size:,}.\n"
        f"Read its data card: stoker show {shlex.quote(result.path)} --card"
    )
    print(json.dumps(asdict(result)) if as_json else summary)


@app.command()
def show(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Prepared data, or a run that holds some.")],
    dropped: Annotated[bool, Option("--dropped", help="The dropped documents instead, each with the reason.")] = False,
    card: Annotated[bool, Option("--card", help="The data card instead.")] = False,
) -> None:
    """Print the documents that were kept, as JSON Lines."""
    from stoker.data import show as listing

    sys.stdout.buffer.writelines(listing(data, dropped, card))
    sys.stdout.buffer.flush()


for command in (generate, chat, serve):
    app.command()(command)


@app.command("eval")
def evaluate(
    model: shared.Model,
    text: Annotated[list[str], Option(metavar="SOURCE", help="The text to score.")],
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a window; the model's by default.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Score only the first N documents.")] = None,
    text_field: shared.TextField = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    as_json: shared.Json = False,
) -> None:
    """Measure loss, perplexity and bits per byte on a text."""
    loaded = stoker.load(model, **shared.given(device=device, precision=precision, kernels=kernels))
    score = stoker.evaluate(loaded, text, context=context, limit=limit, text_field=text_field)
    summary = (
        f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.4f} bits per byte "
        f"({score.tokens:,} tokens, {score.bytes:,} bytes)"
    )
    print(json.dumps(asdict(score)) if as_json else summary)


@app.command()
def export(
    model: shared.Model,
    out: Annotated[str, Option(metavar="PATH", help="The folder to write.")],
    file_format: Annotated[str, Option("--format", metavar="hf", help="A Hugging Face folder.")] = "hf",
    as_json: shared.Json = False,
) -> None:
    """Write a model as a folder that transformers loads."""
    path = stoker.export(model, out, format=file_format)
    print(json.dumps({"path": str(path), "format": file_format}) if as_json else f"Exported to {path}.")


@app.command()
def bench(
    workload: Annotated[
        str, typer.Argument(help="A step of a preset, such as gpt2-124m; or attention, matmul, memory or generate.")
    ],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="For generate: a model, or a preset (llama-1b).")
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


@app.command()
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
