"""`stoker eval` and `stoker harness`."""

import json
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Context, Option

from stoker.cli import options as shared
from stoker.cli.inference import read_scorer
from stoker.errors import StokerError
from stoker.messages import log, printable
from stoker.startup import import_for_command

Counts = str | None


def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="A model, or several to put side by side.")],
    text: Annotated[list[str] | None, Option(metavar="SOURCE", help="Text, chats or pairs to score.")] = None,
    task: Annotated[list[str] | None, Option(metavar="FILE", help="A file of questions. May be repeated.")] = None,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a window; the model's by default.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Score only the first N documents or rows.")] = None,
    text_field: shared.TextField = None,
    field: shared.Fields = None,
    ignore_field: shared.IgnoreFields = None,
    format: Annotated[
        str | None, Option(metavar="text|chat|completion", help="How to read the records of --text, as data.format.")
    ] = None,
    shots: Annotated[int | None, Option(metavar="N", help="Show N solved examples before each question.")] = None,
    examples: Annotated[str | None, Option(metavar="FILE", help="Their source. By default, the other rows.")] = None,
    template: Annotated[str | None, Option(metavar="TEXT", help="The prompt, with {fields} of the row.")] = None,
    separator: Annotated[str | None, Option(metavar="TEXT", help="Between prompt and answer (a space).")] = None,
    chat: Annotated[bool, Option("--chat", help="Ask each question as a user's message.")] = False,
    max_tokens: Annotated[int | None, Option(metavar="N", help="The longest generated answer (256).")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="What ends a generated answer.")] = None,
    answer: Annotated[str | None, Option(metavar="REGEX", help="Its last match is the final answer.")] = None,
    best_of: Annotated[Counts, Option(metavar="N,...", help="Also try the best-scored of N samples.")] = None,
    vote: Annotated[Counts, Option(metavar="N,...", help="Also try the commonest answer of N samples.")] = None,
    beam: Annotated[Counts, Option(metavar="N,...", help="Also try a search with N samples of each step.")] = None,
    scorer: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Ranks those samples. By default, likelihood does.")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="Of those samples (0.8).")] = None,
    step: Annotated[str | None, Option(metavar="TEXT", help="What ends a step of --beam (a line feed).")] = None,
    chart: Annotated[str | None, Option(metavar="FILE", help="Draw accuracy against FLOPs, as .svg or .png.")] = None,
    records: Annotated[str | None, Option(metavar="FILE", help="Write each row's result as JSON Lines.")] = None,
    seed: shared.Seed = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    as_json: shared.Json = False,
) -> None:
    """Measure the loss on text or chats, and accuracy on tasks."""
    import_for_command("stoker.scoring.evaluation")
    from stoker.scoring.evaluation import compare
    from stoker.scoring.results import as_table

    if any("\\n" in each for each in [*(stop or []), template or "", separator or "", step or ""]):
        log.warning("In a flag, \\n is a backslash and an n. For a line feed, bash and zsh take $'\\n'.")
    options = shared.given(
        task=task,
        context=context,
        limit=limit,
        text_field=text_field,
        shots=shots,
        examples=examples,
        field=field or None,
        ignore_field=ignore_field or None,
        format=format,
        template=template,
        separator=separator,
        chat=chat or None,
        max_tokens=max_tokens,
        stop=stop or None,
        answer=answer,
        best_of=best_of,
        vote=vote,
        beam=beam,
        temperature=temperature,
        step=step,
        chart=chart,
        scorer=read_scorer(scorer),
        records=records,
        seed=seed,
        device=device,
        precision=precision,
        kernels=kernels,
    )
    found = compare(models, text, **options)
    if not as_json:
        print(printable(as_table(found)))
    elif len(found) == 1:
        print(json.dumps(found[0].as_json()))
    else:
        print(json.dumps({"models": [evaluation.as_json() for evaluation in found]}))


def harness(
    rest: Context,
    model: shared.Model,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a window; the model's by default.")] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
) -> None:
    """Run lm-evaluation-harness on a model.

    All other flags are the harness's own, as in: stoker harness MODEL --tasks hellaswag --num_fewshot 5
    """
    if not find_spec("lm_eval"):
        raise StokerError("This needs lm-evaluation-harness: pip install lm-eval.")
    from stoker.scoring.harness import run

    run(model, rest.args, **shared.given(context=context, device=device, precision=precision, kernels=kernels))
