"""Linear attention (Katharopoulos et al. 2020) with a scalar decay, which is also Mamba-2's scan (Dao and Gu 2024)."""

from torch import Tensor

from stoker.kernels.backend import runs_triton
from stoker.kernels.recurrence import Advanced, Carried, check_rows, check_shapes, reach, scan_reference


def linear_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    """For each head and token, `S = exp(decay) S + kᵀ v`, and the output is `q S`. Nothing is scaled or normalised.

    q, k: (batch, length, groups, keys), each group shared by consecutive heads. v and the result: (batch, length,
    heads, values). decay: (batch, length, heads), at most 0. A slot's state: (heads, keys, values).
    """
    check_rows(v, 4, (*v.shape[2:3], q.shape[-1], v.shape[-1]), opens_document, carried)
    if q.dim() != 4 or not q.numel() or v.shape[2] % q.shape[2] or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q and k must have v's dtype, and a number of groups that divides its {v.shape[2]} heads")
    check_shapes(q=(q, (*v.shape[:2], *q.shape[2:])), k=(k, q.shape), decay=(decay, v.shape[:3]))
    if runs_triton(v):
        from stoker.kernels.gpu.linear_attention import forward, resume

        return forward(q, k, v, decay, opens_document) if carried is None else resume(q, k, v, decay, carried)
    return linear_scan_reference(q, k, v, decay, opens_document=opens_document, carried=carried)


def linear_scan_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    *,
    opens_document: Tensor | None = None,
    carried: Carried | None = None,
) -> Tensor:
    inputs, state_shape = (q, k, v) if decay is None else (q, k, v, decay), (v.shape[2], q.shape[3], v.shape[3])
    return scan_reference(_advance, inputs, state_shape, opens_document, carried, chunk=64).to(v.dtype)


def _advance(state: Tensor, opens: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None = None) -> Advanced:
    # Everything becomes (batch, groups, heads of a group, tokens, ...).
    groups = q.shape[2]
    q, k, v, state = (x.unflatten(1, (groups, -1)) for x in (*(x.transpose(1, 2) for x in (q, k, v)), state))
    within, entering = (mask[:, None, None].to(v.dtype) for mask in reach(opens))
    if decay is not None:
        decay = decay.mT.unflatten(1, (groups, -1))
        # Each pair's decays are summed on their own, since a difference of two long sums would lose digits.
        within = within * decay[..., None].expand(*decay.shape, decay.shape[-1]).tril(-1).cumsum(-2).exp()
        entering = entering * decay.cumsum(-1).exp()
    out = (q @ k.mT * within) @ v + entering[..., None] * (q @ state)
    state = entering[..., -1, None, None] * state + k.mT @ (within[..., -1, :, None] * v)
    return out.flatten(1, 2).transpose(1, 2), state.flatten(1, 2)
