"""`stoker quantize`, and its account of what quantising saved and what it cost."""

import difflib
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from stoker import corpus, hardware, kernels
from stoker.checkpoint.atomic import MANIFEST, require_vacant
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.corpus import Source, Sources
from stoker.data.inputs import check_apart
from stoker.engine.loading import placement
from stoker.errors import StokerError
from stoker.interop import InMemoryModel, Model, merged, model_name, open_model
from stoker.kernels.backend import Backend
from stoker.messages import count, log, plural
from stoker.model import parameter_table
from stoker.quant import Quantization
from stoker.quant.settings import Method
from stoker.quantizer.calibration_data import Calibration, Texts, choose_texts
from stoker.quantizer.kl_eval import Fidelity, Predictions
from stoker.quantizer.layerwise import Placement
from stoker.quantizer.methods import quantized

_OWN_OPTIONS = {"damping": ("gptq", "fp8"), "smoothing": ("smoothquant",)}


@dataclass(frozen=True)
class Sizes:
    bytes_before: int  # of all the weights, as they are stored
    bytes_after: int
    matrix_bytes_bf16: int  # of the blocks' matrices alone
    matrix_bytes_after: int


@dataclass(frozen=True)
class QuantizeResult:
    """It can stand for its folder wherever a MODEL is taken. The keys of `as_json` are attributes too."""

    path: Path
    quantization: Quantization
    sizes: Sizes
    calibration_tokens: int
    context: int
    text: str | None  # what was scored
    fidelity: Fidelity | None

    def __fspath__(self) -> str:
        return str(self.path)

    def as_json(self) -> dict[str, Any]:
        found = {"path": str(self.path)} | self.quantization.model_dump() | asdict(self.sizes)
        found |= {"calibration_tokens": self.calibration_tokens, "context": self.context, "text": self.text}
        return found | (asdict(self.fidelity) if self.fidelity else dict.fromkeys(Fidelity.__annotations__))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (found := self.as_json()):
            raise AttributeError(f"The result of quantising has no {name}.")
        return found[name]

    def as_table(self) -> str:
        sizes, cost = self.sizes, self.fidelity
        rows = [
            ("", "before", "after", ""),
            _size_row("size", sizes.bytes_before, sizes.bytes_after),
            _size_row("blocks' matrices, against bf16", sizes.matrix_bytes_bf16, sizes.matrix_bytes_after),
        ]
        lines = [f"Wrote {self.path}: {describe(self.quantization)}."]
        if cost:
            ratio, error = math.exp(min(cost.loss_after - cost.loss_before, 700)), cost.loss_change_stderr
            change = f"{ratio - 1:+.2%}" + ("" if error is None else f" ± {100 * ratio * error:.2f}")
            rows += [
                ("perplexity", f"{cost.perplexity_before:.3f}", f"{cost.perplexity_after:.3f}", change),
                ("KL divergence, nats", "0", f"{cost.kl_divergence:.5f}", ""),
                ("same top token", "100%", f"{cost.top_token_agreement:.2%}", ""),
            ]
            lines.append(f"Scored on {plural(cost.tokens, 'token')} of {self.text}, in windows of {self.context:,}.")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def quantize(
    model: Model,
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
    home = None if isinstance(model, InMemoryModel) else corpus.local_path(model)
    folder = corpus.local_path(out)
    calibration, text = corpus.as_paths(calibration), corpus.as_paths(text)
    _check_out(folder, home)
    check_apart(folder, [*calibration, *text])

    stored = open_model(model, merge=False)
    if before := stored.spec.quantization:
        raise StokerError(
            f"{model_name(model)} is already quantised, by {before.method} to {before.bits} bits, and rounding it "
            "again would add to the error. Give the model that it was made from."
        )
    source = merged(stored)
    try:
        source.spec.quantized(quantization)
    except ValueError as refusal:
        raise StokerError(str(refusal)) from None
    if stored.spec.quantization.cache_bits == 8 and quantization.cache_bits != 8:
        log.info("The result leaves out this model's 8-bit cache. --cache-bits 8 keeps it.")
    if stored.spec.adapter.low_rank:
        log.info("Merging the LoRA into its %s first.", "4-bit base" if stored.spec.adapter.packing else "base")
    texts = choose_texts(source, home, method, calibration, text, settings)
    try:
        return _run(stored, folder, quantization, settings, texts, Placement(where, dtype), backend)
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


def _check_out(folder: Path, model: Path | None) -> None:
    """All that could stop the writing, before any time is spent."""
    if model and model.is_dir() and folder.resolve().is_relative_to(model.resolve()):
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
    place: Placement,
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
        unpacked_dtype = own if own.itemsize == 2 else torch.bfloat16
        result = quantized(source, quantization, texts.calibration, settings, place, unpacked_dtype)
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
    matrices = [name for name, info in table.items() if info.role == "matrix" and not info.adapter]
    marks = [name for name in result.weights if name not in table]
    return Sizes(
        sum(each_before),
        sum(weight.nbytes for weight in result.weights.values()),
        sum(2 * table[name].size for name in matrices),
        sum(result.weights[name].nbytes for name in matrices + marks),
    )


def _size_row(label: str, before: int, after: int) -> tuple[str, str, str, str]:
    return label, _bytes(before), _bytes(after), f"× {after / before:.3f}"


def _bytes(size: int) -> str:
    spelt = count(size)
    digits = spelt.rstrip("kMBT")
    return f"{digits} {spelt.removeprefix(digits).replace('B', 'G')}B"


def describe(quantization: Quantization) -> str:
    what = "weights and activations" if quantization.activations else f"weights in groups of {quantization.group}"
    weights = f"{quantization.method}, {quantization.bits}-bit {what}" if quantization else "16-bit weights"
    return weights + (", an 8-bit cache" if quantization.cache_bits == 8 else "")
