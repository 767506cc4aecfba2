import numpy as np
import pytest
import torch

from scaling import published
from stoker import config, kernels
from stoker.cost_model import memory, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import CARDS, Card
from stoker.model import build, parameter_count, parameter_table
from stoker.model.recompute import recompute
from stoker.optim import Optimizer, OptimizerSettings
from stoker.parallel import ParallelSettings
from stoker.training.settings import RunSettings, stack
from stoker.training.sizing import workload
from support import DEVICE, KINDS, exhaustive, random_weights, small_spec


def test_zeros_table_1(shared_data):
    for row in published.tables(shared_data)["zero_7.5B_state_GB"]["rows"]:
        for stage, key in enumerate(("os", "os_g", "os_g_p"), 1):
            digits = len(str(row[key]).partition(".")[2])
            found = sum(memory.zero_state(7.5e9, row["dp"], stage, gradient=2)) / 1e9
            assert abs(found - row[key]) <= 0.5001 * 10**-digits


def test_megatrons_parameters(shared_data):
    for run in published.megatron(published.tables(shared_data)["megatron_2021_table1"]):
        assert f"{parameter_count(run.work.spec) / 1e9:.1f}B" == run.name


@pytest.mark.parametrize("card", ["a100", "h100"])
def test_published_runs_that_no_constant_was_fitted_to(shared_data, card):
    runs = [run for run in published.runs(shared_data) if run.card == CARDS[card] and run.name not in published.FITTING]
    real = np.array([run.tflops for run in runs])
    errors = abs(np.array([run.predicted() for run in runs]) / real - 1)
    constants = abs(np.linspace(real.min(), real.max(), 500)[:, None] / real - 1)  # chosen knowing the answers
    assert errors.max() < min(0.08, constants.max(1).min())
    assert errors.mean() < constants.mean(1).min()


def kept(spec, what="none", dtype=torch.float16):
    """For a sequence: the bytes that the kernels save for the backward pass, and the prediction."""
    model = recompute(build(spec, {n: w.to(DEVICE, dtype) for n, w in random_weights(spec).items()}), what)
    tokens, storages = torch.zeros(1, spec.context, dtype=torch.long, device=DEVICE), {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with kernels.use("own"), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.summed_loss(tokens, tokens)
    weights = {weight.data_ptr() for weight in model.parameters()}
    work = Workload(
        spec, OptimizerSettings(), ParallelSettings(), 1, 1, what, dtype.itemsize, hopper_bf16=dtype != torch.float16
    )
    real = sum(storage.nbytes() for address, storage in storages.items() if address not in weights)
    return np.array([real, spec.context * memory.token_bytes(work)[0]])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "what"),
    [("gpt2", "none"), ("qk-norm", "none"), exhaustive("llama", "selective"), exhaustive("llama", "full")],
)
def test_the_activations_are_those_that_the_kernels_keep(name, what):
    one, two = (kept(small_spec(name, layers=n, width=32, heads=2, kv_heads=1, context=16), what) for n in (1, 2))
    real, predicted = two - one
    assert predicted == pytest.approx(real, rel=0.01)


@pytest.mark.triton
def test_swiglu_keeps_less_in_a_dtype_with_the_range_of_bf16():
    specs = [small_spec("llama", layers=n, width=32, hidden=64, heads=2, kv_heads=1, context=16) for n in (1, 2)]
    real, predicted = kept(specs[1], dtype=torch.float32) - kept(specs[0], dtype=torch.float32)
    assert predicted == pytest.approx(real, rel=0.01)


@pytest.mark.triton
@pytest.mark.parametrize("name", [exhaustive(name) for name in KINDS if name not in ("switch", "hybrid")])
def test_so_are_those_of_other_kinds_of_layer(name):
    def by_a_layer(context):
        one, two = (kept(small_spec(name, layers=n, heads=2, context=context)) for n in (1, 2))
        return two - one

    real, predicted = by_a_layer(128) - by_a_layer(64)  # some tensors do not grow with the tokens
    assert predicted == pytest.approx(real, rel=0.08)


def test_experts_take_the_time_of_the_active_ones_and_the_memory_of_all():
    def work(model, **parallel):
        changes = {"model": model, "train": {"batch_size": 64, "micro_batch_size": 8}, "parallel": parallel}
        return workload(RunSettings.parse(stack([config.preset("llama-1b"), changes])))

    dense, sparse = work({}), work({"experts": {"count": 8, "active": 2, "hidden": 4096}})
    seconds = [step_time.step_time(each, CARDS["h100"]).compute for each in (dense, sparse)]
    assert seconds[0] < seconds[1] < 1.4 * seconds[0]
    experts = 16 * 8 * 3 * 2048 * sparse.spec.experts.hidden
    divided = work({"experts": {"count": 8, "hidden": sparse.spec.experts.hidden}}, devices=8, expert=8)
    assert memory.state(sparse)[0].weights == 2 * parameter_count(sparse.spec)
    assert memory.state(divided)[0].weights == 2 * (parameter_count(sparse.spec) - experts * 7 / 8)


@pytest.mark.parametrize("kind", ["adamw", "muon", "shampoo"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_state_is_what_the_optimizer_allocates(kind, dtype):
    spec, settings = small_spec("llama", width=128), OptimizerSettings(kind=kind)
    optimizer = Optimizer(parameter_table(spec), settings, torch.device("cpu"), dtype)
    tensors = [
        t for each in (optimizer.weights, optimizer.master, optimizer.grads, optimizer.state) for t in each.values()
    ]
    real = sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
    work = Workload(spec, settings, ParallelSettings(), 1, 1, itemsize=dtype.itemsize)
    assert sum(memory.state(work)[0]) == pytest.approx(real, rel=0.002)


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 1), ("interleaved", 4)])
def test_the_bubble_is_narayanans(schedule, chunks):
    parallel = {"devices": 4, "pipeline": 4, "schedule": schedule, "chunks": chunks}
    changes = {"train": {"batch_size": 12, "micro_batch_size": 1}, "parallel": parallel}
    step = step_time.step_time(workload(RunSettings.parse(stack([config.preset("llama-8b"), changes]))), CARDS["h100"])
    assert step.bubble / (step.compute + step.communication) == pytest.approx(3 / (12 * chunks))


def test_a_flat_rate_allows_for_scans_and_for_updating_every_expert():
    """The ratios are of steps that were timed on one core."""

    def seconds(**model):
        sizes = {"vocab_size": 2048, "layers": 3, "width": 128, "context": 128}
        settings = RunSettings.parse({"model": sizes | model, "train": {"batch_size": 16}})
        return sum(step_time.step_time(workload(settings), Card(4e10, 2**34)))

    assert seconds(mixers="mamba") / seconds() == pytest.approx(2.2, rel=0.25)
    assert seconds(experts={"count": 32}) / seconds() == pytest.approx(4.0, rel=0.35)
