"""From a model's weights to packed ones, a block at a time, by each of the methods."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.errors import StokerError
from stoker.model import ModelSpec, layer_of, parameter_table
from stoker.model.adapters.settings import TARGETS
from stoker.quant import Quantization
from stoker.quantizer import awq, floats, gptq, outliers
from stoker.quantizer.activation_stats import Inputs, observe
from stoker.quantizer.layerwise import Place, Walk
from stoker.quantizer.scale_folding import Block, fold, foldable, sharers
from stoker.quantizer.settings import Calibration
from stoker.scoring import Windows
from stoker.scoring.progress import counted

NEEDS_TEXT = ("gptq", "awq", "smoothquant", "llm-int8")
USES_TEXT = (*NEEDS_TEXT, "fp8")
_NEEDS_MOMENTS = ("gptq", "awq", "fp8")


@torch.inference_mode()
def quantized(
    source: Bundle,
    quantization: Quantization,
    text: Windows | None,
    settings: Calibration,
    place: Place,
    rest: torch.dtype = torch.bfloat16,
) -> Bundle:
    """The result is in host memory, and `rest` is the dtype of all that is not packed.

    GPTQ calibrates each block on what the quantised blocks before it give. The others see the original's activations.
    """
    spec, method, names = source.spec.quantized(quantization), quantization.method, parameter_table(source.spec)
    walk = Walk(text, place.device) if text and method in USES_TEXT else None
    result = {name: _sound(source.weights[name].to(rest), name) for name in names if layer_of(name) is None}
    for layer in counted(range(spec.layers), "Quantising"):
        prefix, seen = f"blocks.{layer}.", {}
        stored = {
            name: _sound(source.weights[name].to(place.device), name) for name in names if layer_of(name) == layer
        }
        if walk:
            stage = place.stage(source.spec, result | stored, layer)
            seen = observe(stage, walk, method in _NEEDS_MOMENTS, advance=method != "gptq")
            del stage
            if not all(inputs.finite for inputs in seen.values()):
                raise StokerError(f"The activations of block {layer} overflow on this text. Try --precision fp32.")
        block = {name.removeprefix(prefix): stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}
        for name, weight in pack_block(block, seen, spec, settings, prefix).items():
            result[prefix + name] = weight.to("cpu", rest if weight.is_floating_point() else weight.dtype)
        del block, seen
        if walk and method == "gptq" and layer + 1 < spec.layers:
            walk.advance(place.stage(spec, result, layer))
    return replace(source, spec=spec, weights=result)


def _sound(weight: Tensor, name: str) -> Tensor:
    if not weight.isfinite().all():
        raise StokerError(f"The model's {name} holds NaN or infinity. Quantise a checkpoint from before it diverged.")
    return weight


def pack_block(block: Block, seen: dict[str, Inputs], spec: ModelSpec, settings: Calibration, prefix: str) -> Block:
    """`spec` is the quantised one. It changes `block`, and `seen`, which is empty without calibration."""
    method, packing = spec.quantization.method, spec.quantization.packing
    if packing is None:
        return block
    if seen and method in ("awq", "smoothquant"):
        # A fold changes the rows of the matrix before, so it comes before the search for that one's columns.
        for matrix in (each for each in reversed(TARGETS) if foldable(each, spec)):
            scales = _scales(block[f"{matrix}.weight"], seen[matrix], matrix, spec, settings)
            fold(block, matrix, scales, spec)
            seen[matrix].divide(scales)
    for matrix in TARGETS:
        weight, inputs, grid, marks = block[f"{matrix}.weight"], seen.pop(matrix, None), None, None
        moments = inputs.moments if inputs else None
        if method == "fp8":
            grid = floats.shifted_grid(weight, moments, packing)
        if inputs and method == "llm-int8":
            block[f"{matrix}.outliers"] = marks = outliers.outlier_marks(inputs.peaks, packing)
        elif moments is not None and method == "awq":
            grid = awq.clipped_grid(weight, moments, packing)
        elif moments is not None:
            grid = grid or packing.fit(weight)
            weight = gptq.compensated(weight, moments, packing, grid, settings.damping, prefix + matrix)
        block[f"{matrix}.weight"] = packing.pack(weight, grid=grid, marks=marks)
    return block


def _scales(weight: Tensor, inputs: Inputs, matrix: str, spec: ModelSpec, settings: Calibration) -> Tensor:
    def shared(values: Tensor) -> Tensor:
        grouped = sharers(values, matrix, spec)
        return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()

    if inputs.moments is None:
        return outliers.smoothing_scales(shared(inputs.peaks), shared(weight.abs().amax(0)), settings.smoothing)
    assert spec.quantization.packing
    return awq.best_scales(weight, shared(inputs.sizes), inputs.moments, spec.quantization.packing)
