"""From a model's weights to packed ones, a block at a time, by each of the methods."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.errors import StokerError
from stoker.messages import with_progress
from stoker.model import LayerSpec, layer_of, parameter_table
from stoker.model.sublayer import ScaleFold
from stoker.quant import Packing, Quantization
from stoker.quantizer import awq, gptq, w8a8
from stoker.quantizer.calibration_data import USES_TEXT, Calibration
from stoker.quantizer.layerwise import Activations, InputStats, Placement, collect_stats
from stoker.quantizer.scale_folding import BlockWeights, apply_fold, folds_of, shared_maximum
from stoker.scoring import Windows

_NEEDS_MOMENTS = ("gptq", "awq", "fp8")


@torch.inference_mode()
def quantized(
    source: Bundle,
    quantization: Quantization,
    text: Windows | None,
    settings: Calibration,
    placement: Placement,
    unpacked_dtype: torch.dtype = torch.bfloat16,
) -> Bundle:
    """The result is in host memory.

    GPTQ calibrates each block on what the quantised blocks before it give. The others see the original's activations.
    """
    spec, method = source.spec.quantized(quantization), quantization.method
    table = parameter_table(spec)
    activations = Activations(text, placement.device) if text and method in USES_TEXT else None
    result = {name: _finite(source.weights[name].to(unpacked_dtype), name) for name in table if layer_of(name) is None}
    for layer_idx in with_progress(range(spec.layers), "Quantising"):
        prefix, names = f"blocks.{layer_idx}.", [name for name in table if layer_of(name) == layer_idx]
        stored = {name: _finite(source.weights[name].to(placement.device), name) for name in names}
        stats = {}
        if activations:
            stage = placement.stage(source.spec, result | stored, layer_idx)
            stats = collect_stats(stage, activations, method in _NEEDS_MOMENTS, advance=method != "gptq")
            del stage
            if not all(each.finite for each in stats.values()):
                raise StokerError(f"The activations of block {layer_idx} overflow on this text. Try --precision fp32.")
        block = {name.removeprefix(prefix): stored.pop(name).to(torch.float32, copy=True) for name in names}
        matrices = [name.removeprefix(prefix).removesuffix(".weight") for name in names if table[name].packing]
        pack_block(block, matrices, stats, spec.layer(layer_idx), settings)
        for name, weight in block.items():
            result[prefix + name] = weight.to("cpu", unpacked_dtype if weight.is_floating_point() else weight.dtype)
        del block, stats
        if activations and method == "gptq" and layer_idx + 1 < spec.layers:
            activations.advance(placement.stage(spec, result, layer_idx))
    return replace(source, spec=spec, weights=result)


def _finite(weight: Tensor, name: str) -> Tensor:
    if not weight.isfinite().all():
        raise StokerError(f"The model's {name} holds NaN or infinity. Quantise a checkpoint from before it diverged.")
    return weight


def pack_block(
    block: BlockWeights, matrices: list[str], stats: dict[str, InputStats], layer: LayerSpec, settings: Calibration
) -> None:
    """Replace the block's `matrices` by packed ones. It uses up `stats`, which is empty without calibration."""
    method, packing = layer.quantization.method, layer.quantization.packing
    if packing is None:
        return
    if stats and method in ("awq", "smoothquant"):
        # A fold changes the rows of the matrix before, so it comes before the search for that one's columns.
        for matrix, fold in reversed(folds_of(layer).items()):
            scales = _scales(block[f"{matrix}.weight"], stats[matrix], fold, packing, settings)
            apply_fold(block, matrix, scales, fold)
            stats[matrix].divide(scales)
    for matrix in matrices:
        weight, inputs = block[f"{matrix}.weight"], stats.pop(matrix, None)
        moments = inputs.moments if inputs else None
        grid = w8a8.fp8_grid(weight, moments, packing) if method == "fp8" else None
        marks = None
        if inputs and method == "llm-int8":
            marks = block[f"{matrix}.outliers"] = w8a8.outlier_marks(inputs.peaks, packing)
        elif moments is not None and method == "awq":
            grid = awq.clipped_grid(weight, moments, packing)
        elif moments is not None:
            grid = grid or packing.fit(weight)
            name = f"blocks.{layer.layer_idx}.{matrix}"
            weight = gptq.compensated(weight, moments, packing, grid, settings.damping, name)
        block[f"{matrix}.weight"] = packing.pack(weight, grid=grid, marks=marks)


def _scales(weight: Tensor, inputs: InputStats, fold: ScaleFold, packing: Packing, settings: Calibration) -> Tensor:
    """AWQ's if there are moments, and else SmoothQuant's."""
    if inputs.moments is not None:
        return awq.best_scales(weight, shared_maximum(inputs.sizes, fold), inputs.moments, packing)
    weight_peaks = shared_maximum(weight.abs().amax(0), fold)
    return w8a8.smoothing_scales(shared_maximum(inputs.peaks, fold), weight_peaks, settings.smoothing)
