"""`stoker generate` and `stoker chat`."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stoker.cli import options as shared
from stoker.errors import StokerError
from stoker.messages import log, printable
from stoker.startup import import_for_command

if TYPE_CHECKING:
    from stoker.engine import Engine

Temperature = Annotated[
    float | None, Option(metavar="T", help="0 always takes the likeliest token (the model's default, or 0.8).")
]
TopK = Annotated[
    int | None, Option(metavar="K", help="Draw from the K likeliest tokens, or with 0 from all (the model's, or 0).")
]
TopP = Annotated[
    float | None, Option(metavar="P", help="Draw from the likeliest tokens that add up to P (the model's, or 1).")
]
Repetition = Annotated[
    float | None, Option(metavar="R", help="Above 1, tokens that came before become less likely (the model's, or 1).")
]


def write_out(pieces: Iterable[str]) -> None:
    """Stream a model's text: exactly into a pipe, and with control characters spelt out on a terminal."""
    for piece in pieces:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)


def open_engine(
    model: str, draft: str | None, settings: dict[str, Any], chat: bool, template_file: str | None, **where: str | None
) -> "Engine":
    from stoker.engine import Engine

    template = None if template_file is None else read_template(template_file)
    placement = shared.given(**where)
    placement["kernels"] = settings.pop("kernels", placement.get("kernels", "auto"))
    engine = Engine(model, draft=draft, settings=settings, **placement)
    if template is not None:
        engine.tokenizer = engine.tokenizer.with_chat_template(template)
    if chat and engine.tokenizer.chat_template is None:
        log.warning("%s is not a chat model: it has no chat template. Chats reach it as a plain transcript.", model)
    return engine


def read_template(file: str) -> str:
    """A Jinja file, or the JSON file in which a model keeps its template."""
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig")
        record = json.loads(text)
    except UnicodeDecodeError:
        raise StokerError(f"The chat template {file} is not UTF-8 text.") from None
    except (ValueError, RecursionError):
        record = None if file.lower().endswith(".json") else {"chat_template": text}
    if not (isinstance(record, dict) and isinstance(record.get("chat_template"), str)):
        raise StokerError(f"{file} is neither a Jinja template nor a JSON object with one as its chat_template.")
    return record["chat_template"]


def _settings(sequences: int, assignments: list[str] | None) -> dict[str, Any]:
    from stoker.config import parse_assignment

    return {"engine.max_sequences": sequences} | dict(map(parse_assignment, assignments or []))


def generate(
    model: shared.Model,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    max_tokens: Annotated[int, Option(metavar="N", help="Stop after this many tokens.")] = 200,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Stop before this text. May be repeated.")] = None,
    seed: shared.Seed = None,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message.")] = False,
    chat_template: shared.ChatTemplate = None,
    draft: shared.Draft = None,
    best_of: Annotated[int | None, Option(metavar="N", help="Take the best-scored of N samples.")] = None,
    vote: Annotated[int | None, Option(metavar="N", help="Take the commonest answer of N samples.")] = None,
    beam: Annotated[int | None, Option(metavar="N", help="Search step by step, with N samples of each step.")] = None,
    scorer: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A function of a prompt and a completion. By default, likelihood."),
    ] = None,
    answer: Annotated[
        str | None, Option(metavar="REGEX", help="Its last match is a sample's answer. By default, the last line.")
    ] = None,
    keep: Annotated[int | None, Option(metavar="K", help="The beams to keep (N/4).")] = None,
    step: Annotated[str | None, Option(metavar="TEXT", help="What ends a step (a line feed).")] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    assignments: shared.Assignments = None,
    as_json: shared.Json = False,
) -> None:
    """Continue a prompt, and print the continuation."""
    import_for_command("stoker.engine")
    from stoker.engine import Sampling, search
    from stoker.engine.language_model import DEFAULTS, write
    from stoker.engine.sampling import with_defaults
    from stoker.engine.strategies import Strategy

    asked = {kind: n for kind, n in {"best-of": best_of, "vote": vote, "beam": beam}.items() if n is not None}
    if len(asked) > 1:
        raise StokerError("Give only one of --best-of, --vote and --beam.")
    if not asked and (scorer, answer, keep, step) != (None,) * 4:
        raise StokerError("--scorer, --answer, --keep and --step go with --best-of, --vote or --beam.")
    if chat_template is not None and not chat:
        raise StokerError("--chat-template goes with --chat.")
    if any("\\n" in text for text in [*(stop or []), step or ""]):
        log.warning("In --stop and --step, \\n is a backslash and an n. For a line feed, bash and zsh take $'\\n'.")
    options = shared.given(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    options |= {"max_tokens": max_tokens, "seed": seed, "stop": stop or []}
    details: dict[str, Any] = {"answer": answer, "keep": keep, "step": step}
    kind, samples = next(iter(asked.items()), ("best-of", 1))
    Sampling.parse(options), Strategy.parse({"kind": kind, "samples": samples} | details)  # before the model loads
    function = read_scorer(scorer)

    settings = _settings(samples, assignments)
    engine = open_engine(
        model, draft, settings, chat, chat_template, device=device, precision=precision, kernels=kernels
    )
    given = engine.tokenizer.encode_chat([{"role": "user", "content": prompt}]) if chat else prompt
    if chat:
        options["stop"] += engine.tokenizer.chat_stops
    result: dict[str, Any] = {"prompt": prompt}
    if asked:
        judge = function and (lambda _, completion: function(prompt, completion))
        result |= asdict(search(engine, given, kind, samples, scorer=judge, **details, **options))
        pieces: Iterable[str] = [result["text"]]
    else:
        pieces = write(engine, given, with_defaults(DEFAULTS | engine.sampling_defaults, options))
    if as_json:
        result["text"] = "".join(pieces)
    else:
        write_out(pieces)
    _report(engine, result if as_json else None, searched=bool(asked))


def _report(engine: "Engine", result: dict[str, Any] | None, searched: bool) -> None:
    stats = engine.stats()
    if result is not None:
        for candidate in result.get("candidates", ()):  # JSON has no infinity
            candidate["score"] = max(-sys.float_info.max, min(candidate["score"], sys.float_info.max))
        spent = {"tokens": stats.generated_tokens, "flops": stats.flops}
        print(json.dumps(result | spent | {"drafted": stats.drafted, "accepted": stats.accepted}))
        return
    if searched:
        log.info("The search wrote %s tokens, with %.3g FLOPs.", f"{stats.generated_tokens:,}", stats.flops)
    if stats.drafted:
        log.info(
            "%d of %d guesses were right (%.0f%%).", stats.accepted, stats.drafted, 100 * stats.accepted / stats.drafted
        )


def read_scorer(address: str | None) -> Callable[[str, str], float] | None:
    """None stands for the model's own likelihood."""
    if address is None or address == "likelihood":
        return None
    from stoker.engine.user_code import read_function
    from stoker.errors import guarded

    return partial(guarded, f"The scorer {address}", read_function(address, "--scorer"))


def chat(
    model: shared.Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest reply.")] = 1024,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    seed: shared.Seed = None,
    chat_template: shared.ChatTemplate = None,
    draft: shared.Draft = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    assignments: shared.Assignments = None,
) -> None:
    """Talk with a model, a line at a time.

    Ctrl-C cuts a reply short, /new forgets the conversation, and Ctrl-D ends it.
    """
    import_for_command("stoker.engine")
    from stoker.engine import Conversation

    settings, typed = _settings(1, assignments), sys.stdin.isatty()
    engine = open_engine(
        model, draft, settings, True, chat_template, device=device, precision=precision, kernels=kernels
    )
    options = shared.given(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
    conversation = Conversation(engine, system, max_tokens=max_tokens, seed=seed, **options)
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
        log.info("Ctrl-C cuts a reply short, /new forgets the conversation, and Ctrl-D ends it.")
    for message in _messages(typed):
        try:
            if message == "/new":
                conversation.turns.clear()
            elif message:
                write_out(conversation.reply(message))
        except (KeyboardInterrupt, StokerError) as error:
            if not typed:
                raise
            print(printable(f"error: {error}") if isinstance(error, StokerError) else "", file=sys.stderr)


def _messages(typed: bool) -> Iterable[str]:
    sys.stdin.reconfigure(errors="replace", newline=None)  # type: ignore[union-attr]
    with suppress(EOFError):
        while True:
            yield input("> " if typed and sys.stdout.isatty() else "").removeprefix("\ufeff").strip()
