"""FP8: the casts against PyTorch's own, and whole layers against float64."""

import numpy as np
import pytest
import torch

from kernel_checks import LAYOUTS, large, make
from stoker import kernels
from stoker.kernels import fp8
from support import DEVICE, GPU, assert_near

pytestmark = [pytest.mark.triton, pytest.mark.fp8]
DTYPE = torch.bfloat16 if GPU else torch.float16
BACKENDS = ["reference", "own", pytest.param("auto", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _interpreter_that_rounds_as_the_gpu_does(monkeypatch):
    """Triton's interpreter drops the carry when it rounds to FP8, and does not saturate."""
    from triton.runtime import interpreter

    names = {"fp8e4nv": fp8.E4M3, "fp8e5": fp8.E5M2, "fp16": torch.float16, "fp32": torch.float32}

    def convert(data, source, target, rounding):
        source, target = names[source.name], names[target.name]
        values = torch.from_numpy(np.array(data, order="C")).view(source).float()
        bits = values.clamp(torch.finfo(target).min, torch.finfo(target).max).to(target).view(torch.uint8)
        return bits.numpy().view(f"uint{8 * target.itemsize}")

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def both(cast):
    """A kernel's cast and the reference's from float64, each with the scale that it used."""
    for backend, widened in (("own", lambda t: t), ("reference", torch.Tensor.double)):
        scale = torch.tensor([2.0**-7, 1e-3, 0, 0], device=DEVICE)
        with kernels.use(backend):
            yield cast(widened, scale), scale


def assert_same_cast(cast, tolerance):
    (actual, scale), (expected, expected_scale) = both(cast)
    assert actual.rows.dtype == expected.rows.dtype
    assert_near(actual.rows, expected.rows, tolerance)
    rows = len(actual.rows)
    assert actual.columns.shape == expected.columns.shape
    assert torch.equal(actual.columns.view(torch.uint8)[:, :rows], actual.rows.view(torch.uint8).T)
    assert not actual.columns.float()[:, rows:].any()
    assert_near(scale, expected_scale, 2e-3)
    if expected.sums.numel():
        assert_near(actual.sums.sum(0), expected.sums.sum(0), 2e-3)


@pytest.mark.parametrize("dtype", [fp8.E4M3, fp8.E5M2], ids=str)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [*(((75, 144), layout) for layout in LAYOUTS), ((1, 16), "dense"), large((5105, 2320), "dense")],
)
def test_cast(dtype, shape, layout):
    """E4M3 saturates here, from 3.5 on."""
    x = make(shape, DTYPE, layout)
    assert_same_cast(lambda wide, scale: fp8.cast(wide(x), scale, dtype, sums=True), 0)


@pytest.mark.parametrize("kind", ["gelu", "swiglu", "relu2"])
@pytest.mark.parametrize(("rows", "hidden"), [(75, 80), large(5105, 1040)])
def test_cast_activation(kind, rows, hidden):
    z, d_h = make((rows, hidden * (2 if kind == "swiglu" else 1)), DTYPE, "sliced"), make((rows, hidden), DTYPE)
    assert_same_cast(lambda wide, scale: fp8.cast_activation(wide(z), None, kind, scale), 5e-3)
    assert_same_cast(lambda wide, scale: fp8.cast_activation(wide(z), wide(d_h), kind, scale, sums=True), 1e-2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [fp8.E4M3, fp8.E5M2], ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(75, 48, 80), (16, 2096, 32), large(768, 65536, 400)])
def test_multiply(backend, dtype, rows, depth, columns):
    if depth > 8192 and dtype == fp8.E4M3:
        depth = 8192  # a forward pass sums over a width, never over all tokens
    a, b = (8 * make((rows, depth), DTYPE)).to(dtype), (8 * make((columns, depth), DTYPE)).to(fp8.E4M3)
    scales, bias = torch.rand(2, 4, device=DEVICE) / 8, make((columns,), DTYPE) if rows == 75 else None
    with kernels.use(backend):
        actual = fp8.scaled_matmul(a, scales[0], b, scales[1], DTYPE, bias)
    expected = a.double() @ b.double().T * scales[0, 0] * scales[1, 0]
    assert_near(actual, expected if bias is None else expected + bias, 5e-3)


def follows_float64(op, inputs, backend, size=1.0):
    """After one step has set the scales. Rounding to 3 and 2 bits leaves errors near 4% and 6% in each matmul."""
    scales = kernels.Fp8Scales(2, DEVICE)
    wide = [t.detach().double().requires_grad_() for t in inputs]
    with kernels.use("reference"):
        expected = op(None, *wide)
    upstream = size * make(expected.shape, DTYPE)
    for _ in range(3):
        leaves = [t.detach().requires_grad_() for t in inputs]
        with kernels.use(backend):
            actual = op(scales, *leaves)
            gradients = torch.autograd.grad(actual, leaves, upstream)
        scales.advance()
    assert_near(actual, expected, 0.07)
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, wide, upstream.double()), strict=True):
        assert_near(gradient, wanted, 0.11)
        assert abs((gradient * wanted).sum() / wanted.square().sum() - 1) < 0.03  # noise, and no bias


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [1e-3, 70.0])
def test_linear_of_any_magnitude(backend, size):
    inputs = [size * make((3, 25, 48), DTYPE), make((80, 48), DTYPE) / size / 7, make((80,), DTYPE)]
    follows_float64(lambda s, *t: kernels.linear(*t, fp8=s and s[0]), inputs, backend, size=size**0.5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "recomputed_from"), [("gelu", 2048), ("swiglu", 1)])
def test_feed_forward(backend, kind, recomputed_from, monkeypatch):
    monkeypatch.setattr("stoker.kernels.activation.RECOMPUTE_WIDTH", recomputed_from)
    inner = 160 if kind == "swiglu" else 80
    inputs = [make((3, 25, 48), DTYPE), *(make(shape, DTYPE) / 7 for shape in [(inner, 48), (inner,), (48, 80), (48,)])]
    follows_float64(lambda s, *t: kernels.feed_forward(*t, kind, fp8=s and (s[0], s[1])), inputs, backend)


def test_scales_rise_at_once_fall_slowly_and_ignore_zeros():
    scales, x = kernels.Fp8Scales(1, DEVICE), torch.ones(16, 16, device=DEVICE)
    largest = []  # that the next step can hold
    for peak in (0.0, 1000.0, 1.0, torch.inf):
        fp8.cast_reference(peak * x, scales[0][0], fp8.E4M3)
        scales.advance()
        largest.append(448 * scales[0][0, 0].item())
    assert largest == pytest.approx([64, 2000, 1800, 1620])


def test_what_fp8_cannot_do_is_refused():
    scales, x = kernels.Fp8Scales(1, DEVICE), make((4, 32), DTYPE)
    with pytest.raises(ValueError, match="multiples of 16"):
        kernels.linear(x, make((24, 32), DTYPE), fp8=scales[0])
    with pytest.raises(ValueError, match="one layer"):
        kernels.linear(x, make((32, 32), DTYPE), fp8=scales.state)
