"""The kernels as PyTorch operators."""

import importlib
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_checks import make
from stoker import kernels
from support import DEVICE, exhaustive

pytestmark = pytest.mark.triton

_PROGRAM = f"""
import sys
import torch
from stoker import kernels

assert "triton" not in sys.modules
torch.set_default_device("{DEVICE}")
x, weight, one = torch.randn(2, 16, requires_grad=True), torch.randn(16, 16), torch.ones(1)
with kernels.use("own"):
    normed, _ = kernels.add_norm(kernels.linear(x, weight), x, weight[0])
    kernels.linear_cross_entropy(normed, weight, torch.arange(2)).backward()
    kernels.muon_apply(x.detach(), None, x.grad, one, 0.1, 0.0)
assert "triton" in sys.modules
assert "torch._dynamo" not in sys.modules
"""


def test_triton_is_imported_on_first_use_and_dynamo_never():
    done = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_op_without_a_gradient_refuses_to_be_differentiated():
    a = make((1, 4, 4), torch.float32).requires_grad_()
    with kernels.use("own"), pytest.raises(RuntimeError, match="has no gradient"):
        (kernels.matmul(a, a) + a).sum().backward()


def test_autograd_notices_that_an_update_changed_a_saved_tensor():
    x, master = make((4,), torch.float32).requires_grad_(), make((4,), torch.float32)
    loss = (x * master).sum()
    with kernels.use("own"):
        kernels.muon_apply(master, None, x.detach(), x.new_ones(1), 0.1, 0.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_launch_is_not_traced_when_its_caller_is_left_uncompiled():
    from stoker.kernels.gpu.library import custom_op

    @custom_op("tells_if_it_is_traced")
    def probe(x: torch.Tensor) -> torch.Tensor:
        return x + float(torch.compiler.is_compiling())

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return torch.ops.stoker.tells_if_it_is_traced(x)

    assert not torch.compile(lambda x: uncompiled(x), backend="eager")(torch.zeros(2)).any()


class _RecordCalls(TorchDispatchMode):
    """Keeps the arguments of the first call of each of Stoker's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "stoker":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def _leaf(*shape):
    return make(shape, torch.float32).requires_grad_()


def _norm_and_update():
    master = make((8,), torch.float32)
    kernels.muon_apply(master, torch.empty_like(master), master.clone(), master.new_ones(1), 0.1, 0.0)
    kernels.normuon_scale(kernels.normalize_matrices(master.view(1, 2, 4)), master.new_ones(4))
    return kernels.add_norm(_leaf(3, 8), _leaf(3, 8), _leaf(8), _leaf(8), dropout=0.1)[0]


def _transformer():
    tokens = torch.arange(6, device=DEVICE)[None]
    angles = make((6, 8), torch.float32)
    qkv = kernels.linear(kernels.embed(tokens, _leaf(9, 16)), _leaf(48, 16), _leaf(48)).unflatten(2, (3, 16))
    rotary = kernels.Rotary(angles.cos(), angles.sin(), _leaf(2, 16))
    x = kernels.attend(kernels.rotate(qkv, 1, *rotary), 1, rotary=rotary).flatten(2)
    x = kernels.feed_forward(kernels.softmax(x), _leaf(32, 16), _leaf(32), _leaf(16, 16), None, "swiglu")
    x = kernels.activate(x, "gelu")
    return sum(kernels.linear_cross_entropy(x, _leaf(9, 16), tokens, how).sum() for how in ("sum", "none"))


def _scans():
    x, rates = _leaf(1, 5, 4), -_leaf(4, 2).abs()
    y = kernels.causal_conv(x, _leaf(4, 2), _leaf(4))
    y = kernels.selective_scan(y, x, rates, _leaf(1, 5, 2), _leaf(1, 5, 2), _leaf(4), x)
    y = kernels.wkv(y, x, rates[:, 0], _leaf(4))
    y = kernels.diagonal_scan(y, rates.cfloat(), rates.cfloat())[:, :, None]
    return kernels.linear_scan(y, y, y, -_leaf(1, 5, 1).abs())


def _experts_and_adapters():
    x, table = _leaf(5, 16), _leaf(9, 16)
    routes = kernels.route(x, _leaf(4, 16), None, kernels.Gating(2))
    x = kernels.mix_experts(x, routes.chosen, routes.gates, _leaf(64, 16), _leaf(64, 16), "gelu")
    frozen = kernels.Frozen(make((16, 16), torch.float32), _leaf(2, 16), _leaf(8, 2), ((4, 12),))
    x = kernels.frozen_linear(x, frozen)
    return kernels.linear_distillation(x, table, torch.arange(5, device=DEVICE), kernels.SoftTargets(x, table))


@pytest.mark.parametrize("program", [_norm_and_update, *map(exhaustive, [_transformer, _scans, _experts_and_adapters])])
def test_schemas_fakes_and_gradients_pass_opcheck(program):
    with kernels.use("own"), _RecordCalls() as recorder:
        program().sum().backward()
    assert len(recorder.calls) >= 4
    for operator, args in recorder.calls.items():
        detached = [each.detach() if torch.is_tensor(each) else each for each in args]
        torch.library.opcheck(operator, detached)


def test_an_op_with_a_gradient_passes_opcheck():
    importlib.import_module("stoker.kernels.gpu.activation")
    torch.library.opcheck(torch.ops.stoker.activate.default, [_leaf(3, 8), "swiglu"])


def test_frozen_layers_compile_without_a_graph_break():
    values = make((2, 16, 16), torch.float32) / 4
    inputs = [_leaf(5, 16), _leaf(2, 2, 16), _leaf(2, 8, 2)]

    def network(x, a, b):
        up, down = (kernels.Frozen(values[i], a[i], b[i], ((4, 12),)) for i in range(2))
        return kernels.frozen_linear(kernels.frozen_feed_forward(x, up, None, down, None, "gelu"), up).sum()

    with kernels.use("own"):
        compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, network)))
