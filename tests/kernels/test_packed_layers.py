"""Multiplying from packed weights, against the unpacked weights in float64."""

import pytest
import torch

from kernel_checks import dtypes, in_8_bits, large, make
from stoker import kernels
from stoker.kernels.activation import activate_reference
from stoker.kernels.lora import expand
from stoker.kernels.packed import Packed
from stoker.kernels.quantized import packed_feed_forward, packed_linear
from stoker.quant import Quantization, mark_outliers
from support import DEVICE, GPU, TOLERANCE, assert_near

pytestmark = pytest.mark.triton
FORMS = {
    "int4": Quantization(method="rtn", group=32),
    "int4-128": Quantization(method="rtn"),
    "int8": Quantization(method="rtn", bits=8),
    "nf4": Quantization(method="nf4"),
    "smoothquant": Quantization(method="smoothquant"),
    "llm-int8": Quantization(method="llm-int8"),
    "fp8": Quantization(method="fp8"),
}
forms = pytest.mark.parametrize("form", [pytest.param(n, marks=[pytest.mark.fp8] * (n == "fp8")) for n in FORMS])
HALF = torch.bfloat16 if GPU else torch.float16


def packed(form, outputs, inputs):
    """The layer, and a function that applies it in float64."""
    packing, rounds = FORMS[form].packing, FORMS[form].activations
    layout = packing.layout(inputs)
    marks = mark_outliers(torch.randperm(inputs)[: layout.outliers], inputs).to(DEVICE) if layout.outliers else None
    weight = make((outputs, inputs), torch.float32) * make((outputs, 1), torch.float32).exp() / inputs**0.5
    values = packing.pack(weight, marks=marks)

    def exact(x, bias=None):
        if rounds:
            kept = torch.zeros(inputs, dtype=torch.bool, device=DEVICE) if marks is None else marks > 0
            x = in_8_bits(x * ~kept, torch.float8_e4m3fn if form == "fp8" else torch.int8) + x * kept
        y = x.double() @ packing.unpack(values, inputs, torch.float64, marks).T
        return y if bias is None else y + bias

    return Packed(values, layout, rounds, marks), exact


def tolerance(form, dtype):
    return max(TOLERANCE[dtype], 4e-3 if form == "fp8" and GPU else 0)  # tensor cores add FP8 in 14 bits


@forms
@pytest.mark.parametrize(
    ("dtype", "rows", "outputs", "inputs", "layout", "biased"),
    [
        (torch.float32, 1, 6, 201, "sliced", True),
        (torch.float32, 3, 35, 201, "transposed", True),
        (HALF, 130, 24, 40, "dense", False),
        large(HALF, 1, 960, 576, "dense", False),
        large(torch.float16, 1, 1001, 14336, "dense", True),
        large(HALF, 2, 4096, 4096, "dense", True),
        large(torch.float16, 100, 1001, 1537, "sliced", True),
        large(HALF, 400, 576, 1536, "dense", False),
        large(HALF, 3000, 1000, 28672, "dense", True),
    ],
)
def test_a_layer(form, dtype, rows, outputs, inputs, layout, biased):
    (weight, exact), x = packed(form, outputs, inputs), make((1, rows, inputs), dtype, layout)
    bias = make((outputs,), dtype) if biased else None
    for backend in ("own", "reference", *["auto"] * GPU):
        with kernels.use(backend):
            assert_near(packed_linear(x, weight, bias), exact(x, bias), tolerance(form, dtype), backend)


@pytest.mark.parametrize("form", ["int8", "smoothquant", large("int4"), large("nf4"), large("llm-int8")])
@pytest.mark.parametrize(("rows", "kind"), [(1, "swiglu"), (1, "gelu"), (2, "swiglu"), large(700, "swiglu")])
def test_the_activation_is_fused(form, rows, kind):
    from stoker.kernels.quantized import _layer

    (up, exact), x, bias = packed(form, 6, 40), make((rows, 40), torch.float32), make((6,), torch.float32)
    down, _ = packed(form, 4, 3 if kind == "swiglu" else 6)
    with kernels.use("own"):
        hidden = _layer(x, up, bias, kind)
        assert torch.equal(packed_feed_forward(x, up, bias, down, None, kind), packed_linear(hidden, down))
    assert_near(hidden, activate_reference(exact(x, bias), kind), TOLERANCE[torch.float32])


@pytest.mark.gpu
@forms
@pytest.mark.parametrize("rows", [1, 20, 300, 2000])
def test_swiglu_at_full_size(form, rows):
    from stoker.kernels.quantized import _layer

    (up, exact), x = packed(form, 2 * 1536, 576), make((rows, 576), HALF)
    assert_near(_layer(x, up, None, "swiglu"), activate_reference(exact(x), "swiglu"), TOLERANCE[HALF])


def test_a_split_inner_dimension_adds_the_bias_once(monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.quantized.multiprocessors", lambda x: 8)
    (weight, exact), x, bias = packed("int4-128", 5, 1100), make((2, 1100), torch.float32), make((5,), torch.float32)
    with kernels.use("own"):
        assert_near(packed_linear(x, weight, bias), exact(x, bias), TOLERANCE[torch.float32])


@forms
@dtypes
def test_unpacking_is_the_references(form, dtype):
    (weight, _), results = packed(form, 33, 201), []
    for backend in ("own", "reference"):
        with kernels.use(backend):
            results.append(expand(kernels.Frozen(weight.values, layout=weight.layout), dtype))
    assert_near(*results, TOLERANCE[dtype] if form == "nf4" else 0)


@pytest.mark.parametrize("form", ["smoothquant", pytest.param("fp8", marks=pytest.mark.fp8)])
def test_rounding_takes_ties_subnormals_zeros_and_long_rows(form, monkeypatch):
    from stoker.kernels.gpu import quantize_rows

    monkeypatch.setattr(quantize_rows, "_MAX_TILE", 256)
    top, layout = 448 if form == "fp8" else 127, FORMS[form].packing.layout(600)
    steps = torch.arange(-300, 300, device=DEVICE)
    x = torch.stack([steps / 4, steps / 1024, steps * 0.0, steps / 4])
    x[:2, -1], x[3, 5] = top, torch.nan
    levels, units, _ = quantize_rows.quantize_rows(x, layout, None)
    assert torch.equal((levels.double() * units[:, None])[:3], in_8_bits(x[:3], levels.dtype))
    assert not units[3].isfinite()


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_one_row_of_any_size(size):
    (weight, exact), x = packed("int4", 4, 64), make((1, 64), torch.float32) * size
    with kernels.use("own"):
        assert_near(packed_linear(x, weight) / size, exact(x) / size, TOLERANCE[torch.float32])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int8", "smoothquant"])
@pytest.mark.parametrize("rows", [1, 2, 200])
def test_a_weight_of_more_bytes_than_an_int32_counts(form, rows):
    (weight, exact), x = packed(form, 1024, 2048), make((rows, 2048), HALF)
    y = packed_linear(x, weight._replace(values=weight.values.repeat(1040, 1)))
    assert_near(y[:, -1024:], exact(x), TOLERANCE[HALF])


def test_what_does_not_fit_is_refused():
    x, (fp8, _), (int4, _) = make((2, 64), torch.float32), packed("fp8", 4, 64), packed("int4", 4, 64)
    for weight, message in [
        (int4._replace(rounds=True), "need 8-bit weights"),
        (fp8._replace(rounds=False), "need rounded inputs"),
        (packed("int4", 4, 32)[0], "does not fit"),
        (packed("llm-int8", 4, 64)[0]._replace(marks=None), "a mark for each column"),
    ]:
        with pytest.raises(ValueError, match=message):
            packed_linear(x, weight)
    with kernels.use("own"):
        assert packed_linear(x[:0], int4).shape == (0, 4)
