"""Compile every kernel for one GPU architecture, with no GPU: `python compile_all.py 90`.

It runs training steps on CPU tensors with the launch replaced, so each kernel is built with the
arguments and tile sizes that it really gets. It prints the name of each kernel that it built.
Without `STOKER_TEST_ALL`, it builds only the first variant of each.
"""

import importlib
import os
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import JITFunction
from triton.runtime.jit import create_function_from_signature

from stoker import kernels
from stoker.kernels import SoftTargets, linear_distillation
from stoker.kernels.gpu.quantized import packed_layer
from stoker.kernels.split_loss import split_cross_entropy
from stoker.model import AdapterSettings, ModelSpec, build, parameter_table
from stoker.model.context import LayerContext
from stoker.optim import Optimizer, OptimizerSettings
from stoker.quant import Quantization

ARCHITECTURE = int(sys.argv[1])
TARGET = GPUTarget("cuda", ARCHITECTURE, 32)
SHARED_MEMORY = (227 if ARCHITECTURE in (90, 100) else 99) * 1024  # the least of any card of that generation
EXHAUSTIVE = bool(os.environ.get("STOKER_TEST_ALL"))
variants, built = set(), set()


def compile_instead(kernel, *arguments, grid, warmup, **options):
    backend = make_backend(TARGET)
    bound, specialization, _ = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **options
    )
    variants.add(key := repr((kernel.fn, specialization, options)))
    if (wanted := key if EXHAUSTIVE else kernel.fn) not in built:
        built.add(wanted)
        parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialization, options)
        compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, vars(parsed))
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY, (key, compiled.metadata.shared)
        print(f"{kernel.fn.__module__}.{kernel.fn.__name__}")
        return compiled


def pretend_to_have_the_gpu():
    JITFunction.run = compile_instead
    for info in pkgutil.walk_packages(kernels.__path__, "stoker.kernels."):
        module = importlib.import_module(info.name)
        module.runs_triton = lambda tensor: True
        module.has_large_tiles = lambda tensor: ARCHITECTURE == 90 and tensor.element_size() <= 2
        module.has_large_shared_memory = lambda device: ARCHITECTURE in (90, 100)


def train_one_step(choices, dtype, fp8=False):
    spec = ModelSpec.parse({"layers": 1, "width": 256, "context": 32, "vocab_size": 65} | choices)
    optimizer = Optimizer(parameter_table(spec), OptimizerSettings(), torch.device("cpu"), dtype, fp8)
    model, tokens = build(spec, optimizer.weights, optimizer.fp8_scales), torch.zeros(1, spec.context).long()
    model.summed_loss(tokens, tokens).backward()
    optimizer.update(*torch.ones(3))
    return model, tokens


def adapt(dtype, **adapter):
    spec = ModelSpec(layers=1, width=256, context=32, vocab_size=65).adapted(AdapterSettings(**adapter))
    table = parameter_table(spec)
    weights = {name: info.stored(torch.zeros(info.shape, dtype=dtype), "cpu") for name, info in table.items()}
    build(spec, weights).blocks[0].mixer.qkv(torch.zeros(32, 256, dtype=dtype))


def multiply_packed(method, bits, *rows):
    quantization = Quantization(method=method, bits=bits)
    packing, marks = quantization.packing, torch.zeros(256, dtype=torch.uint8) if method == "llm-int8" else None
    values = torch.zeros(packing.shape(512, 256), dtype=torch.uint8)
    for count in rows:
        x, layout = torch.zeros(count, 256, dtype=torch.bfloat16), [*packing.layout(256)]
        packed_layer(x, values, "swiglu", layout, quantization.activations, marks, x.new_zeros(512), False)


def scan(dtype):
    """Few modes, since the compiler's time grows with them."""
    x, line = torch.zeros(1, 64, 128, dtype=dtype, requires_grad=True), torch.zeros(128)
    few, heads, rates, opens = x[..., :2], x[:, :, None], torch.zeros(128, 2), torch.zeros(1, 64, dtype=torch.bool)
    for op, *inputs in [
        (kernels.linear_scan, heads, heads, heads, x[..., :1]),
        (kernels.selective_scan, x, x, rates, few, few, line, x),
        (kernels.diagonal_scan, x, rates.cfloat(), rates.cfloat()),
        (kernels.wkv, x, x, line, line),
        (kernels.causal_conv, x, rates, line, True),
    ]:
        op(*inputs, opens_document=opens).sum().backward()


def take_losses(dtype, vocab, **options):
    """The loss kernel's phases, together and apart. Without `own`, no matmul is compiled."""
    x, head = torch.zeros(32, 256, dtype=dtype, requires_grad=True), torch.zeros(vocab, 256, dtype=dtype)
    targets = torch.zeros(32, dtype=torch.int64)
    kernels.linear_cross_entropy(x, head, targets, **options).backward()
    kernels.linear_cross_entropy(x, head, targets, "none", **options).sum().backward()
    split_cross_entropy(x, head, targets, 0, vocab, lambda t: t[None], **options).backward()
    linear_distillation(x, head, targets, SoftTargets(x, head, temperature=2.0), **options).backward()


def take_sampled_loss(dtype, count, **options):
    x, head = (torch.zeros(rows, 256, dtype=dtype, requires_grad=True) for rows in (32, 2 * count))
    candidates = kernels.Candidates(torch.arange(count)[None], torch.zeros(1, count), [32])
    with kernels.use("own"):  # on a CPU, PyTorch cannot multiply 16 bits into the head's fp32 gradient
        kernels.sampled_cross_entropy(x, head, torch.zeros(32, dtype=torch.int64), candidates, **options).backward()


def attend_with_any_salt():
    qkv, counts = torch.zeros(1, 32, 12, 64, dtype=torch.bfloat16, requires_grad=True), set()
    for salt in (5, 0, 1, 16, -1, -(2**31), 2**31 - 1):
        kernels.attend(qkv, 4, dropout=0.1, salt=salt).sum().backward()
        counts.add(len(variants))
    assert len(counts) == 1, "attention compiled again for a salt"


def generate(dtype, heads, kv_heads, size, window):
    """Rows alone, with their keys split and whole, and in a run."""
    cache, zeros = torch.zeros(16, 2 * kv_heads, size, dtype=dtype), torch.zeros(16, dtype=torch.int32)
    for runs in [(), (15,)]:
        pages = kernels.Pages(zeros[None], zeros, zeros, 16, runs, window)
        kernels.paged_attend(cache.new_zeros(16, heads + 2 * kv_heads, size), cache, pages)
    kernels.draw(cache.new_zeros(16, 5000), zeros.float(), zeros.repeat(2, 1), zeros)
    with torch.no_grad():
        kernels.feed_forward(*map(cache.new_zeros, [(1, 256), (1024, 256), (1024,), (256, 512), (256,)]), "swiglu")


if __name__ == "__main__":
    pretend_to_have_the_gpu()
    GPT2 = {"norm": "layernorm", "positions": "learned", "bias": True, "activation": "gelu", "dropout": 0.1}
    with kernels.use("own"):
        train_one_step(GPT2, torch.bfloat16)
        if EXHAUSTIVE:
            train_one_step({"activation": "relu2", "heads": 2}, torch.float32)
        llama = {"qk_norm": True, "heads": 2, "kv_heads": 1, "window": 4, "vocab_size": 9001}
        model, tokens = train_one_step(llama, torch.bfloat16)
        extras = {"value_embeddings": True, "head_gates": True, "conv_taps": 4, "embedding_skips": True}
        train_one_step(llama | extras, torch.bfloat16)
        if ARCHITECTURE >= 89:
            train_one_step(GPT2, torch.bfloat16, fp8=True)
            train_one_step(llama, torch.bfloat16, fp8=True)
        x = kernels.softmax(model.embedding(tokens))
        x = kernels.activate(x, "gelu") + kernels.activate(x, "swiglu").repeat(1, 1, 2)
        kernels.linear_cross_entropy(x, model.head.weight, tokens, "none").sum().backward()
        attend_with_any_salt()
        mixture, _ = train_one_step({"experts": {"count": 4, "hidden": 256}, "context": 256}, torch.bfloat16)
        with torch.no_grad():
            mixture.blocks[0].feed_forward(torch.zeros(1, 1, 256, dtype=torch.bfloat16), LayerContext(None))
        generate(torch.bfloat16, 8, 2, 64, 0)
    for kind in ("lora", "qlora"):
        adapt(torch.bfloat16, kind=kind, targets="q,v")
    multiply_packed("rtn", 4, 1, 2)
    multiply_packed("llm-int8", 8, 2)
    multiply_packed("fp8" if ARCHITECTURE >= 89 else "smoothquant", 8, 1000)
    adapt(torch.float32, kind="qlora", rank=40)
    take_losses(torch.bfloat16, 65, cap=30.0, z_loss=1e-4)
    take_sampled_loss(torch.bfloat16, 1152)
    if EXHAUSTIVE:
        take_sampled_loss(torch.bfloat16, 1152, cap=30.0, z_loss=1e-4)
        take_losses(torch.float16, 65, cap=30.0)
        take_losses(torch.float32, 65, z_loss=1e-4)
    scan(torch.bfloat16)
