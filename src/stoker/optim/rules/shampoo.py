"""Shampoo (Gupta et al. 2018), with the running means, blocks and grafting of Shi et al. 2023.

    L ← mean of G Gᵀ        R ← mean of Gᵀ G        P = L^(-1/4) M R^(-1/4)

M is Adam's first moment. Each block's P is then scaled to the norm of Adam's step. AdamW updates all but the matrices.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from stoker.model import ParameterInfo
from stoker.optim.flat_buffers import GroupSpec
from stoker.optim.rule import MatrixRule, StepInputs
from stoker.optim.rules.adamw import AdamW
from stoker.optim.settings import OptimizerSettings
from stoker.registry import register

DAMPING = 1e-6  # as a share of the largest eigenvalue: the smaller ones are fp32's rounding errors


@register("optimizer", "shampoo")
class Shampoo(MatrixRule):
    default_lr = 2e-3
    finetune_lr_factor = 2
    weight_shaped_state = ("mean", "square")
    supports_cuda_graph = False  # finding the roots waits for the device
    supports_offload = False

    @classmethod
    def group_specs(cls, info: ParameterInfo, settings: OptimizerSettings) -> list[GroupSpec]:
        if info.role != "matrix":
            return AdamW.group_specs(info, settings)
        decay = settings.lr * settings.weight_decay
        return [GroupSpec(cls, settings.lr, decay, (rows, info.shape[1])) for rows in info.segments]

    @classmethod
    def state_sizes(cls, rows: int, columns: int, settings: OptimizerSettings) -> dict[str, int]:
        height, width = _block_side(rows, settings), _block_side(columns, settings)
        size = rows * columns
        left, right = size // width * height, size // height * width
        return {"mean": size, "square": size, "left": left, "right": right, "left_root": left, "right_root": right}

    def direction(self, grad: Tensor, state: Mapping[str, Tensor], inputs: StepInputs) -> Tensor:
        if inputs.grad_scale.isnan():
            return torch.zeros_like(grad)
        settings, step = self.settings, int(inputs.step)
        beta1, beta2 = settings.betas
        _, rows, columns = grad.shape
        height, width = _block_side(rows, settings), _block_side(columns, settings)

        def to_blocks(x: Tensor) -> Tensor:
            return x.view(-1, height, columns // width, width).transpose(1, 2).reshape(-1, height, width)

        def inverse_root(side: str, gram: Tensor) -> Tensor:
            factor = state[side].view_as(gram).lerp_(gram, 1 - beta2)
            root = state[f"{side}_root"].view_as(gram)
            # At first the factors change fast, so the roots are also found at each power of two.
            if step % settings.shampoo_every == 0 or step.bit_count() == 1:
                root.copy_(_inverse_fourth_root(factor).float())  # grafting undoes its scale, and so its bias
            return root

        grad = grad * inputs.grad_scale
        mean = state["mean"].view_as(grad).lerp_(grad, 1 - beta1) / (1 - beta1**step)
        square = state["square"].view_as(grad).lerp_(grad.square(), 1 - beta2) / (1 - beta2**step)
        adam_norm = torch.linalg.matrix_norm(to_blocks(mean / (square.sqrt() + settings.eps)), keepdim=True)

        blocks = to_blocks(grad)
        left, right = inverse_root("left", blocks @ blocks.mT), inverse_root("right", blocks.mT @ blocks)
        preconditioned = left @ to_blocks(mean) @ right
        norm = torch.linalg.matrix_norm(preconditioned, keepdim=True)
        grafted = preconditioned * (adam_norm / norm.clamp(min=1e-30))
        return grafted.view(-1, columns // width, height, width).transpose(1, 2).reshape(grad.shape)


def _block_side(length: int, settings: OptimizerSettings) -> int:
    """The longest side up to the limit that cuts a matrix evenly."""
    return next(side for side in range(min(length, settings.shampoo_block), 0, -1) if length % side == 0)


def _inverse_fourth_root(factor: Tensor) -> Tensor:
    if not factor.is_cuda:  # Apple's GPU has no float64
        factor = factor.cpu()
    values, vectors = torch.linalg.eigh(factor.nan_to_num().double())  # eigh raises on what is not finite
    values = values.clamp(min=0) + DAMPING * values[:, -1:].clamp(min=1e-30)
    return vectors * values[:, None] ** -0.25 @ vectors.mT
