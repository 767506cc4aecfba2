"""Additions to an attention layer: a short convolution of its input, gates on its heads, and value embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import LOWEST_GATE_LOGIT, runs_triton, upcast
from stoker.kernels.paged import Carried
from stoker.kernels.scans import causal_conv, causal_conv_reference


def convolve_and_gate(
    x: Tensor,
    taps: Tensor | None,
    gate_weight: Tensor | None,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `x + causal_conv(x, taps.T)` and the gates `2 sigmoid(x @ gate_weight.T)`, from one pass over x.

    x: (batch, length, width). taps: (count, width), whose last row is for the token itself; without them, x is returned
    as it is. gate_weight: (gates, width). The gates are (batch, length, gates) in at least fp32, and there are none
    without the weight. The keywords and a slot's state are those of `causal_conv`.
    """
    if x.dim() != 3 or any(each is not None and each.shape[1:] != x.shape[2:] for each in (taps, gate_weight)):
        raise ValueError("x must be (batch, length, width), and taps and gate_weight matrices of that width")
    if opens_document is not None and (opens_document.shape != x.shape[:2] or opens_document.dtype != torch.bool):
        raise ValueError(f"opens_document must be bool of the shape {tuple(x.shape[:2])}")
    if carried is not None and taps is not None:
        _, gates = convolve_and_gate(x, None, gate_weight)
        return x + causal_conv(x, taps.T, opens_document=opens_document, carried=carried), gates
    if runs_triton(x) and not (taps is None and gate_weight is None):
        from stoker.kernels.gpu.gates import ConvolveAndGate

        taps, gate_weight = (None if each is None else each.to(x.dtype) for each in (taps, gate_weight))
        return ConvolveAndGate.apply(x, taps, gate_weight, opens_document)
    return convolve_and_gate_reference(x, taps, gate_weight, opens_document=opens_document)


def convolve_and_gate_reference(
    x: Tensor, taps: Tensor | None, gate_weight: Tensor | None, *, opens_document: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    gates = upcast(x.new_empty(*x.shape[:2], 0))
    if gate_weight is not None:
        gates = 2 * upcast(F.linear(x, gate_weight.to(x.dtype))).clamp(min=LOWEST_GATE_LOGIT).sigmoid()
    if taps is not None:
        x = x + causal_conv_reference(x, taps.T, opens_document=opens_document)
    return x, gates


def add_value_embeddings(qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> Tensor:
    """Add each token's row of the table, times a gate for each head, to V. The kernel does so in place.

    qkv: (batch, length, heads + 2 kv_heads, size). tokens: (batch, length). table: (vocabulary, kv_heads · size).
    gates: (batch, length, kv_heads). On the Triton path an unknown token gives NaN.
    """
    if qkv.dim() != 4 or tokens.shape != qkv.shape[:2] or gates.shape[:-1] != tokens.shape:
        raise ValueError(f"tokens and gates must have an entry for each token of qkv, which is {tuple(qkv.shape)}")
    if not 0 < 2 * gates.shape[2] < qkv.shape[2] or table.shape[1:] != (gates.shape[2] * qkv.shape[3],):
        raise ValueError("the table must have V's width, and the gates its number of heads")
    if runs_triton(qkv):
        from stoker.kernels.gpu.gates import AddValueEmbeddings

        return AddValueEmbeddings.apply(qkv.contiguous(), tokens, table.to(qkv.dtype), gates)
    return add_value_embeddings_reference(qkv, tokens, table, gates)


def add_value_embeddings_reference(qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> Tensor:
    kv_heads = gates.shape[2]
    qk, v = qkv.split([qkv.shape[2] - kv_heads, kv_heads], dim=2)
    embeddings = F.embedding(tokens, table).unflatten(2, (kv_heads, -1))
    return torch.cat([qk, (v + gates[..., None] * embeddings).to(qkv.dtype)], dim=2)
