"""A peer's time means something only if it computes the same thing."""

import sys
from functools import partial

import pytest
import torch

from stoker import kernels
from stoker.bench import kernel_cases, liger, transformers_ops
from stoker.bench.measure import fp8_matmul
from stoker.interop.families import to_config
from support import DEVICE, GPU, assert_near, small_spec

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _liger_runs_here(monkeypatch):
    pytest.importorskip("liger_kernel")
    if GPU:
        return
    # Triton's interpreter has no libdevice, and leaves a float argument a Python float.
    import triton.language as tl
    from triton.runtime import interpreter

    for module in ("rms_norm", "layer_norm", "fused_add_rms_norm"):
        monkeypatch.setattr(f"liger_kernel.ops.{module}.rsqrt", lambda x: tl.rsqrt(x))
    convert = interpreter._implicit_cvt
    monkeypatch.setattr(
        interpreter, "_implicit_cvt", lambda x: tl.full((), x, tl.float32) if isinstance(x, float) else convert(x)
    )


def rotate(cos, sin, q, k, *gains):
    halves = [table[0, :, : q.shape[-1] // 2] for table in (cos, sin)]
    return kernels.rotate(torch.cat([q, k, k], 2), q.shape[2], *halves, torch.stack(gains)).chunk(3, 2)[:2]


ANGLES, TOKENS = torch.arange(20.0).view(5, 4).repeat(1, 1, 2), torch.tensor([3, 0, 6, 3])
# Stoker's op, the inputs without a gradient, and the shapes of those with one.
OPS = {
    "add_layer_norm": (partial(kernels.add_norm, center=True), [], [(4, 16), (4, 16), (16,), (16,)]),
    "add_rms_norm": (kernels.add_norm, [], [(4, 16), (4, 16), (16,)]),
    "gelu": (partial(kernels.activate, kind="gelu"), [], [(4, 16)]),
    "swiglu": (lambda *halves: kernels.activate(torch.cat(halves, 1), "swiglu"), [], [(4, 16), (4, 16)]),
    "softmax": (kernels.softmax, [], [(4, 16)]),
    "rotate": (rotate, [ANGLES.cos(), ANGLES.sin()], [(2, 5, 3, 8), (2, 5, 3, 8), (8,), (8,)]),
    "embed": (kernels.embed, [TOKENS], [(7, 16)]),
    "linear_cross_entropy": (lambda t, x, w: kernels.linear_cross_entropy(x, w, t), [TOKENS], [(4, 16), (7, 16)]),
}


@pytest.mark.parametrize(
    ("peer", "op"), [(peer, op) for peer in (transformers_ops, liger) for op in OPS if hasattr(peer, op)]
)
def test_a_peers_op_has_the_gradients_of_stokers(peer, op):
    def gradients(function):
        torch.manual_seed(0)
        inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
        return kernel_cases._forward_backward(partial(function, *(t.to(DEVICE) for t in fixed)), *inputs)()

    def contiguous(*inputs):  # so that both sides draw the same upstream gradient
        outputs = ours(*inputs)
        return tuple(output.contiguous() for output in outputs) if isinstance(outputs, tuple) else outputs

    ours, fixed, shapes = OPS[op]
    with kernels.use("reference"):
        expected = gradients(contiguous)
    for actual, wanted in zip(gradients(getattr(peer, op)), expected, strict=True):
        assert_near(actual, wanted, 1e-4)


@pytest.mark.parametrize("spec", ["llama", "qk-norm"])
def test_ligers_patches_keep_the_loss_and_reach_no_other_model(spec):
    import transformers

    config = transformers.AutoConfig.for_model(**to_config(small_spec(spec)), use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    tokens = torch.randint(67, (2, 6), device=DEVICE)
    expected = model(input_ids=tokens, labels=tokens).loss
    module = sys.modules[type(model).__module__]
    names, forward = dict(vars(module)), type(model).forward
    with liger.patched(model):
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        assert vars(module) != names and output.logits is None
    assert_near(output.loss, expected, 1e-4)
    assert vars(module) == names and type(model).forward is forward


def test_the_fp8_matmul_is_accepted():
    matrix = torch.empty(32, 32, dtype=torch.bfloat16, device="meta")
    assert fp8_matmul(matrix)().dtype == torch.bfloat16
