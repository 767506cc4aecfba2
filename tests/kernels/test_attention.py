import pytest
import torch

from stoker import kernels
from support import DEVICE, DTYPES, TOLERANCE, assert_near


def by_definition(q, k, v):
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    positions = torch.arange(k.shape[1], device=q.device)
    future = positions > positions[-q.shape[1] :, None]
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("queries", "kv_heads"), [(37, 4), (37, 2), (5, 1), (1, 2)])
def test_attend(dtype, queries, kv_heads):
    fused = torch.randn(2, 37, 4 + 2 * kv_heads, 16, device=DEVICE).to(dtype)
    upstream = torch.randn(2, queries, 4, 16, device=DEVICE).to(dtype)
    results = []
    for op, leaf in ((kernels.attend, fused.clone()), (by_definition, fused.double())):
        q, k, v = leaf.requires_grad_().split([4, kv_heads, kv_heads], dim=2)
        out = op(q[:, -queries:], k, v)
        results.append([out, *torch.autograd.grad(out, leaf, upstream.to(leaf.dtype))])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, TOLERANCE[dtype])
