"""Optimizer classes as users write them."""

from collections import deque
from functools import partial

import numpy as np
import torch


class Whitening(torch.optim.Optimizer):
    """It needs whole tensors, keeps state of many kinds that appears late, and counts steps in three places."""

    def __init__(self, params, lr=0.01, mix=0.5):
        super().__init__(params, {"lr": lr, "mix": mix})
        self.steps = 0

    def step(self):
        self.steps += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                state, grad = self.state[weight], weight.grad.view(len(weight), -1)
                state["gram"] = state.get("gram", 0) + (grad.double().mT @ grad.double()).mT
                state.setdefault("norms", deque(maxlen=2)).append(grad.norm().item())
                state["signs"] = {0: (grad > 0).sum(1), "scale": (np.float32(self.steps), None)}
                if self.steps > 1:
                    state.setdefault("late", [torch.zeros(3, dtype=torch.bfloat16)])[0] += 1
                    grad.mul_(1 + state["late"][0][0])
                damping = sum(state["norms"]) + state["gram"].diagonal().sqrt().float() + 1e-2
                size = group["lr"] * group["mix"] * (self.steps + self.state["total"] + group["count"]) ** -0.5
                weight.data = weight.data - size * (grad / damping).view_as(weight)


class Noisy(torch.optim.SGD):
    def __init__(self, params, lr=0.01, **options):
        super().__init__(params, lr, **options)

    def step(self):
        super().step()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data += group["lr"] * torch.randn_like(weight)


class Normalized(torch.optim.SGD):
    def step(self):
        grads = [weight.grad for group in self.param_groups for weight in group["params"]]
        torch._foreach_div_(grads, torch.nn.utils.get_total_norm(grads))
        super().step()


class Forgetful(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})
        self.sums = {}

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.sums[weight] = self.sums.get(weight, 0) + weight.grad
            weight -= self.param_groups[0]["lr"] * self.sums[weight]


class Pickled(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = object()


class WithoutDefault(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)


CLASSES = {
    "t_sgd": torch.optim.SGD,
    "t_rmsprop": torch.optim.RMSprop,
    "t_adafactor": torch.optim.Adafactor,
    "t_nadam": torch.optim.NAdam,
    "t_adamw": torch.optim.AdamW,
    "t_adagrad": torch.optim.Adagrad,
    "t_asgd": torch.optim.ASGD,
    "t_muon": torch.optim.Muon,
    "t_lbfgs": torch.optim.LBFGS,
    "t_nesterov": partial(torch.optim.SGD, momentum=0.8, nesterov=True),
    "whitening": Whitening,
    "noisy": Noisy,
    "normalized": Normalized,
    "forgetful": Forgetful,
    "pickled": Pickled,
    "without_default": WithoutDefault,
    "not_an_optimizer": torch.nn.Linear,
    "not_a_class": 3,
}
