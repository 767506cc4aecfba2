"""An optimizer of your own: Lion (Chen et al. 2023), written as an ordinary `torch.optim.Optimizer`.

    stoker train TEXT --out runs/lion --plugin examples/optimizer.py --set optimizer.kind=lion

The class's defaults hold unless `optimizer.lr`, `optimizer.weight_decay` or `optimizer.betas` is set. Any other
argument is an option: `--set optimizer.options.cautious=true`. Stoker applies the schedule, clips the gradients, saves
`self.state` in its checkpoints, and shards that over the ranks of `--devices`.
"""

from collections.abc import Iterable

import torch

import stoker


@stoker.register("optimizer", "lion")
class Lion(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.3,
        cautious: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "cautious": cautious})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = state["momentum"].lerp(weight.grad, 1 - beta1).sign_()
                if group["cautious"]:  # move only where the gradient agrees (Liang et al. 2024)
                    direction *= direction * weight.grad > 0
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - beta2)


# A class that exists already needs one line.
stoker.register("optimizer", "sgd")(torch.optim.SGD)
