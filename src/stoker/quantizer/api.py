"""`stoker quantize`."""

import difflib
import math
import os
from pathlib import Path
from typing import Any, get_args

import torch

from stoker import corpus, hardware, kernels
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.checkpoint.folder import MANIFEST, require_vacant
from stoker.corpus import Source, Sources
from stoker.data.inputs import check_apart
from stoker.engine.loading import placement
from stoker.errors import StokerError
from stoker.interop import merged, open_model
from stoker.kernels.backend import Backend
from stoker.messages import log, plural
from stoker.model import parameter_table
from stoker.quant import Quantization
from stoker.quant.settings import Method
from stoker.quantizer.kl_eval import Predictions
from stoker.quantizer.layerwise import Place
from stoker.quantizer.methods import quantized
from stoker.quantizer.result import QuantizeResult, Sizes
from stoker.quantizer.settings import Calibration
from stoker.quantizer.texts import Texts, choose_texts

_OWN_OPTIONS = {"damping": ("gptq", "fp8"), "smoothing": ("smoothquant",)}


def quantize(
    model: Source,
    out: Source,
    *,
    method: str,
    calibration: Sources | None = None,
    text: Sources | None = None,
    device: str = "auto",
    precision: str = "auto",
    kernels: str = "auto",
    **options: Any,
) -> QuantizeResult:
    """Write `model` to `out` in fewer bits, and measure on `text` what that cost.

    `options` are the fields of `Quantization`, such as `bits` and `group`, and those of `Calibration`.
    """
    quantization, settings = parse_settings(method, {key: value for key, value in options.items() if value is not None})
    where, dtype, backend = placement(device, precision, kernels)
    if method == "fp8" and where.type == "mps":
        raise StokerError("PyTorch has no FP8 on Apple's GPU. Pass --device cpu, or use smoothquant.")
    home, folder = corpus.local_path(model), corpus.local_path(out)
    calibration, text = corpus.as_paths(calibration), corpus.as_paths(text)
    _check_out(folder, home)
    check_apart(folder, [*calibration, *text])

    stored = open_model(model, merge=False)
    if before := stored.spec.quantization:
        raise StokerError(
            f"{os.fspath(model)} is already quantised, by {before.method} to {before.bits} bits, and rounding it again "
            "would add to the error. Give the model that it was made from."
        )
    source = merged(stored)
    try:
        source.spec.quantized(quantization)
    except ValueError as refusal:
        raise StokerError(str(refusal)) from None
    if stored.spec.quantization.cache_bits == 8 != quantization.cache_bits:
        log.info("The result leaves out this model's 8-bit cache. --cache-bits 8 keeps it.")
    if stored.spec.adapter.low_rank:
        log.info("Merging the LoRA into its %s first.", "4-bit base" if stored.spec.adapter.packing else "base")
    texts = choose_texts(source, home, method, calibration, text, settings)
    try:
        return _run(stored, folder, quantization, settings, texts, Place(where, dtype), backend)
    except torch.OutOfMemoryError:
        kept = f" The quantised model is in {folder}, unscored." if (folder / MANIFEST).exists() else ""
        raise StokerError(
            f"One block and its calibration do not fit in the free memory of {hardware.describe(where)}.{kept} "
            "Try a shorter --context, or --device cpu."
        ) from None


def parse_settings(method: str, options: dict[str, Any]) -> tuple[Quantization, Calibration]:
    if method not in (known := get_args(Method)):
        hint = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(str(method).lower(), known, 1))
        raise StokerError(f"Unknown method '{method}'. {hint}Choose from: {', '.join(known)}.")
    stored = {key: options.pop(key) for key in Quantization.model_fields if key in options}
    for key, allowed in (("bits", (4, 8)), ("cache_bits", (8, 16))):
        if stored.get(key, 8) not in allowed:
            raise StokerError(f"--{key.replace('_', '-')} is {allowed[0]} or {allowed[1]}, and not {stored[key]}.")
    if stored.get("group") == 0:
        raise StokerError("--group 0 does not give one scale to a row. Give a power of two, or leave it out.")
    if method == "none" and {key: value for key, value in stored.items() if value} != {"cache_bits": 8}:
        raise StokerError("--method none leaves the weights in 16 bits. It goes with --cache-bits 8 alone.")
    for key, methods in _OWN_OPTIONS.items():
        if key in options and method not in methods:
            raise StokerError(f"--{key} goes with --method {' or '.join(methods)}.")
    return Quantization.parse(stored | {"method": method}), Calibration.parse(options)


def _check_out(folder: Path, model: Path) -> None:
    """All that could stop the writing, before any time is spent."""
    if model.is_dir() and folder.resolve().is_relative_to(model.resolve()):
        raise StokerError(f"--out {folder} is inside the model {model}, which is never changed. Choose another folder.")
    require_vacant(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise StokerError(f"--out {folder} cannot be written: {nearest} is no folder that you may write in.")


def _run(
    stored: Bundle,
    folder: Path,
    quantization: Quantization,
    settings: Calibration,
    texts: Texts,
    place: Place,
    backend: Backend,
) -> QuantizeResult:
    source, own = merged(stored), stored.weights["norm.weight"].dtype
    calibrated, fidelity = texts.calibration.tokens if texts.calibration else 0, None
    if place.device.type == "cpu":
        hardware.keep_freed_memory()
    with kernels.use(backend), hardware.current(place.device):
        original = texts.scored and Predictions(source, texts.scored, place, "the original")
        if original and not original.finite:
            exact = place.dtype == torch.float32
            remedy = "Give a checkpoint from before it diverged" if exact else "Try --precision fp32"
            raise StokerError(f"The model computes NaN or infinity before it is quantised. {remedy}.")
        if calibrated:
            log.info("Calibrating on %s of %s.", plural(calibrated, "token"), texts.calibration_name)
        rest = own if own.itemsize == 2 else torch.bfloat16
        result = quantized(source, quantization, texts.calibration, settings, place, rest)
        write_bundle(result, folder)
        if original and texts.scored:
            log.info("The model is in %s. Scoring it.", folder)
            if (predictions := Predictions(result, texts.scored, place, "the quantised model")).finite:
                fidelity = predictions.against(original)
            else:
                log.warning("The quantised model overflows in %s, so it has no score. Run it in fp32.", place.dtype)
    name = texts.scored_name if fidelity else None
    context = settings.window(source.spec)
    return QuantizeResult(folder, quantization, sizes(stored, result), calibrated, context, name, fidelity)


def sizes(stored: Bundle, result: Bundle) -> Sizes:
    itemsize, table = stored.weights["norm.weight"].dtype.itemsize, parameter_table(result.spec)
    each_before = (
        math.prod(info.stored_shape) * (1 if info.packing else itemsize)
        for info in parameter_table(stored.spec).values()
    )
    matrices = [name for name, info in table.items() if info.role == "matrix" and "_adapter." not in name]
    marks = [name for name in result.weights if name not in table]
    return Sizes(
        sum(each_before),
        sum(weight.nbytes for weight in result.weights.values()),
        sum(2 * table[name].size for name in matrices),
        sum(result.weights[name].nbytes for name in matrices + marks),
    )
