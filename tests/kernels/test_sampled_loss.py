"""The cross-entropy over candidates, against its definition in float64."""

import pytest
import torch
import torch.nn.functional as F

from kernel_checks import dtypes, large, make
from stoker import kernels
from stoker.kernels.cross_entropy import Candidates, sampled_cross_entropy
from support import DEVICE, TOLERANCE, assert_near

BOTH = {"cap": 2.0, "z_loss": 0.05}
backends = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("own", marks=pytest.mark.triton), large("auto")]
)


def problem(sizes, width, vocab, count, dtype):
    """Every candidate has a bias, the targets too. A third of the rows have no label."""
    ids = torch.stack([torch.randperm(vocab, device=DEVICE)[:count] for _ in sizes])
    chosen = [group[torch.randint(count, (size,), device=DEVICE)] for group, size in zip(ids, sizes, strict=True)]
    targets = torch.cat(chosen)
    targets[1::3], targets[0] = -100, ids[0, -1]
    x, head = make((len(targets), width), dtype, "dense"), make((vocab, width), dtype, "dense") / width**0.5
    candidates = Candidates(ids, 3 * torch.rand(ids.shape, device=DEVICE), sizes)
    return x.requires_grad_(), head.requires_grad_(), targets, candidates


def definition(x, head, targets, candidates, cap=0.0, z_loss=0.0):
    """The whole vocabulary's logits, of which those that are no candidates are minus infinity."""
    x, head = (t.detach().double().requires_grad_() for t in (x, head))
    bias = head.new_full((len(candidates.ids), len(head)), -torch.inf).scatter(
        1, candidates.ids, candidates.bias.double()
    )
    z = cap * (x @ head.T / cap).tanh() if cap else x @ head.T
    z = z + bias.repeat_interleave(torch.tensor(candidates.sizes, device=DEVICE), 0)
    loss = F.cross_entropy(z, targets, reduction="sum") + z_loss * z.logsumexp(1)[targets >= 0].square().sum()
    return loss, *torch.autograd.grad(loss, (x, head))


def check(backend, x, head, targets, candidates, **options):
    with kernels.use(backend):
        loss = sampled_cross_entropy(x, head, targets, candidates, **options)
    gradients = torch.autograd.grad(loss * -0.25, [t for t in (x, head) if t.requires_grad])
    actual = [loss, *(gradient * -4 for gradient in gradients)]
    expected = definition(x, head, targets, candidates, **options)
    for name, found, exact in zip(("loss", "dx", "dW"), actual, expected, strict=False):
        assert_near(found, exact, TOLERANCE.get(x.dtype, 1e-12), name)


@pytest.mark.parametrize("options", [{}, BOTH], ids=["plain", "both"])
@pytest.mark.parametrize("sizes", [[9], [4, 1, 7]], ids=["one", "three"])
def test_the_reference_is_the_definition(sizes, options):
    check("reference", *problem(sizes, 21, 67, 30, torch.float64), **options)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(("sizes", "options"), [([9], {}), ([4, 1, 7], BOTH)], ids=["plain", "both"])
def test_the_kernel_over_logits(dtype, sizes, options):
    check("own", *problem(sizes, 21, 99, 65, dtype), **options)


@pytest.mark.triton
@pytest.mark.parametrize("scale", [1, 60], ids=["usual", "overflowing"])
def test_the_exponential_head(scale):
    x, head, targets, candidates = problem([5], 8, 1100, 1027, torch.float32)
    check("own", x * scale, head, targets, candidates)


@backends
def test_a_frozen_head(backend):
    x, head, targets, candidates = problem([3, 4], 8, 40, 16, torch.float32)
    check(backend, x, head.detach(), targets, candidates)


@pytest.mark.triton
def test_a_target_that_is_no_candidate_is_never_scored_as_another():
    x, head, targets, candidates = problem([4], 8, 40, 16, torch.float32)
    targets[0] = min(set(range(40)) - set(candidates.ids[0].tolist()))
    with kernels.use("own"):
        assert sampled_cross_entropy(x, head, targets, candidates).isnan()


def test_groups_that_do_not_fit_are_refused():
    x, head, targets, found = problem([3, 4], 8, 40, 16, torch.float32)
    for bias, sizes in [(found.bias, [7]), (found.bias, [3, 3]), (found.bias[:, 1:], [3, 4])]:
        with pytest.raises(ValueError, match="do not fit"):
            sampled_cross_entropy(x, head, targets, Candidates(found.ids, bias, sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cap": 30.0, "z_loss": 1e-4}], ids=["plain", "both"])
@pytest.mark.parametrize("sizes", [[1021], [512, 300, 512]], ids=["one", "three"])
def test_real_sizes_replay_in_a_cuda_graph(sizes, options):
    """Recording also fails if anything waits for the GPU."""
    inputs = problem(sizes, 384, 32_768, 8192, torch.bfloat16)

    def step():
        loss = sampled_cross_entropy(*inputs, **options)
        return loss.detach(), *torch.autograd.grad(loss, inputs[:2])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    x, head, targets, candidates = inputs
    *_, other_targets, others = problem(sizes, 384, 32_768, 8192, torch.bfloat16)
    targets.copy_(other_targets)
    candidates.ids.copy_(others.ids)
    candidates.bias.copy_(others.bias)
    graph.replay()
    for found, exact in zip(results, definition(x, head, targets, candidates, **options), strict=True):
        assert_near(found, exact, TOLERANCE[torch.bfloat16])
