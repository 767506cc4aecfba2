"""Expert parallelism's code with one rank, which sends its tokens to itself: on a GPU, over NCCL and into Triton."""

import pytest
import torch

from parallel.layouts import Samples, unequal_labels
from stoker import kernels
from stoker.kernels.experts import mix_experts_reference
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext
from stoker.parallel.dims import ParallelDims
from stoker.parallel.experts import mix_experts_parallel
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import DEVICE, GPU, TOLERANCE, assert_near, exhaustive, random_weights, small_spec

slow = pytest.param if GPU else exhaustive


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def ep():
    with DistContext().connected(DEVICE, 120):
        yield ParallelDims(ParallelSettings(zero=1), DEVICE).ep


@pytest.mark.triton
@pytest.mark.parametrize(
    ("count", "width", "arrivals", "dtype"),
    [
        slow(1, 16, (5, 0), torch.float32),
        slow(3, 16, (70, 2, 0), torch.float32),
        on_a_gpu(1, 256, (3000, 40, 1, 0), torch.bfloat16),
        on_a_gpu(4, 256, (3000, 200, 3, 0), torch.bfloat16),
    ],
)
def test_any_number_of_rows_may_arrive(ep, count, width, arrivals, dtype):
    """A rank may hold a single expert, and get no token at all. The choices that do not arrive were dropped."""
    torch.manual_seed(0)
    rows, hidden, active = max(arrivals) + 3, 2 * width, min(count, 2)
    x, upstream = torch.randn(2, 1, rows, width, device=DEVICE).to(dtype)
    up = (torch.randn(count * 2 * hidden, width, device=DEVICE) / width**0.5).to(dtype)
    down = (torch.randn(count * width, hidden, device=DEVICE) / hidden**0.5).to(dtype)
    gates = torch.rand(1, rows, active, device=DEVICE)
    for arriving in arrivals:
        chosen = torch.rand(1, rows, count, device=DEVICE).topk(active).indices
        chosen.view(-1)[torch.randperm(rows * active, device=DEVICE)[arriving:]] = -1
        inputs = [each.clone().requires_grad_() for each in (x, gates, up, down)]
        exact = [each.double().requires_grad_() for each in (x, gates, up, down)]
        with kernels.use("reference"):
            expected = mix_experts_reference(exact[0][0], chosen[0], exact[1][0], *exact[2:], "swiglu")[None]
            wanted = torch.autograd.grad(expected, exact, upstream.double())
        with kernels.use("own"):
            result = mix_experts_parallel(ep, inputs[0], chosen, *inputs[1:], "swiglu")
            found = torch.autograd.grad(result, inputs, upstream)
            with torch.no_grad():
                scored = mix_experts_parallel(ep, x, chosen, gates, up, down, "swiglu")
        for ours, true in zip((result, scored, *found), (expected, expected, *wanted), strict=True):
            assert_near(ours, true, 2 * TOLERANCE[dtype], f"{arriving} rows")


@pytest.mark.parametrize(
    ("name", "zero", "recompute", "precision"),
    [
        ("deepseek", 1, "none", "fp32"),
        slow("switch", 3, "full", "fp32"),
        on_a_gpu("mixtral", 2, "selective", "bf16"),
        on_a_gpu("deepseek", 3, "none", "bf16"),
    ],
)
def test_a_step_is_that_of_undivided_experts(ep, monkeypatch, name, zero, recompute, precision):
    monkeypatch.setattr(ParallelSettings, "divides_experts", True)
    train = {"batch_size": 6, "micro_batch_size": 3, "precision": precision, "device": DEVICE.type, "cuda_graph": False}
    common = {"model": small_spec(name).model_dump(), "train": train | {"recompute": recompute}}

    def step(**parallel):
        settings = RunSettings.parse(common | {"parallel": parallel})
        trainer = Trainer(settings, Samples(settings.model), DEVICE, unequal_labels)
        trainer.optimizer.load(random_weights(settings.model).items())
        trainer.model.sync_params()
        results = torch.cat([trainer.next_step(0.5, 6).clone() for _ in range(2)])
        if parallel:
            assert trainer.model.stages[0].blocks[1].feed_forward.mix.func is mix_experts_parallel
        return results, trainer.optimizer.master

    (ours, weights), (true, true_weights) = step(zero=zero), step()
    assert_near(ours, true, 1e-4 if precision == "fp32" else 0.1, "losses and norms")
    for key, weight in weights.items():
        assert_near(weight, true_weights[key], 1e-3 if precision == "fp32" else 0.05, key)
