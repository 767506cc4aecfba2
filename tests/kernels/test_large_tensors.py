"""Tensors of more than 2³¹ elements, whose last rows a 32-bit index would miss."""

import pytest
import torch

from kernel_checks import make
from stoker import kernels
from stoker.kernels import fp8
from support import DEVICE, assert_near

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu(gib=40)]
BF16 = torch.bfloat16
ROWS, WIDTH, TAIL = 2**19 + 64, 4096, 64


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH, device=DEVICE, dtype=BF16, requires_grad=True)


@pytest.mark.parametrize("name", ["activate", "add_norm", "rotate", "softmax", "linear", "feed_forward", "attend"])
def test_ops_on_rows(x, name):
    gain, angles, weight = make((WIDTH,), BF16), make((1, 64), torch.float32), make((WIDTH, WIDTH), BF16) / 64
    cos, sin, gains = angles.cos(), angles.sin(), gain[:256].view(2, -1)
    op = {
        "activate": lambda x: kernels.activate(x, "gelu"),
        "add_norm": lambda x: kernels.add_norm(x, None, gain)[0],
        "rotate": lambda x: kernels.rotate(x.view(-1, 1, 32, 128), 8, cos, sin, gains).view(x.shape),
        "softmax": kernels.softmax,
        "linear": lambda x: kernels.linear(x, weight, gain),
        "feed_forward": lambda x: kernels.feed_forward(x, weight, gain, weight, None, "gelu"),
        "attend": lambda x: kernels.attend(x.view(-1, TAIL, 32, 128), 8).reshape(len(x), -1),
    }[name]
    last = x[-TAIL:].detach().double().requires_grad_()
    with kernels.use("reference"):
        expected = op(last)
    with kernels.use("own"):
        actual = op(x)
    assert_near(actual[-TAIL:], expected, 1e-2)
    upstream = torch.randn_like(actual)
    (gradient,), (wanted,) = (
        torch.autograd.grad(actual, x, upstream),
        torch.autograd.grad(expected, last, upstream[-TAIL:].double()),
    )
    assert_near(gradient[-TAIL:], wanted, 1e-2)


def test_embed(x):
    tokens = torch.arange(ROWS, device=DEVICE).roll(1)
    vectors = kernels.embed(tokens, x)
    assert torch.equal(vectors[-1], x[-2])
    assert torch.equal(vectors[0], x[-1])
    assert torch.equal(torch.autograd.grad(vectors, x, vectors)[0][-TAIL:], x[-TAIL:])


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("large", ["rows", "head"])
def test_the_loss(x, large, reduction):
    small = (make((1100 if large == "rows" else TAIL, WIDTH), BF16) / 64).requires_grad_()
    rows, head = (x, small) if large == "rows" else (small, x)
    targets = len(head) - 1 - torch.arange(len(rows), device=DEVICE) % TAIL
    with kernels.use("own"):
        (gradient,) = torch.autograd.grad(kernels.linear_cross_entropy(rows, head, targets, reduction).sum(), x)
    with torch.no_grad():
        rows = rows[-TAIL:].double()
        dz = torch.cat([rows @ part.double().T for part in head.split(2**15)], 1).softmax(1)
        dz[torch.arange(TAIL), targets[-TAIL:]] -= 1
        assert_near(gradient[-TAIL:], dz @ head.double() if large == "rows" else dz[:, -TAIL:].T @ rows, 1e-2)


def test_updates(x):
    grad, one = x.detach().flatten(), torch.ones((), device=DEVICE)
    master, mean, square = torch.zeros(3, len(grad), device=DEVICE)
    tail = grad[-WIDTH:].double()
    norm = torch.stack([part.double().norm() for part in grad.split(2**26)]).norm()
    assert_near(kernels.clip_scale(grad, one, 1.0)[0], norm, 1e-4)
    kernels.adamw_update(master, None, grad, mean, square, one, one, one, 0.5, 0.0, 0.0, 0.0, 1e-12)
    assert_near(master[-WIDTH:], -0.5 * tail.sign(), 1e-5)
    kernels.muon_momentum(square, grad, mean, one, one / 2)
    kernels.muon_apply(master, None, square, one, 2.0, 1.0)
    assert_near(master[-WIDTH:], -2 * tail, 1e-5)


@pytest.mark.fp8
def test_casts(x):
    x, scales = x.detach(), kernels.Fp8Scales(1, DEVICE)[0]
    for cast in (lambda x: fp8.cast(x, scales[0], fp8.E4M3), lambda x: fp8.cast_activation(x, x, "gelu", scales[2])):
        actual = cast(x)
        with kernels.use("reference"):
            expected = cast(x[-TAIL:].double())
        assert_near(actual.rows[-TAIL:], expected.rows, 1e-2)
        assert_near(actual.columns[:, -TAIL:], expected.columns, 1e-2)
