"""LAMB (You et al. 2020): Adam's direction with decay, scaled in each tensor to a share of that tensor's norm.

    u = m̂ / (√v̂ + ε) + λ x        x ← x - η φ(‖x‖) u / ‖u‖

The paper's φ has a lower bound. Here it is the norm at GPT-2's initial size, so that a tensor of zeros can grow.
"""

import torch
from torch import Tensor

from stoker.model.parameters import GPT2_STD
from stoker.optim.flat_buffers import FlatBuffers
from stoker.optim.rule import ElementwiseRule, StepInputs
from stoker.registry import register


@register("optimizer", "lamb")
class Lamb(ElementwiseRule):
    default_lr = 0.02
    finetune_lr_factor = 20
    state_names = ("mean", "square")
    scales_embedding_lr = False  # the trust ratio sees to that
    supports_cuda_graph = True

    def update(self, buffers: FlatBuffers, inputs: StepInputs) -> None:
        weights, grads = buffers.masters, buffers.grads
        means, squares = self.state["mean"], self.state["square"]
        beta1, beta2 = self.settings.betas
        taken = ~inputs.grad_scale.isnan()  # a skipped step gives the new gradient a weight of zero
        new_weight1, new_weight2 = taken * (1 - beta1), taken * (1 - beta2)
        correction1, correction2 = 1 - beta1**inputs.step, 1 - beta2**inputs.step

        def direction(name: str) -> Tensor:  # computed twice, because keeping it would take 4 bytes for each weight
            (spec,) = self.layout.specs[name]
            adam = means[name] / correction1 / (squares[name] / correction2).sqrt_().add_(self.settings.eps)
            return adam.add_(weights[name], alpha=spec.weight_decay / spec.lr)

        squared_norms = []
        for name in self.names:
            grad = (grads[name] * inputs.grad_scale).nan_to_num_()
            means[name].lerp_(grad, new_weight1)
            squares[name].lerp_(grad.square_(), new_weight2)
            squared_norms += [weights[name].square().sum(), direction(name).square_().sum()]
        norms = inputs.sum_over_shards(torch.stack(squared_norms).view(-1, 2)).sqrt()

        for name, (weight_norm, direction_norm) in zip(self.names, norms, strict=True):
            (spec,) = self.layout.specs[name]
            least_norm = GPT2_STD * self.layout.table[name].size ** 0.5
            trust_ratio = weight_norm.clamp(min=least_norm) / direction_norm.clamp(min=1e-20)
            weights[name].addcmul_(direction(name), inputs.lr_scale * trust_ratio, value=-spec.lr)
        buffers.sync_params()
