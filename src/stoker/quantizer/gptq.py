"""GPTQ (Frantar et al. 2023): round a column at a time, and let the columns still to come make up for its error.

With the Hessian H = R Rᵀ, R upper triangular, the layer's squared error is |(W - Q) R|². Column i of that product
depends only on the first i columns of Q, so each is chosen in turn to make it smallest:

    Q[i] = nearest(W[i] + Σ_{j<i} (W[j] - Q[j]) R[j, i] / R[i, i])

These are the paper's updates (Chee et al. 2023), with one Cholesky factorisation and no inverse.
"""

import torch
from torch import Tensor

from stoker.messages import log
from stoker.quant import Grid, Packing

_BATCH = 128  # columns whose errors reach the rest in one matmul
_LEAST_DAMPING = 1e-4  # where it rises from, if there was less


def compensated(weight: Tensor, moments: Tensor, packing: Packing, grid: Grid, damping: float, name: str) -> Tensor:
    """The weight on `grid`. Columns with large inputs go first, while there are many others to make up for them.

    The grid is fixed beforehand, so a group stays a run of neighbours and the order need not be stored.
    """
    order = moments.diagonal().argsort(descending=True, stable=True)
    feedback = _feedback(moments, order, damping, name)
    groups = (order // packing.layout(len(order)).group).tolist()
    scales, zeros = (part.T.contiguous() for part in grid)
    original = weight.T[order].contiguous()  # (columns, rows)
    rounded = original.clone()  # a column holds its target until its turn
    for start in range(0, len(order), _BATCH):
        stop = min(start + _BATCH, len(order))
        errors = torch.empty_like(original[start:stop])
        for at in range(start, stop):
            target = torch.addmv(rounded[at], errors[: at - start].T, feedback[at, start:at])
            rounded[at] = packing.nearest(target, scales[groups[at]], zeros[groups[at]])
            torch.sub(original[at], rounded[at], out=errors[at - start])
        rounded[stop:].addmm_(feedback[stop:, start:stop], errors)
    return rounded[order.argsort()].T


def _feedback(moments: Tensor, order: Tensor, damping: float, name: str) -> Tensor:
    """R[j, i] / R[i, i] at [i, j]. `damping` times the mean of H's diagonal is added to that diagonal.

    A column whose input was always zero is tied to no other, so it is rounded to the nearest, for text that uses it.
    """
    backwards, asked = order.flip(0), damping  # Cholesky's factor of the reversed matrix is R reversed
    hessian = moments[backwards[:, None], backwards]
    diagonal = hessian.diagonal().clone()
    usual = diagonal.mean().item() or 1.0
    diagonal.masked_fill_(diagonal == 0, usual)
    while True:
        hessian.diagonal().copy_(diagonal + damping * usual)
        factor, failure = torch.linalg.cholesky_ex(hessian)
        # A pivot this small is what fp32's rounding has left of a zero.
        if not failure and (factor.diagonal().square() > 1e-5 * diagonal).all():
            break
        damping = max(10 * damping, _LEAST_DAMPING)
    if damping != asked:
        log.info("The Hessian of %s is singular, so its damping rose to %g.", name, damping)
    return factor.div_(factor.diagonal().clone()).flip(0, 1).T.contiguous()
