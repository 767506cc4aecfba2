"""Each kernel at a size that fills the card, beside other ways to compute the same thing.

An op with a gradient is timed forward and backward together, in bf16.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from stoker import hardware, kernels
from stoker.bench import liger, transformers_ops
from stoker.bench.measure import Work
from stoker.bench.peers import COMPILE, CUBLAS, CUDNN, EVERYWHERE, FLA, FLASH, FLEX, LIGER, STOKER, TRANSFORMERS
from stoker.kernels import activation, cross_entropy, embedding, fp8, norm, rotary, update
from stoker.kernels.backend import Backend

ROWS = 65536  # GPT-2's micro-batch of 64 sequences of 1,024
VOCAB_SIZE = 50257


@dataclass(frozen=True)
class Case:
    """One computation, with the least arithmetic and memory traffic that it needs."""

    name: str
    flops: float
    bytes: float
    runs: dict[str, Work]  # by the name of the implementation: Stoker's, and each peer's that has one


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def _with_backend(backend: Backend, op: Callable[..., Any]) -> Callable[..., Any]:
    return kernels.use(backend)(op)


def _forward_backward(op: Callable[..., Any], *inputs: Tensor) -> Work:
    """Runs `op` and takes the gradients of all its inputs. The upstream gradients are drawn in the first call."""
    upstream: list[Tensor] = []

    def work() -> object:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = op(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not upstream:
            # A loss's gradient is 1, which saves some peers a pass.
            upstream.extend(torch.randn_like(out) if out.dim() else torch.ones_like(out) for out in outputs)
        return torch.autograd.grad(outputs, leaves, upstream)

    return work


def _stoker_and_compiled(module: Any, op: str, call: Callable[..., Any], *inputs: Tensor) -> dict[str, Work]:
    """Stoker's op, and its reference compiled. `call` takes either of them, then the inputs."""
    reference = torch.compile(partial(call, getattr(module, f"{op}_reference")), dynamic=False)
    return {
        STOKER: _forward_backward(partial(call, getattr(module, op)), *inputs),
        COMPILE: _forward_backward(reference, *inputs),
    }


def _transformers_and_liger(op: str, *inputs: Tensor, fixed: tuple[Tensor, ...] = ()) -> dict[str, Work]:
    """transformers' and Liger's `op` on `fixed`, which has no gradient, and `inputs`, which Liger may overwrite."""
    copies = [tensor.clone() for tensor in inputs]
    return {
        TRANSFORMERS: _forward_backward(partial(getattr(transformers_ops, op), *fixed), *inputs),
        LIGER: _forward_backward(partial(getattr(liger, op), *fixed), *copies),
    }


def memory_bound() -> Iterator[Case]:
    """The FLOPs here are rough. They place a case on the chart, and the traffic alone sets its share."""
    x, residual, weight, bias = _random(ROWS, 768), _random(ROWS, 768), _random(768), _random(768)
    runs = _stoker_and_compiled(
        norm, "add_norm", lambda op, *inputs: op(*inputs, center=True), x, residual, weight, bias
    )
    runs |= _transformers_and_liger("add_layer_norm", x, residual, weight, bias)
    yield Case("add + LayerNorm", 20 * x.numel(), 8 * x.nbytes, runs)
    runs = _stoker_and_compiled(norm, "add_norm", lambda op, *inputs: op(*inputs), x, residual, weight)
    runs |= _transformers_and_liger("add_rms_norm", x, residual, weight)
    yield Case("add + RMSNorm", 14 * x.numel(), 8 * x.nbytes, runs)

    wide = _random(ROWS, 3072)
    runs = _stoker_and_compiled(activation, "activate", lambda op, x: op(x, "gelu"), wide)
    runs[TRANSFORMERS] = _forward_backward(transformers_ops.gelu, wide)
    yield Case("GELU", 25 * wide.numel(), 5 * wide.nbytes, runs)
    runs = _stoker_and_compiled(activation, "activate", lambda op, x: op(x, "swiglu"), wide)
    runs |= _transformers_and_liger("swiglu", *(half.contiguous() for half in wide.chunk(2, dim=1)))
    yield Case("SwiGLU", 8 * wide.numel(), 4 * wide.nbytes, runs)
    runs = _stoker_and_compiled(activation, "softmax", lambda op, x: op(x), wide)
    runs |= _transformers_and_liger("softmax", wide)
    yield Case("softmax", 9 * wide.numel(), 5 * wide.nbytes, runs)

    yield _rotary()
    tokens, table = torch.randint(VOCAB_SIZE, (ROWS,)), _random(VOCAB_SIZE, 768)
    runs = _stoker_and_compiled(embedding, "embed", lambda op, table: op(tokens, table), table)
    runs |= _transformers_and_liger("embed", table, fixed=(tokens,))
    yield Case("embedding", x.numel(), 2 * (x.nbytes + table.nbytes), runs)
    yield from _embedding_kernels(tokens, table, x)
    yield from _casts(wide)
    yield from _updates()


def _embedding_kernels(tokens: Tensor, table: Tensor, d_y: Tensor) -> Iterator[Case]:
    """The op's two halves without the sort between them, which is bound by latency and not by memory."""
    from stoker.kernels.gpu import embedding as gpu

    _, *sort_results = gpu.embed(tokens, table, True)
    traffic = d_y.nbytes + table.nbytes
    yield Case("embedding: look-up alone", d_y.numel(), traffic, {STOKER: partial(gpu.embed, tokens, table, False)})
    yield Case(
        "embedding: gradient alone", d_y.numel(), traffic, {STOKER: partial(gpu.embed_backward, d_y, *sort_results)}
    )


def _casts(z: Tensor) -> Iterator[Case]:
    """Each reads 16 bits and writes 8 twice: by rows and by columns."""
    if z.is_cuda and not hardware.has_fp8(z.device):
        return
    scale, d_h = kernels.Fp8Scales(1, z.device)[0][0], torch.randn_like(z)
    yield Case("cast to FP8", 3 * z.numel(), 2 * z.nbytes, {STOKER: partial(fp8.cast, z, scale, fp8.E5M2, True)})
    forward = partial(fp8.cast_activation, z, None, "gelu", scale, sums=False)
    backward = partial(fp8.cast_activation, z, d_h, "gelu", scale, sums=True)
    yield Case("GELU to FP8", 12 * z.numel(), 2 * z.nbytes, {STOKER: forward})
    yield Case("GELU's gradient to FP8", 18 * z.numel(), 3 * z.nbytes, {STOKER: backward})


def _rotary() -> Case:
    """transformers and Liger get Q and K apart, as their projections leave them, and so do not pass V through."""
    length = min(ROWS, 1024)
    qkv, angles, gains = _random(ROWS // length, length, 36, 64), _random(length, 32).float(), _random(2, 64)
    cos, sin = angles.cos(), angles.sin()
    q, k, _ = (part.contiguous() for part in qkv.chunk(3, dim=2))
    tables = tuple(table.repeat(1, 1, 2).to(qkv.dtype) for table in (cos, sin))
    runs = _stoker_and_compiled(rotary, "rotate", lambda op, x, gains: op(x, 12, cos, sin, gains), qkv, gains)
    runs |= _transformers_and_liger("rotate", q, k, *gains, fixed=tables)
    return Case("QK-norm + rotary", 14 * qkv.numel(), (4 + 2 / 3) * qkv.nbytes, runs)


def _updates() -> Iterator[Case]:
    master, grad, mean, square = (torch.rand(ROWS * 1024) for _ in range(4))
    runs: dict[str, Work] = {
        STOKER: partial(kernels.clip_scale, grad, torch.ones(()), 1.0),
        COMPILE: partial(torch.compile(torch.linalg.vector_norm, dynamic=False), grad),
        TRANSFORMERS: partial(transformers_ops.gradient_norm, grad),
    }
    yield Case("gradient norm", 2 * len(grad), grad.nbytes, runs)

    scalars = [torch.ones(()) for _ in range(3)]
    state: tuple[Any, ...] = (master, master.bfloat16(), grad, mean, square, *scalars, 1e-3, 1e-4, 0.9, 0.95, 1e-8)
    runs = {
        STOKER: partial(kernels.adamw_update, *state),
        COMPILE: partial(torch.compile(update.adamw_update_reference, dynamic=False), *state),
        TRANSFORMERS: transformers_ops.adamw(master, grad),
    }
    yield Case("AdamW", 14 * len(master), 30 * len(master), runs)


def matmuls() -> Iterator[Case]:
    for layer, inputs, outputs in (("QKV", 768, 2304), ("out", 768, 768), ("up", 768, 3072), ("down", 3072, 768)):
        x, weight, d_y = _random(1, ROWS, inputs), _random(1, outputs, inputs), _random(1, ROWS, outputs)
        for part, a, b in (("forward", x, weight.mT), ("input gradient", d_y, weight), ("weight gradient", d_y.mT, x)):
            runs: dict[str, Work] = {
                STOKER: partial(_with_backend("own", kernels.matmul), a, b),
                CUBLAS: partial(torch.mm, a[0], b[0]),
            }
            traffic = x.nbytes + weight.nbytes + d_y.nbytes
            yield Case(f"{layer} matmul, {part}", 2 * ROWS * inputs * outputs, traffic, runs)

    x, head, targets = _random(ROWS // 4, 768), _random(VOCAB_SIZE, 768) / 32, torch.randint(VOCAB_SIZE, (ROWS // 4,))
    runs = _stoker_and_compiled(
        cross_entropy, "linear_cross_entropy", lambda op, x, head: op(x, head, targets), x, head
    )
    runs |= _transformers_and_liger("linear_cross_entropy", x, head, fixed=(targets,))
    yield Case("head + loss", 6 * len(x) * head.numel(), 2 * (x.nbytes + head.nbytes), runs)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention() -> Iterator[Case]:
    """FLOPs are those of the visible scores: two matmuls forward and five backward."""
    for heads, length, size, rows in ((12, 1024, 64, ROWS), (16, 8192, 128, ROWS // 2)):
        batch = max(1, rows // length)
        qkv, shape = _random(batch, length, 3 * heads, size), f"{batch} × {heads} × {length} × {size}"
        q_k_v = [part.contiguous().transpose(1, 2) for part in qkv.chunk(3, dim=2)]
        attend = _with_backend("own", partial(kernels.attend, kv_heads=heads))
        runs = {
            STOKER: _forward_backward(attend, qkv),
            FLASH: _forward_backward(partial(_sdpa, SDPBackend.FLASH_ATTENTION), *q_k_v),
            CUDNN: _forward_backward(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), *q_k_v),
        }
        yield Case(f"causal attention, {shape}", 7 * batch * heads * length**2 * size, 4 * qkv.nbytes, runs)

        opens_document = torch.rand(batch, length) < 4 / length  # about five documents in each sequence
        starts = kernels.visible_from(opens_document)
        flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=_block_mask(starts))
        runs = {
            STOKER: _forward_backward(partial(attend, starts=starts), qkv),
            FLEX: _forward_backward(flex, *q_k_v),
        }
        scores = heads * int((torch.arange(1, length + 1) - starts).sum())
        yield Case(f"packed documents, {shape}", 14 * scores * size, 4 * qkv.nbytes, runs)


def _block_mask(starts: Tensor) -> Any:
    batch, length = starts.shape
    return create_block_mask(
        lambda b, h, q, k: (k <= q) & (k >= starts[b, q]), batch, None, length, length, starts.device
    )


def fla_scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None = None) -> Tensor:
    """flash-linear-attention's `linear_scan`. Normalising would give it more to do."""
    from fla.ops import chunk_linear_attn, chunk_simple_gla

    if decay is None:
        return chunk_linear_attn(q, k, v, normalize=False)[0]
    return chunk_simple_gla(q, k, v, decay)[0]


def scans() -> Iterator[Case]:
    """FLOPs are roughly those of the recurrence, token by token. Packed documents have about 512 tokens."""
    batch, length = 4, ROWS // 4
    q, k, v = (_random(batch, length, 16, 128) for _ in range(3))
    decay = -F.softplus(_random(batch, length, 16, dtype=torch.float32) - 3)
    softmax = _forward_backward(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), *(x.transpose(1, 2) for x in (q, k, v)))
    for name, inputs in (("linear attention", (q, k, v)), ("Mamba-2", (q, k, v, decay))):
        runs = {STOKER: _forward_backward(kernels.linear_scan, *inputs), FLA: _forward_backward(fla_scan, *inputs)}
        runs[CUDNN] = softmax
        yield Case(f"{name}, {batch} × 16 × {length} × 128", 12 * 128 * v.numel(), 11 * v.nbytes, runs)
    for length in (min(ROWS, 1024), ROWS // 8):
        opens_document = torch.rand(ROWS // length, length) < 1 / 512
        for scan in _scan_layers(*opens_document.shape):
            work = _forward_backward(partial(scan.op, opens_document=opens_document), *scan.inputs)
            name = f"{scan.name}, {len(opens_document)} × {length} packed"
            yield Case(name, 3 * scan.flops, scan.traffic, {STOKER: work})
    slots = torch.arange(ROWS // 256, dtype=torch.int32)
    stretches = kernels.Stretches(kernels.Pages(slots[:, None], slots, slots + 1, 16))
    for scan in _scan_layers(1, len(slots)):
        carried = kernels.Carried(torch.rand(len(slots), *scan.state), stretches)
        work = partial(scan.op, *scan.inputs, carried=carried)
        yield Case(f"{scan.name}, decoding {len(slots)}", scan.flops, 2 * carried.state.nbytes, {STOKER: work})


class _Scan(NamedTuple):
    name: str
    op: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    state: tuple[int, ...]
    flops: int  # forward
    traffic: int  # forward and backward


def _scan_layers(batch: int, length: int) -> Iterator[_Scan]:
    """Each as in a model 768 wide."""

    def rates(*shape: int) -> Tensor:
        return -torch.rand(shape)

    x, step, gate, k, v, b, c = (_random(batch, length, width) for width in (1536, 1536, 1536, 768, 768, 128, 128))
    heads = c[:, :, None], b[:, :, None], x.unflatten(2, (24, 64)), rates(batch, length, 24) / 8
    yield _Scan("Mamba-2", kernels.linear_scan, heads, (24, 128, 64), 512 * x.numel(), 5 * x.nbytes + 6 * b.nbytes)
    mamba = x, step, rates(1536, 16), b[..., :16], c[..., :16], rates(1536), gate
    yield _Scan("selective scan", kernels.selective_scan, mamba, (1536, 16), 112 * x.numel(), 11 * x.nbytes)
    poles, readout = (torch.complex(rates(768, 32), rates(768, 32)) for _ in range(2))
    yield _Scan(
        "diagonal scan", kernels.diagonal_scan, (v, poles, readout), (768, 32, 2), 352 * v.numel(), 5 * v.nbytes
    )
    yield _Scan("WKV", kernels.wkv, (k, v, rates(768), rates(768)), (3, 768), 24 * v.numel(), 8 * v.nbytes)
    convolve, taps = partial(kernels.causal_conv, silu=True), (x, rates(1536, 4), rates(1536))
    yield _Scan("convolution", convolve, taps, (3, 1536), 12 * x.numel(), 5 * x.nbytes)


class Group(NamedTuple):
    """The cases that one name of `stoker bench` runs, and their peers."""

    cases: Callable[[], Iterator[Case]]
    libraries: tuple[str, ...]  # its own peers
    common: tuple[str, ...] = EVERYWHERE  # and those that it shares with the training steps


GROUPS = {
    "attention": Group(attention, (FLASH, CUDNN, FLEX)),
    "matmul": Group(matmuls, (CUBLAS,)),
    "memory": Group(memory_bound, ()),
    "scan": Group(scans, (FLA, CUDNN), ()),
}
