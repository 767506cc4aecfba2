"""Each kernel at a size that fills the card, beside other ways to compute the same thing.

An op with a gradient is timed forward and backward together, in bf16.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from stoker import kernels
from stoker.bench.measure import Work
from stoker.kernels import activation, cross_entropy, embedding, norm, probabilities, rotary
from stoker.kernels.backend import Backend

ROWS = 65536  # GPT-2's micro-batch of 64 sequences of 1,024


@dataclass(frozen=True)
class Case:
    name: str
    flops: float
    bytes: float
    ways: dict[str, Work]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def _with(backend: Backend, op: Callable[..., Any]) -> Callable[..., Any]:
    return kernels.use(backend)(op)


def _there_and_back(op: Callable[..., Any], *inputs: Tensor) -> Work:
    upstream: list[Tensor] = []

    def work() -> object:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = op(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not upstream:
            upstream.extend(torch.randn_like(output) for output in outputs)
        return torch.autograd.grad(outputs, leaves, upstream)

    return work


def _fused(name: str, traffic: float, module: Any, op: str, call: Callable[..., Any], *inputs: Tensor) -> Case:
    """`call` takes the op or its reference, then the inputs."""
    reference = partial(call, getattr(module, f"{op}_reference"))
    ways: dict[str, Any] = {
        "stoker": partial(call, getattr(module, op)),
        "torch.compile": torch.compile(reference, dynamic=False),
    }
    return Case(name, 0, traffic, {by: _there_and_back(way, *inputs) for by, way in ways.items()})


def memory_bound() -> Iterator[Case]:
    x, residual, gain, bias = _random(ROWS, 768), _random(ROWS, 768), _random(768), _random(768)
    yield _fused(
        "add + LayerNorm", 8 * x.nbytes, norm, "add_norm", lambda f, *t: f(*t, center=True), x, residual, gain, bias
    )
    wide = _random(ROWS, 3072)
    yield _fused("GELU", 5 * wide.nbytes, activation, "activate", lambda f, x: f(x, "gelu"), wide)
    yield _fused("SwiGLU", 4 * wide.nbytes, activation, "activate", lambda f, x: f(x, "swiglu"), wide)
    yield _fused("softmax", 5 * wide.nbytes, probabilities, "softmax", lambda f, x: f(x), wide)

    qkv, angles = _random(ROWS // 1024, 1024, 36, 64), _random(1024, 32, dtype=torch.float32)
    cos, sin, traffic = angles.cos(), angles.sin(), (4 + 2 / 3) * qkv.nbytes
    yield _fused(
        "QK-norm + rotary", traffic, rotary, "rotate", lambda f, x, g: f(x, 12, cos, sin, g), qkv, _random(2, 64)
    )
    tokens, table = torch.randint(50257, (ROWS,)), _random(50257, 768)
    yield _fused("embedding", 2 * (x.nbytes + table.nbytes), embedding, "embed", lambda f, t: f(tokens, t), table)

    master, grad, mean, square = torch.rand(4, ROWS * 1024)
    state: tuple[Any, ...] = (
        master,
        master.bfloat16(),
        grad,
        mean,
        square,
        *(torch.ones(()) for _ in range(3)),
        1e-3,
        1e-4,
        0.9,
        0.95,
        1e-8,
    )
    yield Case("AdamW", 0, 30 * len(master), {"stoker": partial(kernels.adamw_update, *state)})
    yield Case("gradient norm", 0, grad.nbytes, {"stoker": partial(kernels.clip_scale, grad, torch.ones(()), 1.0)})


def matmuls() -> Iterator[Case]:
    for layer, inputs, outputs in (("QKV", 768, 2304), ("out", 768, 768), ("up", 768, 3072), ("down", 3072, 768)):
        x, weight, d_y = _random(1, ROWS, inputs), _random(1, outputs, inputs), _random(1, ROWS, outputs)
        for part, a, b in (("forward", x, weight.mT), ("input gradient", d_y, weight), ("weight gradient", d_y.mT, x)):
            ways: dict[str, Work] = {
                "stoker": partial(_with("own", kernels.matmul), a, b),
                "cuBLAS": partial(torch.mm, a[0], b[0]),
            }
            yield Case(
                f"{layer} matmul, {part}", 2 * ROWS * inputs * outputs, x.nbytes + weight.nbytes + d_y.nbytes, ways
            )

    x, head, targets = _random(ROWS // 4, 768), _random(50257, 768) / 32, torch.randint(50257, (ROWS // 4,))
    case = _fused(
        "head + loss",
        2 * (x.nbytes + head.nbytes),
        cross_entropy,
        "linear_cross_entropy",
        lambda f, x, w: f(x, w, targets),
        x,
        head,
    )
    yield Case(case.name, 6 * len(x) * head.numel(), case.bytes, case.ways)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention() -> Iterator[Case]:
    """FLOPs are those of the visible scores: two matmuls forward and five backward."""
    for heads, length, size, rows in ((12, 1024, 64, ROWS), (16, 8192, 128, ROWS // 2)):
        batch = max(1, rows // length)
        qkv, shape = _random(batch, length, 3 * heads, size), f"{batch} × {heads} × {length} × {size}"
        apart = [part.contiguous().transpose(1, 2) for part in qkv.chunk(3, dim=2)]
        attend = _with("own", partial(kernels.attend, kv_heads=heads))
        ways = {
            "stoker": _there_and_back(attend, qkv),
            "FlashAttention-2": _there_and_back(partial(_sdpa, SDPBackend.FLASH_ATTENTION), *apart),
            "cuDNN": _there_and_back(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), *apart),
        }
        yield Case(f"causal attention, {shape}", 7 * batch * heads * length**2 * size, 4 * qkv.nbytes, ways)

        opens = torch.rand(batch, length) < 4 / length  # about five documents in each sequence
        starts = kernels.visible_from(opens)
        flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=_block_mask(starts))
        ways = {
            "stoker": _there_and_back(partial(attend, starts=starts), qkv),
            "FlexAttention": _there_and_back(flex, *apart),
        }
        scores = heads * int((torch.arange(1, length + 1) - starts).sum())
        yield Case(f"packed documents, {shape}", 14 * scores * size, 4 * qkv.nbytes, ways)


def _block_mask(starts: Tensor) -> Any:
    batch, length = starts.shape
    return create_block_mask(
        lambda b, h, q, k: (k <= q) & (k >= starts[b, q]), batch, None, length, length, starts.device
    )


GROUPS = {"attention": attention, "matmul": matmuls, "memory": memory_bound}
