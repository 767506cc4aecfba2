import pytest
import torch

from kernel_checks import LAYOUTS, compare, dtypes, large, make
from stoker import kernels
from support import DEVICE, TOLERANCE, assert_near

pytestmark = pytest.mark.triton


@dtypes
@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [(3, 72, 40, 136), (1, 5, 3, 1), (1, 9, 2100, 7), large(5, 384, 1536, 384), large(1, 768, 9000, 512)],
)
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_matmul(dtype, batch, rows, depth, columns, transposed):
    a = make((batch, depth, rows), dtype).mT if transposed == "a" else make((batch, rows, depth), dtype)
    b = make((batch, columns, depth), dtype).mT if transposed == "b" else make((batch, depth, columns), dtype)
    residual = make((batch, rows, columns), dtype)
    with kernels.use("own"):
        plain, scaled = kernels.matmul(a, b), kernels.matmul(a, b, residual, alpha=0.1, beta=-3.0)
    assert_near(plain, a.double() @ b.double(), TOLERANCE[dtype])
    assert_near(scaled, 0.1 * a.double() @ b.double() - 3 * residual.double(), TOLERANCE[dtype])


@dtypes
@pytest.mark.parametrize(
    ("shape", "outputs", "layout"),
    [*(((3, 25, 37), 70, layout) for layout in LAYOUTS), ((1100, 8), 8, "dense"), large((5, 1021, 768), 2304, "dense")],
)
def test_linear(dtype, shape, outputs, layout):
    inputs = [make(shape, dtype, layout), make((outputs, shape[-1]), dtype, layout), make((outputs,), dtype)]
    compare(kernels.linear, inputs, dtype, layout)


def feed_forward_inputs(dtype, shape, hidden, kind, bias, layout="dense"):
    width, inner = shape[-1], hidden * (2 if kind == "swiglu" else 1)
    up, down = make((inner, width), dtype) / width**0.5, make((width, hidden), dtype) / hidden**0.5
    up_bias, down_bias = (make((size,), dtype) if bias else None for size in (inner, width))
    return [make(shape, dtype, layout), up, up_bias, down, down_bias]


@dtypes
@pytest.mark.parametrize(
    ("shape", "hidden", "bias", "layout"),
    [
        ((3, 25, 37), 72, True, "sliced"),
        ((70, 16), 136, False, "transposed"),
        ((5, 16), 13, True, "dense"),  # too odd to fuse
        large((5, 1021, 384), 1032, True, "dense"),
        large((3, 1021, 768), 1032, True, "dense"),
    ],
)
@pytest.mark.parametrize("kind", ["gelu", "swiglu", "relu2"])
def test_feed_forward(dtype, shape, hidden, bias, layout, kind):
    inputs = feed_forward_inputs(dtype, shape, hidden, kind, bias, layout)
    compare(lambda *tensors: kernels.feed_forward(*tensors, kind), inputs, dtype, layout)


@dtypes
@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_feed_forward_that_recomputes_its_activation(dtype, kind, monkeypatch):
    monkeypatch.setattr("stoker.kernels.activation.RECOMPUTE_WIDTH", 1)
    inputs = feed_forward_inputs(dtype, (141, 24), 136, kind, bias=False)
    compare(lambda *tensors: kernels.feed_forward(*tensors, kind), inputs, dtype)


@dtypes
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-4])
def test_swiglu_has_a_gradient_for_gates_at_and_near_zero(dtype, size):
    inputs = feed_forward_inputs(dtype, (9, 16), 24, "swiglu", bias=False)
    inputs[1][:12] *= size
    compare(lambda *tensors: kernels.feed_forward(*tensors, "swiglu"), inputs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_feed_forward_with_cublas_beside_the_fused_kernels(kind):
    inputs = feed_forward_inputs(torch.bfloat16, (5, 1021, 384), 1536, kind, bias=kind == "gelu")
    compare(lambda *tensors: kernels.feed_forward(*tensors, kind), inputs, torch.bfloat16, backend="auto")


def test_a_layers_output_may_be_edited_in_place_and_autocast():
    from stoker.kernels.gpu.linear import Linear

    x, weight = (make(shape, torch.float32).requires_grad_() for shape in [(6, 8), (16, 8)])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = Linear.apply(x, weight, None, False).relu_()
    (gradient,) = torch.autograd.grad(actual.sum(), weight)
    assert_near(gradient, (actual > 0).T.float() @ x, 1e-2)
    compare(lambda x: kernels.linear(x.view(2, 3, 8), weight.to(x.dtype)).relu_(), [x], torch.float32)


@pytest.mark.gpu
def test_muons_products_stay_off_cublas_on_hopper():
    """Its batched kernel for this shape crashes when another process shares the card."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    x = torch.randn(5, 384, 1536, device="cuda", dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gram = kernels.matmul(x, x.mT)
        torch.cuda.synchronize()
    assert [event.key for event in profile.key_averages() if "nvjet" in event.key] == []
    assert_near(gram, x.double() @ x.double().mT, 1e-2)
