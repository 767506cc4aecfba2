"""`stoker demo`, `stoker train` and `stoker prepare`."""

import gc
import json
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

import stoker
from stoker.cli import options as shared
from stoker.cli.inference import read_template, write_out
from stoker.messages import count, log, plural
from stoker.registry import plugin_files
from stoker.startup import import_for_command

if TYPE_CHECKING:
    from stoker.training import TrainResult


def _refuse_expanded(sources: list[str]) -> None:
    """The shell turns `--val held/*.txt` into one validation file, followed by what look like sources."""
    for flag, after in zip(sys.argv, sys.argv[2:], strict=False):
        if len(sources) > 1 and flag in ("--val", "--quality", "--exclude") and after in sources:
            raise stoker.StokerError(
                f"{flag} takes one source, and the paths after it would be trained on. "
                f"Quote the glob or repeat {flag}, and put the training sources before it."
            )


def _changes(result: "TrainResult") -> str:
    from stoker.report.gains import Change, title

    lines = ["Bits per byte, before and after:\n"] if result.changes else []
    for text, figures in result.changes.items():
        change = Change(**figures)
        lines.append(f"  {title(text) + ':':<25}{change.before:.4f} -> {change.after:.4f}  {change.percent}\n")
    return "".join(lines)


def _score(result: "TrainResult") -> str:
    at = f"at step {result.best_step} of {result.steps}"
    if result.best_teacher:
        at = f"from teacher {result.best_teacher}, which the student did not beat"
    if result.val_reward is not None:
        return f"Held-out reward {result.val_reward:.4g}, {at}."
    if result.val_loss is None:
        return f"Nothing was held out, so there is no validation loss. The model is that of step {result.steps}."
    return f"Validation loss {result.val_loss:.4f}, {result.val_bits_per_byte:.4f} bits per byte, {at}."


def _summary(result: "TrainResult") -> str:
    trained = f"{result.parameters:,}"
    if result.trained_parameters < result.parameters:
        trained = f"{result.trained_parameters:,} of {trained}"
    model = f"{trained} parameters"
    if result.teachers:
        model = f"{plural(result.teachers, 'teacher')} and a student of {model}"
    next_step = "Talk with it: stoker chat" if result.chats else "Write with it: stoker generate"
    plugins = "".join(f" --plugin {shlex.quote(file)}" for file in plugin_files())
    return (
        f"Trained {model} on {count(result.tokens)} tokens in {result.train_seconds:.1f} s "
        f"({count(result.tokens_per_second)} tokens/s).\n"
        f"{_score(result)}\n"
        f"{_changes(result)}"
        f"{next_step} {shlex.quote(result.path)}{plugins}"
    )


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


def train(
    sources: shared.Sources,
    out: Annotated[str, Option(metavar="RUN", help="The run folder.")],
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Transformers: tiny, shakespeare, gpt2-124m, llama-1b, llama-8b. Other mixers: latent, linear, s4, "
            "mamba, mamba2, rwkv. With experts: mixtral, switch, deepseek, jamba.",
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="portable|fast",
            help="Without --preset: a model that exports everywhere (the default), or a better one that may not.",
        ),
    ] = None,
    base: Annotated[str | None, Option("--from", metavar="MODEL", help="Continue this model.")] = None,
    replay: Annotated[
        str | None, Option(metavar="SOURCE", help="With --from: general text to mix in, so that less is forgotten.")
    ] = None,
    replay_share: Annotated[float | None, Option(metavar="0.25", help="Its share of the sequences.")] = None,
    general: Annotated[
        str | None, Option(metavar="SOURCE", help="With --from: text on which to measure what is forgotten.")
    ] = None,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="Distil this model into the new one.")] = None,
    reward: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Reinforce what this function rewards. The sources are prompts."),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="NAME", help="pretrain, sft, distill, ensemble, grpo or a plug-in's. By default Stoker chooses."
        ),
    ] = None,
    time: Annotated[str | None, Option(metavar="10m", help="Budget in training time (5m by default).")] = None,
    tokens: Annotated[str | None, Option(metavar="2B", help="Budget in tokens.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Budget in optimizer steps.")] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Budget in passes over the data, such as 3 or 0.5.")
    ] = None,
    val: shared.Val = None,
    task: Annotated[
        list[str] | None, Option(metavar="FILE", help="A task to score as the run goes. May be repeated.")
    ] = None,
    seed: shared.Seed = None,
    devices: Annotated[int | None, Option(metavar="N", help="Train on this many GPUs of this machine.")] = None,
    tokenizer: shared.TokenizerKind = None,
    vocab_size: shared.VocabSize = None,
    new_tokens: shared.NewTokens = None,
    chat_template: shared.ChatTemplate = None,
    text_field: shared.TextField = None,
    field: shared.Fields = None,
    ignore_field: shared.IgnoreFields = None,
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
    """Train a model on your text, chats or pairs of a prompt and its completion.

    Without --preset or --from, Stoker sizes the model for the budget. The same command again continues the run.
    """
    from stoker.config import parse_assignment
    from stoker.corpus import Workers, local_path
    from stoker.data.warm_up import workers_ahead

    _refuse_expanded(sources)
    flags = {"train.device": device, "train.precision": precision, "kernels": kernels, "train.profile": profile or None}
    with workers_ahead(sources, local_path(out) / "data", Workers(workers, cluster)):
        import_for_command("stoker.training")
        result = stoker.train(
            sources,
            out,
            preset=preset,
            recipe=recipe,
            base=base,
            replay=replay,
            replay_share=replay_share,
            general=general,
            teacher=teacher,
            reward=reward,
            method=method,
            time=time,
            tokens=tokens,
            steps=steps,
            epochs=epochs,
            val=val,
            task=task,
            seed=seed,
            devices=devices,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            new_tokens=new_tokens,
            chat_template=chat_template and read_template(chat_template),
            text_field=text_field,
            field=field,
            ignore_field=ignore_field,
            clean=clean,
            language=language,
            repeats=repeats,
            quality=quality,
            exclude=exclude,
            workers=workers,
            cluster=cluster,
            config=config,
            settings=shared.given(**flags) | dict(map(parse_assignment, assignments or [])),
        )
    from stoker.parallel.context import is_main_process

    if is_main_process():
        print(json.dumps(asdict(result)) if as_json else _summary(result))


def prepare(
    sources: shared.Sources,
    out: Annotated[str, Option(metavar="DATA", help="The folder to write.")],
    val: shared.Val = None,
    tokenizer: shared.TokenizerKind = None,
    vocab_size: shared.VocabSize = None,
    new_tokens: shared.NewTokens = None,
    chat_template: shared.ChatTemplate = None,
    text_field: shared.TextField = None,
    field: shared.Fields = None,
    ignore_field: shared.IgnoreFields = None,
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
    import_for_command("stoker.data.preparation")
    result = stoker.prepare(
        sources,
        out,
        val=val,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        new_tokens=new_tokens,
        chat_template=chat_template and read_template(chat_template),
        text_field=text_field,
        field=field,
        ignore_field=ignore_field,
        clean=clean,
        language=language,
        repeats=repeats,
        quality=quality,
        exclude=exclude,
        workers=workers,
        cluster=cluster,
        settings=dict(map(parse_assignment, assignments or [])),
    )
    gc.freeze()  # or the exit would walk all that Numba has loaded
    summary = (
        f"{result.path} holds {plural(result.documents_kept, 'document')} as {result.tokens:,} tokens, "
        f"{result.val_tokens:,} of them for validation, in a vocabulary of {result.vocab_size:,}.\n"
        f"Read its data card: stoker show {shlex.quote(result.path)} --card"
    )
    print(json.dumps(asdict(result)) if as_json else summary)
