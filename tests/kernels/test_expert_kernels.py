"""The experts' kernels against their references in float64, and those against a loop over the tokens."""

import pytest
import torch

from kernel_checks import compare, dtypes, large, make
from stoker import kernels
from stoker.kernels._linear import feed_forward_reference
from stoker.kernels.experts import Gating, mix_experts, route
from support import DEVICE, GPU, TOLERANCE, assert_near, exhaustive

pytestmark = pytest.mark.triton
slow = pytest.param if GPU else exhaustive


def operands(rows, width, hidden, count, active, kind, dtype, layout="dense"):
    """The first expert is never chosen, the last is favoured, and some choices are dropped."""
    merits = torch.rand(rows, count, device=DEVICE)
    merits[:, 0], merits[:, -1] = -1, merits[:, -1] + 0.5
    chosen = merits.topk(active).indices
    chosen.view(-1)[1::7] = -1
    up = make((count * hidden * (2 if kind == "swiglu" else 1), width), dtype, layout) / width**0.5
    down = make((count * width, hidden), dtype, layout) / hidden**0.5
    return make((rows, width), dtype, layout), chosen, torch.rand(rows, active, device=DEVICE), up, down


def test_the_reference_is_a_sum_over_each_tokens_experts():
    x, chosen, gates, up, down = operands(9, 16, 24, 4, 2, "swiglu", torch.float64)
    expected, ups, downs = torch.zeros_like(x), up.chunk(4), down.chunk(4)
    with kernels.use("reference"):
        for row, turn in (chosen >= 0).nonzero().tolist():
            own = chosen[row, turn]
            expected[row] += gates[row, turn] * feed_forward_reference(
                x[row], ups[own], None, downs[own], None, "swiglu"
            )
        assert_near(mix_experts(x, chosen, gates, up, down, "swiglu"), expected, 1e-12)


@pytest.mark.parametrize(
    ("sizes", "kind", "layout", "dtype"),
    [
        ((60, 24, 40, 3, 2), "swiglu", "sliced", torch.float32),
        slow((70, 72, 16, 5, 1), "gelu", "transposed", torch.float16),
        slow((400, 16, 8, 40, 3), "relu2", "dense", torch.float32),
        large((50, 264, 200, 6, 2), "swiglu", "dense", torch.bfloat16),
        large((3000, 384, 520, 6, 2), "relu2", "sliced", torch.bfloat16),
        large((8000, 1024, 2816, 8, 2), "swiglu", "dense", torch.bfloat16),
        large((9000, 256, 64, 256, 8), "swiglu", "dense", torch.float16),
    ],
)
def test_outputs_and_gradients(sizes, kind, layout, dtype):
    x, chosen, *rest = operands(*sizes, kind, dtype, layout)
    compare(lambda x, *rest: mix_experts(x, chosen, *rest, kind), [x, *rest], dtype, layout)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 16, 8, 4, 2), torch.float32),
        slow((5, 16, 24, 4, 2), torch.float16),
        *(large((rows, 1024, 2816, 8, 2), torch.bfloat16) for rows in (1, 3, 40, 700)),
    ],
)
@torch.no_grad()
def test_few_rows_without_gradients(sizes, dtype):
    inputs = operands(*sizes, "swiglu", dtype)
    with kernels.use("own"):
        ours = mix_experts(*inputs, "swiglu")
    with kernels.use("reference"):
        expected = mix_experts(*(each.double() if each.is_floating_point() else each for each in inputs), "swiglu")
    assert_near(ours, expected, TOLERANCE[dtype])


def test_experts_that_get_no_rows_at_all_have_no_gradient():
    x, chosen, gates, up, down = operands(0, 16, 8, 2, 1, "gelu", torch.float32)
    with kernels.use("own"):
        mix_experts(x, chosen, gates, up.requires_grad_(), down, "gelu").sum().backward()
    assert not up.grad.any()


@dtypes
@pytest.mark.parametrize(
    ("count", "gating"), [(5, Gating(2)), slow(20, Gating(1, normalised=False)), slow(256, Gating(8, True, True, 2.5))]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_routing(count, gating, dtype):
    x, router = make((2, 19, 72), dtype, "sliced"), make((count, 72), dtype) / 8
    bias = make((count,), dtype) / 8 if gating.sigmoid else None
    compare(lambda x, router: route(x, router, bias, gating)[::2], [x, router], dtype)
    with torch.no_grad(), kernels.use("own"):
        ours, lost = route(x, router, bias, gating), route(x * torch.nan, router, bias, gating)
    with kernels.use("reference"):
        expected = route(x.double(), router.double(), bias, gating)
    assert ours.chosen.equal(expected.chosen)
    assert_near(ours.gates, expected.gates, 1e-5)
    assert lost.gates.isnan().all() and lost.chosen.max() < count
