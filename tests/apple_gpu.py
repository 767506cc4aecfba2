"""Apple's GPU on a machine without one: tensors stay on the CPU, and are refused what that device would refuse.

Inside `pretended()` the device `mps` is available. A tensor that is sent there, or computed from one that is, says that
it is on `mps`, so Stoker takes the branches that it would take on a Mac. Such a tensor may not be float64, complex128
or float8, become a NumPy array, or go through an op that PyTorch has no MPS kernel for.
"""

import os
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from unittest import mock

import torch
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoker import hardware

MPS = torch.device("mps", 0)
LACKING = {torch.float64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2}
# The CPU's own choices for ops that MPS has, and ops that may take operands from the host.
STAND_INS = ("_scaled_dot_product_flash_attention_for_cpu", "_native_batch_norm")
MIXING = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_", "_foreach_copy_"}
_on_device = weakref.WeakSet()


@cache
def ops_without_a_kernel():
    """From the installed PyTorch's own table. STOKER_TEST_OPS may name the native_functions.yaml of another release."""
    table = os.environ.get("STOKER_TEST_OPS") or files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(Path(table).read_text(), yaml.CSafeLoader)}

    def runs(entry):
        keys = [key for listed in entry.get("dispatch", ()) for key in listed.split(", ")]
        if any(key == "MPS" or key.startswith("Composite") for key in keys):
            return True
        if "structured_delegate" in entry:
            return runs(entries[entry["structured_delegate"]])
        return not keys and "ufunc_inner_loop" not in entry

    return {name for name, entry in entries.items() if not runs(entry) and not name.startswith(STAND_INS)}


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.untyped_storage() in _on_device


def _place(result, op):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            if tensor.dtype in LACKING:
                raise TypeError(f"{op} makes {tensor.dtype} on Apple's GPU")
            _on_device.add(tensor.untyped_storage())
    return result


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


class _Ops(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        if not any(map(is_on_device, tensors)) or getattr(_moving, "now", False):
            return op(*arguments, **options)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # as in inference mode
            with self, torch._C.DisableTorchFunction():
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments, **options)
        name = op.name().removeprefix("aten::")
        if op.namespace not in ("aten", "prim") or name in ops_without_a_kernel():
            raise NotImplementedError(f"{op} has no kernel for Apple's GPU")
        if any(each.dtype in LACKING and each.dim() for each in tensors):
            raise TypeError(f"{op} takes a type that Apple's GPU lacks")
        result = op(*arguments, **options)
        if name.partition(".")[0] in MIXING and not is_on_device(tensors[0]):
            return result
        return _place(result, op)


_moving = threading.local()


def _is_mps(value):
    return (isinstance(value, torch.device) and value.type == "mps") or (isinstance(value, str) and value[:3] == "mps")


def _moved(tensor, to_device, dtype):
    if to_device == is_on_device(tensor):
        return tensor.to(dtype)
    if not to_device and dtype in LACKING - {tensor.dtype}:
        raise TypeError(f"Apple's GPU cannot convert to {dtype} on the way to the host")
    _moving.now = True
    try:
        copy = tensor.to(dtype, copy=True)
    finally:
        _moving.now = False
    return _place(copy, "to") if to_device else copy


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, first = dict(options or {}), next(iter(arguments), None)
        if function.__name__ == "__get__" and function.__self__.__name__ in ("device", "is_cpu", "is_mps"):
            if is_on_device(first):
                return {"device": MPS, "is_cpu": False, "is_mps": True}[function.__self__.__name__]
        elif function in (torch.Tensor.numpy, torch.Tensor.__array__) and is_on_device(first):
            raise TypeError("a tensor on Apple's GPU cannot become a NumPy array")
        elif function is torch.Tensor.cpu:
            return _moved(first, False, first.dtype)
        elif function is torch.Tensor.to:
            return self._to(first, [*arguments[1:], *options.values()], function, arguments, options)
        elif _is_mps(options.get("device")):
            return _place(function(*arguments, **options | {"device": "cpu"}), function.__name__)
        elif options.get("device") is not None and is_on_device(first):  # such as empty_like
            result = function(*arguments, **options)
            return result if result.is_meta else _moved(result, False, result.dtype)
        return function(*arguments, **options)

    def _to(self, tensor, given, function, arguments, options):
        places = [each for each in given if isinstance(each, str | torch.device | torch.Tensor)]
        if not places or str(places[0]) == "meta":
            return function(*arguments, **options)
        dtypes = [getattr(each, "dtype", each) for each in given if isinstance(each, torch.dtype | torch.Tensor)]
        moved = _moved(tensor, _is_mps(places[0]) or is_on_device(places[0]), next(iter(dtypes), tensor.dtype))
        return moved.clone() if options.get("copy") else moved


@contextmanager
def pretended():
    run = threading.Thread.run

    def run_pretending(thread):
        with _Ops(), _Placement():
            run(thread)

    with ExitStack() as stack:
        for owner, name, replacement in [
            (torch.backends.mps, "is_available", lambda: True),
            (torch.accelerator, "synchronize", lambda device: None),
            (hardware, "best_seconds", lambda work, device: 1.0),  # its matmuls are sized for a GPU
            (torch.autograd, "has_torch_function", lambda _: False),  # so that backward passes see the devices too
            (torch, "Generator", _HostGenerator),
            (threading.Thread, "run", run_pretending),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        # Its hooks run where the pretence is off, and would find that a recomputed tensor has changed its device.
        stack.enter_context(mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda _: None))
        stack.enter_context(_Ops())
        stack.enter_context(_Placement())
        yield
