"""Holds a Triton op to its reference in float64: outputs and gradients, on awkward layouts."""

import pytest
import torch

from stoker import kernels
from support import DEVICE, DTYPES, TOLERANCE, assert_near

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
LAYOUTS = ["dense", "sliced", "transposed", "expanded"]


def make(shape, dtype, layout="dense"):
    def draw(*sizes):
        return torch.randn(*sizes, device=DEVICE).to(dtype)

    if layout == "sliced":
        return draw(*shape[:-1], shape[-1] + 7)[..., 3 : 3 + shape[-1]]
    if layout == "transposed":
        return draw(*reversed(shape)).permute(*reversed(range(len(shape))))
    return draw(1, *shape[1:]).expand(shape) if layout == "expanded" else draw(*shape)


def compare(op, inputs, dtype, layout="dense", backend="own"):
    """The upstream gradients are random, and laid out as awkwardly as the inputs."""
    results, upstream = [], None
    for chosen, cast in ((backend, lambda t: t), ("reference", torch.Tensor.double)):
        leaves = [None if t is None else cast(t.detach()).requires_grad_() for t in inputs]
        with kernels.use(chosen):
            outputs = op(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream = upstream or [make(o.shape, o.dtype, layout) if o.dim() else o.new_tensor(-0.3) for o in outputs]
        grads = torch.autograd.grad(outputs, [t for t in leaves if t is not None], list(map(cast, upstream)))
        results.append([*outputs, *grads])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert_near(actual, expected, TOLERANCE[dtype], f"result {index}")


def in_8_bits(x, dtype):
    """Each row on the grid that its largest value spans, in float64. The level is chosen in fp32, as ties need."""
    top = 127 if dtype == torch.int8 else 448
    step = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / top)
    every = torch.arange(256, dtype=torch.uint8).view(dtype).double().to(x.device)
    levels, wanted = every[every.isfinite()].unique(), (x.float() * step.reciprocal()).double().contiguous()
    above = torch.bucketize(wanted, levels).clamp(1, len(levels) - 1)
    low, high, even = levels[above - 1], levels[above], (above - (levels < 0).sum()) % 2 == 0
    return torch.where((wanted - low > high - wanted) | ((wanted - low == high - wanted) & even), high, low) * step


def large(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)
