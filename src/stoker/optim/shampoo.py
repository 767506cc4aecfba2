"""Shampoo (Gupta et al. 2018), with the running means, blocks and grafting of Shi et al. 2023.

    L ← mean of G Gᵀ        R ← mean of Gᵀ G        P = L^(-1/4) M R^(-1/4)

M is Adam's first moment. Each block's P is then scaled to the length of Adam's step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from stoker.optim.settings import OptimizerSettings

DAMPING = 1e-6  # of the largest eigenvalue: the smaller ones are fp32's rounding errors


def _side(length: int, settings: OptimizerSettings) -> int:
    """The longest side up to the limit that cuts a matrix evenly."""
    return next(side for side in range(min(length, settings.shampoo_block), 0, -1) if length % side == 0)


def state_sizes(rows: int, columns: int, settings: OptimizerSettings) -> dict[str, int]:
    height, width, size = _side(rows, settings), _side(columns, settings), rows * columns
    left, right = size // width * height, size // height * width
    return {"mean": size, "square": size, "left": left, "right": right, "left_root": left, "right_root": right}


def _inverse_fourth_root(factor: Tensor) -> Tensor:
    if not factor.is_cuda:  # Apple's GPU has no float64
        factor = factor.cpu()
    values, vectors = torch.linalg.eigh(factor.nan_to_num().double())  # it raises on what is not finite
    values = values.clamp(min=0) + DAMPING * values[:, -1:].clamp(min=1e-30)
    return vectors * values[:, None] ** -0.25 @ vectors.mT


def direction(grad: Tensor, state: Mapping[str, Tensor], step: int, settings: OptimizerSettings) -> Tensor:
    """grad: (count, rows, columns). `state` has flat buffers of `state_sizes`, and is advanced."""
    (count, rows, columns), (beta1, beta2) = grad.shape, settings.betas
    height, width = _side(rows, settings), _side(columns, settings)

    def blocks(x: Tensor) -> Tensor:
        return x.view(-1, height, columns // width, width).transpose(1, 2).reshape(-1, height, width)

    mean = state["mean"].view_as(grad).lerp_(grad, 1 - beta1) / (1 - beta1**step)
    square = state["square"].view_as(grad).lerp_(grad.square(), 1 - beta2) / (1 - beta2**step)
    adam, g, roots = blocks(mean / (square.sqrt() + settings.eps)), blocks(grad), []
    for side, gram in (("left", g @ g.mT), ("right", g.mT @ g)):
        factor, root = state[side].view_as(gram).lerp_(gram, 1 - beta2), state[f"{side}_root"].view_as(gram)
        if step % settings.shampoo_every == 0 or step.bit_count() == 1:  # at first the factors change fast
            root.copy_(_inverse_fourth_root(factor).float())  # the grafting undoes its scale, and so its bias
        roots.append(root)
    p = roots[0] @ blocks(mean) @ roots[1]
    lengths = [torch.linalg.matrix_norm(x, keepdim=True) for x in (adam, p)]
    p = p * (lengths[0] / lengths[1].clamp(min=1e-30))
    return p.view(-1, columns // width, height, width).transpose(1, 2).reshape(count, rows, columns)
