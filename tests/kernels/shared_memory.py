"""The shared memory that each kernel needs at its widest shapes, with no GPU: `python shared_memory.py 89`.

After the architecture may come the names of some parts, such as attend_to_pages. Each variant is compiled only as far
as the compiler's plan of that memory, which is the quick part. It prints each kernel's largest need, and fails with
every variant that a card of the architecture could not launch.
"""

import sys
from collections import defaultdict

import compile_all
import torch
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options
from triton.runtime import JITFunction

from stoker import kernels
from stoker.kernels.gpu import attention, linear_attention, paged, routing, scan_common

needs = defaultdict(dict)


class PlannedError(Exception):
    """Ends a compilation, with the bytes that it needs."""


def plan_only(backend, module, metadata, options, capability):
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    version = get_ptx_version_from_options(options, capability)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "plan_only")
    raise PlannedError(module.get_int_attr("ttg.shared"))


def measure_instead(kernel, *arguments, **options):
    try:
        compile_all.compile_instead(kernel, *arguments, **options)
    except PlannedError as planned:
        dtypes = {str(getattr(each, "base", each).dtype) for each in arguments if hasattr(each, "shape")}
        needs[f"{kernel.fn.__module__}.{kernel.fn.__name__}"][f"{sorted(dtypes)} {options}"] = planned.args[0]


def attend_to_pages(dtype):
    """Heads with keys and values of their own, few and many to a group, and latents that all heads share."""
    shapes = [(8, 4, 128), (8, 4, attention.MAX_HEAD_SIZE), (64, 2, 128), (128, 2, attention.MAX_HEAD_SIZE)]
    shapes += [(128, 2, 64), (16, 1, 288), (128, 1, paged.MAX_SHARED_SIZE)]
    zeros = torch.zeros(16, dtype=torch.int32)
    for heads, cached, size in shapes:
        for scales in (None, torch.zeros(16, cached)):
            cache = torch.zeros(16, cached, size, dtype=dtype if scales is None else torch.int8)
            pages = kernels.Pages(zeros[None], zeros, zeros, 16, (15,), 0)
            paged.paged_attend(torch.zeros(16, heads + cached, size, dtype=dtype), cache, pages, scales, 1.0)


def train_wide_heads(dtype):
    opens = torch.zeros(1, 64, dtype=torch.bool)
    for size in (64, 128, attention.MAX_HEAD_SIZE):
        kernels.attend(torch.zeros(1, 64, 4, size, dtype=dtype, requires_grad=True), 1).sum().backward()
    for size in (128, linear_attention.MAX_SIZE):
        x = torch.zeros(1, 64, 1, size, dtype=dtype, requires_grad=True)
        kernels.linear_scan(x, x, x, x[..., 0], opens_document=opens).sum().backward()
    x, line = torch.zeros(1, 64, 128, dtype=dtype, requires_grad=True), torch.zeros(128)
    modes, rates = torch.zeros(1, 64, scan_common.MAX_MODES, dtype=dtype), torch.zeros(128, scan_common.MAX_MODES)
    kernels.selective_scan(x, x, rates, modes, modes, line, x, opens_document=opens).sum().backward()
    kernels.diagonal_scan(x, rates.cfloat(), rates.cfloat(), opens_document=opens).sum().backward()


def route(dtype):
    for count in (8, 64, 256):
        x, router = torch.zeros(64, 2048, dtype=dtype), torch.zeros(count, 2048, dtype=dtype)
        routing.route(x, router, None, 2, False, True, 1.0)


def train_layers(dtype):
    compile_all.train_one_step({"vocab_size": 9001, "bias": True}, dtype)
    compile_all.train_one_step({"experts": {"count": 4, "hidden": 256}, "context": 256}, dtype)
    compile_all.adapt(dtype, kind="qlora", rank=40)
    compile_all.take_losses(dtype, 65)
    compile_all.scan(dtype)


def main():
    compile_all.pretend_to_have_the_gpu()
    compile_all.EXHAUSTIVE, CUDABackend.make_llir, JITFunction.run = True, plan_only, measure_instead
    parts = [attend_to_pages, train_wide_heads, route, train_layers]
    with kernels.use("own"):
        for part in [each for each in parts if each.__name__ in sys.argv] or parts:
            for dtype in (torch.bfloat16, torch.float32):
                part(dtype)
        if len(sys.argv) == 2:
            for method, bits in [("rtn", 4), ("llm-int8", 8)] + [("fp8", 8)] * (compile_all.ARCHITECTURE >= 89):
                compile_all.multiply_packed(method, bits, 1, 64, 1000)
            if compile_all.ARCHITECTURE >= 89:
                compile_all.train_one_step({}, torch.bfloat16, fp8=True)
    for name, variants in needs.items():
        print(f"{name}: {max(variants.values()):,} bytes at most, in {len(variants)} variants")
    too_large = [
        f"{name} needs {size:,} bytes for {variant}"
        for name, variants in needs.items()
        for variant, size in variants.items()
        if size > compile_all.SHARED_MEMORY
    ]
    sys.exit("\n".join(too_large) or None)


if __name__ == "__main__":
    main()
