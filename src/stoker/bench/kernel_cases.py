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
from stoker.bench import liger, stock
from stoker.bench.measure import Work
from stoker.bench.peers import COMPILE, CUBLAS, CUDNN, EVERYWHERE, FLA, FLASH, FLEX, LIGER, STOKER, TRANSFORMERS
from stoker.kernels import activation, cross_entropy, embedding, fp8, norm, probabilities, rotary, update
from stoker.kernels.backend import Backend

ROWS = 65536  # GPT-2's micro-batch of 64 sequences of 1,024
VOCAB_SIZE = 50257


@dataclass(frozen=True)
class Case:
    name: str
    flops: float
    bytes: float
    ways: dict[str, Work]  # by Stoker and by each peer that has one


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
            # A loss's gradient is 1, which saves some peers a pass.
            upstream.extend(torch.randn_like(out) if out.dim() else torch.ones_like(out) for out in outputs)
        return torch.autograd.grad(outputs, leaves, upstream)

    return work


def _fused(module: Any, op: str, call: Callable[..., Any], *inputs: Tensor) -> dict[str, Work]:
    """Stoker's op, and its reference compiled. `call` takes either of them, then the inputs."""
    reference = torch.compile(partial(call, getattr(module, f"{op}_reference")), dynamic=False)
    return {
        STOKER: _there_and_back(partial(call, getattr(module, op)), *inputs),
        COMPILE: _there_and_back(reference, *inputs),
    }


def _theirs(op: str, *inputs: Tensor, fixed: tuple[Tensor, ...] = ()) -> dict[str, Work]:
    """transformers' and Liger's `op` on `fixed`, which has no gradient, and `inputs`, which Liger may overwrite."""
    copies = [tensor.clone() for tensor in inputs]
    return {
        TRANSFORMERS: _there_and_back(partial(getattr(stock, op), *fixed), *inputs),
        LIGER: _there_and_back(partial(getattr(liger, op), *fixed), *copies),
    }


def memory_bound() -> Iterator[Case]:
    """The FLOPs here are rough. They place a case on the chart, and the traffic alone sets its share."""
    x, residual, gain, bias = _random(ROWS, 768), _random(ROWS, 768), _random(768), _random(768)
    ways = _fused(norm, "add_norm", lambda f, *t: f(*t, center=True), x, residual, gain, bias)
    ways |= _theirs("add_layer_norm", x, residual, gain, bias)
    yield Case("add + LayerNorm", 20 * x.numel(), 8 * x.nbytes, ways)
    ways = _fused(norm, "add_norm", lambda f, *t: f(*t), x, residual, gain) | _theirs("add_rms_norm", x, residual, gain)
    yield Case("add + RMSNorm", 14 * x.numel(), 8 * x.nbytes, ways)

    wide = _random(ROWS, 3072)
    ways = _fused(activation, "activate", lambda f, x: f(x, "gelu"), wide)
    yield Case("GELU", 25 * wide.numel(), 5 * wide.nbytes, ways | {TRANSFORMERS: _there_and_back(stock.gelu, wide)})
    ways = _fused(activation, "activate", lambda f, x: f(x, "swiglu"), wide)
    ways |= _theirs("swiglu", *(half.contiguous() for half in wide.chunk(2, dim=1)))
    yield Case("SwiGLU", 8 * wide.numel(), 4 * wide.nbytes, ways)
    ways = _fused(probabilities, "softmax", lambda f, x: f(x), wide) | _theirs("softmax", wide)
    yield Case("softmax", 9 * wide.numel(), 5 * wide.nbytes, ways)

    yield _rotary()
    tokens, table = torch.randint(VOCAB_SIZE, (ROWS,)), _random(VOCAB_SIZE, 768)
    ways = _fused(embedding, "embed", lambda f, t: f(tokens, t), table) | _theirs("embed", table, fixed=(tokens,))
    yield Case("embedding", x.numel(), 2 * (x.nbytes + table.nbytes), ways)
    yield from _embedding_kernels(tokens, table, x)
    yield from _casts(wide)
    yield from _updates()


def _embedding_kernels(tokens: Tensor, table: Tensor, d_y: Tensor) -> Iterator[Case]:
    """The op's two halves without the sort between them, which is bound by latency and not by memory."""
    from stoker.kernels.gpu import embedding as own

    runs, traffic = own.forward(tokens, table, True)[1:], d_y.nbytes + table.nbytes
    yield Case("embedding: look-up alone", d_y.numel(), traffic, {STOKER: partial(own.forward, tokens, table, False)})
    yield Case("embedding: gradient alone", d_y.numel(), traffic, {STOKER: partial(own.backward, d_y, *runs)})


def _casts(z: Tensor) -> Iterator[Case]:
    """Each reads 16 bits and writes 8 twice: by rows and by columns."""
    if z.is_cuda and not hardware.has_fp8(z.device):
        return
    scale, d_h = kernels.Fp8Scales(1, z.device)[0][0], torch.randn_like(z)
    yield Case("cast to FP8", 3 * z.numel(), 2 * z.nbytes, {STOKER: partial(fp8.cast, z, scale, fp8.E5M2, True)})
    forward, backward = (partial(fp8.cast_activation, z, d, "gelu", scale, d is not None) for d in (None, d_h))
    yield Case("GELU to FP8", 12 * z.numel(), 2 * z.nbytes, {STOKER: forward})
    yield Case("GELU's gradient to FP8", 18 * z.numel(), 3 * z.nbytes, {STOKER: backward})


def _rotary() -> Case:
    """transformers and Liger get Q and K apart, as their projections leave them, and so do not pass V through."""
    length = min(ROWS, 1024)
    qkv, angles, gains = _random(ROWS // length, length, 36, 64), _random(length, 32).float(), _random(2, 64)
    cos, sin = angles.cos(), angles.sin()
    q, k, _ = (part.contiguous() for part in qkv.chunk(3, dim=2))
    tables = tuple(table.repeat(1, 1, 2).to(qkv.dtype) for table in (cos, sin))
    ways = _fused(rotary, "rotate", lambda f, x, g: f(x, 12, cos, sin, g), qkv, gains)
    ways |= _theirs("rotate", q, k, *gains, fixed=tables)
    return Case("QK-norm + rotary", 14 * qkv.numel(), (4 + 2 / 3) * qkv.nbytes, ways)


def _updates() -> Iterator[Case]:
    master, grad, mean, square = (torch.rand(ROWS * 1024) for _ in range(4))
    ways: dict[str, Work] = {
        STOKER: partial(kernels.clip_scale, grad, torch.ones(()), 1.0),
        COMPILE: partial(torch.compile(torch.linalg.vector_norm, dynamic=False), grad),
        TRANSFORMERS: partial(stock.gradient_norm, grad),
    }
    yield Case("gradient norm", 2 * len(grad), grad.nbytes, ways)

    scalars = [torch.ones(()) for _ in range(3)]
    state: tuple[Any, ...] = (master, master.bfloat16(), grad, mean, square, *scalars, 1e-3, 1e-4, 0.9, 0.95, 1e-8)
    ways = {
        STOKER: partial(kernels.adamw_update, *state),
        COMPILE: partial(torch.compile(update.adamw_update_reference, dynamic=False), *state),
        TRANSFORMERS: stock.adamw(master, grad),
    }
    yield Case("AdamW", 14 * len(master), 30 * len(master), ways)


def matmuls() -> Iterator[Case]:
    for layer, inputs, outputs in (("QKV", 768, 2304), ("out", 768, 768), ("up", 768, 3072), ("down", 3072, 768)):
        x, weight, d_y = _random(1, ROWS, inputs), _random(1, outputs, inputs), _random(1, ROWS, outputs)
        for part, a, b in (("forward", x, weight.mT), ("input gradient", d_y, weight), ("weight gradient", d_y.mT, x)):
            ways: dict[str, Work] = {
                STOKER: partial(_with("own", kernels.matmul), a, b),
                CUBLAS: partial(torch.mm, a[0], b[0]),
            }
            yield Case(
                f"{layer} matmul, {part}", 2 * ROWS * inputs * outputs, x.nbytes + weight.nbytes + d_y.nbytes, ways
            )

    x, head, targets = _random(ROWS // 4, 768), _random(VOCAB_SIZE, 768) / 32, torch.randint(VOCAB_SIZE, (ROWS // 4,))
    ways = _fused(cross_entropy, "linear_cross_entropy", lambda f, x, w: f(x, w, targets), x, head)
    ways |= _theirs("linear_cross_entropy", x, head, fixed=(targets,))
    yield Case("head + loss", 6 * len(x) * head.numel(), 2 * (x.nbytes + head.nbytes), ways)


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
            STOKER: _there_and_back(attend, qkv),
            FLASH: _there_and_back(partial(_sdpa, SDPBackend.FLASH_ATTENTION), *apart),
            CUDNN: _there_and_back(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), *apart),
        }
        yield Case(f"causal attention, {shape}", 7 * batch * heads * length**2 * size, 4 * qkv.nbytes, ways)

        opens = torch.rand(batch, length) < 4 / length  # about five documents in each sequence
        starts = kernels.visible_from(opens)
        flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=_block_mask(starts))
        ways = {
            STOKER: _there_and_back(partial(attend, starts=starts), qkv),
            FLEX: _there_and_back(flex, *apart),
        }
        scores = heads * int((torch.arange(1, length + 1) - starts).sum())
        yield Case(f"packed documents, {shape}", 14 * scores * size, 4 * qkv.nbytes, ways)


def _block_mask(starts: Tensor) -> Any:
    batch, length = starts.shape
    return create_block_mask(
        lambda b, h, q, k: (k <= q) & (k >= starts[b, q]), batch, None, length, length, starts.device
    )


def fla_scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None = None) -> Tensor:
    """flash-linear-attention's `linear_scan`. Normalising would give it more to do."""
    from fla.ops import chunk_linear_attn, chunk_simple_gla

    return (chunk_linear_attn(q, k, v, normalize=False) if decay is None else chunk_simple_gla(q, k, v, decay))[0]


def scans() -> Iterator[Case]:
    """FLOPs are roughly those of the recurrence, token by token. Packed documents have about 512 tokens."""
    batch, length = 4, ROWS // 4
    q, k, v = (_random(batch, length, 16, 128) for _ in range(3))
    decay = -F.softplus(_random(batch, length, 16, dtype=torch.float32) - 3)
    softmax = _there_and_back(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), *(x.transpose(1, 2) for x in (q, k, v)))
    for name, inputs in (("linear attention", (q, k, v)), ("Mamba-2", (q, k, v, decay))):
        ways = {STOKER: _there_and_back(kernels.linear_scan, *inputs), FLA: _there_and_back(fla_scan, *inputs)}
        yield Case(
            f"{name}, {batch} × 16 × {length} × 128", 12 * 128 * v.numel(), 11 * v.nbytes, ways | {CUDNN: softmax}
        )
    for length in (min(ROWS, 1024), ROWS // 8):
        opens = torch.rand(ROWS // length, length) < 1 / 512
        for scan in _scan_layers(*opens.shape):
            work = _there_and_back(partial(scan.op, opens_document=opens), *scan.inputs)
            yield Case(f"{scan.name}, {len(opens)} × {length} packed", 3 * scan.flops, scan.traffic, {STOKER: work})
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
    s4 = v, *(torch.complex(rates(768, 32), rates(768, 32)) for _ in range(2))
    yield _Scan("diagonal scan", kernels.diagonal_scan, s4, (768, 32, 2), 352 * v.numel(), 5 * v.nbytes)
    yield _Scan("WKV", kernels.wkv, (k, v, rates(768), rates(768)), (3, 768), 24 * v.numel(), 8 * v.nbytes)
    convolve, taps = partial(kernels.causal_conv, silu=True), (x, rates(1536, 4), rates(1536))
    yield _Scan("convolution", convolve, taps, (3, 1536), 12 * x.numel(), 5 * x.nbytes)


class Group(NamedTuple):
    cases: Callable[[], Iterator[Case]]
    libraries: tuple[str, ...]  # its own peers
    common: tuple[str, ...] = EVERYWHERE  # and those that it shares with the training steps


GROUPS = {
    "attention": Group(attention, (FLASH, CUDNN, FLEX)),
    "matmul": Group(matmuls, (CUBLAS,)),
    "memory": Group(memory_bound, ()),
    "scan": Group(scans, (FLA, CUDNN), ()),
}
