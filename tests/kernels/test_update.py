"""The update kernels against their references in float64. tests/optim checks those against torch.optim."""

import math

import pytest
import torch

from stoker import kernels
from support import DEVICE, DTYPES, TOLERANCE, assert_near

pytestmark = pytest.mark.triton
sizes = pytest.mark.parametrize("size", [1, 3001, pytest.param(5_000_011, marks=pytest.mark.gpu)])


def odd(size):
    """A buffer that starts off any wide alignment."""
    return torch.randn(size + 1, device=DEVICE)[1:]


def both(update, buffers, *options):
    """Run in place through the kernel, and on float64 copies through the reference."""
    wide = [None if buffer is None else buffer.double() for buffer in buffers]
    with kernels.use("own"):
        update(*buffers, *options)
    with kernels.use("reference"):
        update(*wide, *options)
    for index, (actual, expected) in enumerate(zip(buffers, wide, strict=True)):
        if actual is not None:
            assert_near(actual, expected, TOLERANCE[actual.dtype], f"buffer {index}")


def scalars(*values):
    return [torch.tensor(float(value), device=DEVICE) for value in values]


@sizes
@pytest.mark.parametrize("max_norm", [0.01, 1e4, math.inf])
@pytest.mark.parametrize("backend", ["own", "reference"])
def test_clip_scale(size, max_norm, backend):
    grad = odd(size)
    with kernels.use(backend):
        norm, scale = kernels.clip_scale(grad, *scalars(7), max_norm).tolist()
    expected = grad.double().norm().item() / 7
    assert norm == pytest.approx(expected, rel=1e-5)
    assert scale == pytest.approx(min(1, max_norm / expected) / 7, rel=1e-4)


@sizes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("step", "beta1"), [(1, 0.9), (500, 0.0)])
def test_adamw_update(size, dtype, step, beta1):
    copy = None if dtype == torch.float32 else odd(size).to(dtype)
    buffers = [odd(size), copy, odd(size), odd(size), odd(size).square_(), *scalars(0.5, step, 0.3)]
    both(kernels.adamw_update, buffers, 0.7, 0.1, beta1, 0.95, 1e-8)


@sizes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_muon_momentum_and_apply(size, dtype):
    both(kernels.muon_momentum, [odd(size).to(dtype), odd(size), odd(size), *scalars(0.3, 0.95)])
    copy = None if dtype == torch.float32 else odd(size).to(dtype)
    both(kernels.muon_apply, [odd(size), copy, odd(size).to(dtype), *scalars(0.5)], 0.7, 0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 19, 131), (2, 37, 5), pytest.param((5, 384, 1536), marks=pytest.mark.gpu)])
def test_muons_scalings(shape, dtype):
    count, neurons = shape[0], max(shape[1:])
    x = torch.randn(shape, device=DEVICE) * torch.rand(count, shape[1], 1, device=DEVICE)
    x[0] = 0  # as in a skipped step
    x, moment = x.to(dtype), torch.rand(count * neurons, device=DEVICE) * (odd(count * neurons) > 0)
    results = []
    for backend, matrices, means in (("own", x, moment.clone()), ("reference", x.double(), moment.double())):
        with kernels.use(backend):
            results.append([kernels.normalize_matrices(matrices, 1.02), kernels.normuon_scale(matrices, means), means])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, TOLERANCE[actual.dtype])


def test_strided_buffers_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        kernels.muon_apply(odd(8)[::2], None, odd(4), *scalars(1), 0.1, 0.0)


@pytest.mark.parametrize("backend", ["own", "reference"])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_gradient_that_is_not_finite_changes_nothing(backend, poison):
    master, grad, mean, square, direction = buffers = torch.rand(5, 3001, device=DEVICE)
    grad[7] = poison
    before = buffers.clone()
    with kernels.use(backend):
        _, scale = kernels.clip_scale(grad, *scalars(1), math.inf)
        kernels.adamw_update(master, None, grad, mean, square, *scalars(1, 1), scale, 0.1, 0.1, 0.9, 0.9, 1e-8)
        kernels.muon_momentum(direction, grad, mean, scale, *scalars(0.9))
    assert torch.equal(buffers[[0, 2, 3]], before[[0, 2, 3]])
    assert not direction.any()
