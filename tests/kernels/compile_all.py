"""Compile every kernel for one GPU architecture, with no GPU: `python compile_all.py 90`.

It runs training steps on CPU tensors with the launch replaced, so each kernel is built with the
arguments and tile sizes that it really gets. It prints the name of each kernel that it built.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from stoker import kernels
from stoker.kernels import activation, cross_entropy, norm, rotary, update
from stoker.model import ModelSpec, build, parameter_table
from stoker.optim import Optimizer, OptimizerSettings

TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int32: "i32", torch.int64: "i64"}
TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
built = set()


def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    signature = {}
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        if value is None:
            constants[name] = None
        elif isinstance(value, torch.Tensor):
            signature[name] = f"*{TYPES[value.dtype]}"
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    if (key := repr((kernel.fn, signature, constants))) not in built:
        built.add(key)
        compiled = triton.compile(ASTSource(kernel, signature, constants), TARGET, {"num_warps": num_warps})
        assert compiled.asm["cubin"]
        print(f"{kernel.fn.__module__}.{kernel.fn.__name__}")


JITFunction.run = compile_instead
for module in (activation, cross_entropy, norm, rotary, update):
    module.runs_triton = lambda tensor: True

GPT2 = {"norm": "layernorm", "positions": "learned", "bias": True, "activation": "gelu", "dropout": 0.1}
for choices, dtype in [
    (GPT2 | {"vocab_size": 65}, torch.bfloat16),
    ({"qk_norm": True, "vocab_size": 9001}, torch.bfloat16),
    ({"activation": "relu2", "vocab_size": 65}, torch.float32),
]:
    spec = ModelSpec.parse({"layers": 1, "width": 384, "context": 8} | choices)
    optimizer = Optimizer(parameter_table(spec), OptimizerSettings(), torch.device("cpu"), dtype)
    model, tokens = build(spec, optimizer.weights), torch.zeros(1, 8, dtype=torch.int64)
    model(tokens, tokens).backward()
    kernels.linear_cross_entropy(model.embedding(tokens), model.head.weight, tokens, "none").sum().backward()
    optimizer.update(*torch.ones(3))
