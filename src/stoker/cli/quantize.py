"""`stoker quantize`."""

import json
from typing import Annotated

from typer import Option

import stoker
from stoker.cli import options as shared
from stoker.messages import printable


def quantize(
    model: shared.Model,
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help="For the weights: rtn, gptq, awq or nf4. For the activations too, in 8 bits: smoothquant, llm-int8 "
            "or fp8. For the cache alone: none.",
        ),
    ],
    bits: Annotated[int | None, Option(metavar="4|8", help="Of each weight, for rtn, gptq and awq (4).")] = None,
    group: Annotated[int | None, Option(metavar="N", help="The weights that share a scale (128; nf4: 64).")] = None,
    symmetric: Annotated[bool, Option("--symmetric", help="No zero points, as in GGUF's Q4_0.")] = False,
    cache_bits: Annotated[int | None, Option(metavar="8|16", help="Of the cached keys and values (16).")] = None,
    calibration: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            parser=shared.SourcePath,
            help="Text or chats to calibrate on. By default a run's own data.",
        ),
    ] = None,
    calibration_tokens: Annotated[
        str | None, Option(metavar="N", help="How many to draw from it: 16k to 262k, by the model's size.")
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="SOURCE", parser=shared.SourcePath, help="The text to score. By default some is held out."),
    ] = None,
    text_tokens: Annotated[
        str | None, Option(metavar="N", help="Score only the first N tokens (32,768; of held-out text, 8,192).")
    ] = None,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in a window of either text (1,024).")] = None,
    text_field: shared.TextField = None,
    field: shared.Fields = None,
    ignore_field: shared.IgnoreFields = None,
    damping: Annotated[float | None, Option(metavar="X", help="Of GPTQ's Hessian (0.01).")] = None,
    smoothing: Annotated[float | None, Option(metavar="X", help="SmoothQuant's strength, 0 to 1 (0.5).")] = None,
    seed: shared.Seed = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    as_json: shared.Json = False,
) -> None:
    """Shrink a model to 4 or 8 bits, and measure what that costs."""
    options = shared.given(
        bits=bits,
        group=group,
        symmetric=symmetric or None,
        cache_bits=cache_bits,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        text=text,
        text_tokens=text_tokens,
        context=context,
        text_field=text_field,
        damping=damping,
        smoothing=smoothing,
        seed=seed,
        device=device,
        precision=precision,
        kernels=kernels,
        field=field,
        ignore_field=ignore_field,
    )
    result = stoker.quantize(model, out, method=method, **options)
    print(json.dumps(result.as_json()) if as_json else printable(result.as_table()))
